"""A Python file as text and as a tree, and the way back to the disk."""

import ast
import contextlib
import io
import os
import re
import stat
import sys
import tempfile
import tokenize
import warnings
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from d9mlint.source.errors import InputError

# Unlike str.splitlines, Python's tokenizer does not end a line at a form feed.
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
# libcst also accepts some code that no Python does, so its word counts only on a line that looks like this.
_NEWER_SYNTAX = re.compile(r"""\btype \w|\b(def|class) \w+\[|\bexcept\b|\b[rR]?[fFtT][rR]?["']|[\[:] ?\*|\blazy """)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

Located = ast.expr | ast.stmt


class SourceFile:
    def __init__(self, path: Path, text: str, encoding: str = "utf-8") -> None:
        self.path = path
        self.text = text
        self.encoding = encoding
        self.tree = _parse(path, text)
        self._parents: dict[ast.AST, ast.AST] = {}

    @cached_property
    def lines(self) -> list[str]:
        return split_lines(self.text)

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *accumulate(map(len, self.lines))]

    @cached_property
    def newline(self) -> str:
        found = re.search(r"\r\n|\r|\n", self.text)
        return found.group() if found else "\n"

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.tree))

    def parent(self, node: ast.AST) -> ast.AST | None:
        if node not in self._parents and node is not self.tree:
            self._index(getattr(node, "lineno", None))
        return self._parents.get(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while (parent := self.parent(node)) is not None:
            yield parent
            node = parent

    def _index(self, row: int | None) -> None:
        """Record the parents of the nodes around a row. Definitions elsewhere in the file are passed over."""
        pending: list[ast.AST] = [self.tree]
        while pending:
            node = pending.pop()
            for child in ast.iter_child_nodes(node):
                self._parents[child] = node
                if row is None or not isinstance(child, _DEFINITIONS) or _holds(child, row):
                    pending.append(child)

    def column(self, row: int, byte_offset: int) -> int:
        """`ast` counts UTF-8 bytes; everything else here counts characters."""
        line = self.lines[row - 1] if row <= len(self.lines) else ""
        return byte_offset if line.isascii() else len(line.encode()[:byte_offset].decode(errors="ignore"))

    def span(self, node: Located) -> tuple[int, int]:
        last = node.end_lineno or node.lineno
        return (
            self.line_starts[node.lineno - 1] + self.column(node.lineno, node.col_offset),
            self.line_starts[last - 1] + self.column(last, node.end_col_offset or 0),
        )

    def segment(self, node: Located) -> str:
        start, end = self.span(node)
        return self.text[start:end]


class Site(NamedTuple):
    """A node and the file that it is in."""

    file: SourceFile
    node: Located

    @property
    def text(self) -> str:
        return self.file.segment(self.node)

    @property
    def place(self) -> str:
        return f"{display(self.file.path)}:{self.node.lineno}"

    @property
    def parent(self) -> ast.AST | None:
        return self.file.parent(self.node)

    @property
    def statement(self) -> "Site":
        nodes = (self.node, *self.file.ancestors(self.node))
        return self.at(next(node for node in nodes if isinstance(node, ast.stmt)))

    def at(self, node: Located) -> "Site":
        return Site(self.file, node)


def _holds(definition: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, row: int) -> bool:
    first = min([definition.lineno, *(decorator.lineno for decorator in definition.decorator_list)])
    return first <= row <= (definition.end_lineno or row)


def split_lines(text: str) -> list[str]:
    lines = text.splitlines(keepends=True)
    is_plain = "\r" not in text and len(lines) == text.count("\n") + (not text.endswith("\n"))
    return lines if is_plain else _LINE.findall(text)


def display(path: Path) -> str:
    """The path as the user would type it."""
    try:
        return str(path.relative_to(Path.cwd()))
    except ValueError:
        return str(path)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{display(path)}: cannot read: {error.strerror}") from None


def read_source(path: Path) -> SourceFile:
    data = read_bytes(path)
    encoding = "utf-8"
    try:
        # Line ends are unified for the search alone: `readline` does not stop at a bare carriage return.
        encoding = tokenize.detect_encoding(io.BytesIO(re.sub(rb"\r\n?", b"\n", data[:4096])).readline)[0]
    except SyntaxError as error:
        if "invalid or missing" not in str(error):  # That one is bad UTF-8, which the decoder below can place.
            raise InputError(f"{display(path)}:1: wrong encoding: {error.msg}") from None
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        row = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{display(path)}:{row}: wrong encoding: byte 0x{error.object[error.start]:02x} is not valid {encoding}; "
            "save the file as UTF-8 or declare its encoding"
        ) from None
    except (LookupError, UnicodeError):
        raise InputError(f"{display(path)}:1: wrong encoding: the file cannot be read as {encoding}") from None
    return SourceFile(path, text, encoding)


def write_source(old: SourceFile, new: SourceFile) -> None:
    """Replace the file in one step, so that it is either old or new whatever fails."""
    name = display(old.path)
    target = old.path.resolve()
    temporary = None
    try:
        data = new.text.encode(old.encoding)
        current = target.read_bytes()
        if current.decode(old.encoding, errors="replace") != old.text:
            raise InputError(f"{name}: not fixed: the file changed while it was being checked")
        if current != old.text.encode(old.encoding):
            raise InputError(
                f"{name}: not fixed: writing it in {old.encoding} would change other bytes; save it as UTF-8"
            )
        status = target.stat()
        if not os.access(target, os.W_OK):
            raise InputError(f"{name}: not fixed: the file is read-only")
        handle, temporary = tempfile.mkstemp(dir=target.parent, prefix=".d9mlint-", suffix=".tmp")
        with os.fdopen(handle, "wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        if sys.platform != "win32":
            with contextlib.suppress(PermissionError):
                os.chown(temporary, status.st_uid, status.st_gid)
        os.chmod(temporary, stat.S_IMODE(status.st_mode))
        os.replace(temporary, target)
        temporary = None
    except UnicodeEncodeError:
        raise InputError(f"{name}: not fixed: the fix cannot be written in {old.encoding}") from None
    except OSError as error:
        raise InputError(f"{name}: not fixed: cannot write: {error.strerror}") from None
    finally:
        if temporary is not None:
            with contextlib.suppress(OSError):
                os.unlink(temporary)


def _parse(path: Path, text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Invalid escapes in the user's strings are not our subject.
            return ast.parse(text)
    except SyntaxError as error:
        place = f"{display(path)}:{error.lineno or 1}:{error.offset or 1}"
        if _NEWER_SYNTAX.search(error.text or "") and _is_newer_syntax(text):
            here = "{}.{}".format(*sys.version_info)
            raise InputError(f"{place}: this syntax needs a newer Python than {here}; run d9mlint with one") from None
        raise InputError(f"{place}: syntax error: {error.msg}") from None
    except ValueError as error:
        raise InputError(f"{display(path)}: cannot parse: {error}") from None
    except (RecursionError, MemoryError):
        raise InputError(f"{display(path)}: cannot parse: the code is nested too deeply") from None


def _is_newer_syntax(text: str) -> bool:
    from d9mlint.fixes.syntax import parses  # libcst is slow to import, and a clean run has no need of it.

    return parses(text)
