"""Text to a syntax tree, or the reason that there is none."""

import ast
import re
import sys
import warnings

MAX_CODE = 4 * 2**20  # In characters.
MAX_DEPTH = 2_500  # Python 3.11 itself compiles about 3,000 levels.

# libcst also accepts some code that no Python does, so its word counts only on a line that looks like this.
_NEWER_SYNTAX = re.compile(r"""\btype \w|\b(def|class) \w+\[|\bexcept\b|\b[rR]?[fFtT][rR]?["']|[\[:] ?\*|\blazy """)
_PYTHON_2 = re.compile(
    r"""(?:^|[:;])\s*(?:(?:print|exec)(?: +[\w%`]| *["'])"""
    r"""|except +(?:[\w.]+|\([^()]*\)) *, *[a-z_]+ *:|raise +[\w.]+ *,)"""
    r"""|\b0[0-7]{3}\b|\b\d+L\b|\w *<> *\w|\bur["']|[=(] *`[\w.]+`"""
)
_NESTED = f"not checked: the code is nested too deeply (the limits are {MAX_DEPTH} levels, 200 brackets and 100 blocks)"
OUT_OF_MEMORY = f"{_NESTED}, or memory ran out"  # Python's parser raises the same error for both.
# A tree gets deep through operators, trailers and keywords that hold one of these (`if`, `not`, `lambda:`).
_CANNOT_NEST = bytes(set(range(256)) - set(b"+-*/%@&|^~<>.([:"))


class Unparsable(Exception):
    def __init__(self, cause: str, row: int = 0, column: int = 1) -> None:
        self.cause, self.row, self.column = cause, row, column


def parse(text: str) -> ast.Module:
    if len(text) > MAX_CODE:
        raise Unparsable(f"not checked: the code is larger than the limit of {MAX_CODE >> 20} MiB")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Invalid escapes in the user's strings are not our subject.
            tree = ast.parse(text)
    except SyntaxError as error:
        raise Unparsable(_cause(error, text), error.lineno or 1, error.offset or 1) from None
    except ValueError as error:
        raise Unparsable(f"cannot parse: {error}") from None
    except RecursionError:
        raise Unparsable(_NESTED) from None
    except MemoryError:
        raise Unparsable(OUT_OF_MEMORY) from None
    if _may_be_too_deep(text):
        _limit_depth(tree, text)
    return tree


def _cause(error: SyntaxError, text: str) -> str:
    line = (error.text or "")[:1000]
    if error.msg.startswith("too many"):
        return f"not checked: {error.msg}"
    if _PYTHON_2.search(line):
        return f"syntax error: this looks like Python 2, and d9mlint reads Python 3 ({error.msg})"
    if _NEWER_SYNTAX.search(line):
        from d9mlint.fixes.syntax import parses  # libcst is slow to import, and a clean run has no need of it.

        if parses(text):
            return "this syntax needs a newer Python than {}.{}; run d9mlint with one".format(*sys.version_info)
    return f"syntax error: {error.msg}"


def _may_be_too_deep(text: str) -> bool:
    """Counting characters is far cheaper than walking the tree, and clears nearly every file."""
    if len(text) <= MAX_DEPTH:
        return False
    marks = len(text.encode().translate(None, _CANNOT_NEST))
    return marks + sum(map(text.count, ("else", "not", "await"))) > MAX_DEPTH - 100


def _limit_depth(tree: ast.Module, text: str) -> None:
    """A level takes a character at least, so a node on a few short lines need not be entered."""
    starts = [0, *(found.end() for found in re.finditer(r"\r\n?|\n", text)), len(text)]
    pending: list[tuple[ast.AST, int]] = [(tree, 0)]
    while pending:
        node, depth = pending.pop()
        if isinstance(node, ast.expr | ast.stmt):
            if depth > MAX_DEPTH:
                raise Unparsable(_NESTED, node.lineno)
            size = starts[node.end_lineno or node.lineno] - starts[node.lineno - 1]
            if depth + size < MAX_DEPTH and not getattr(node, "decorator_list", None):
                continue
        pending += ((child, depth + 1) for child in ast.iter_child_nodes(node))
