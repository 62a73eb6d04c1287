"""IPython's syntax as plain Python of the same length, so that an offset means the same in both."""

import ast
import re
import warnings
from collections.abc import Iterator

_CELL_MAGIC = re.compile(r"(?:\s|#[^\r\n]*[\r\n])*(%%(\w*)[^\r\n]*)")  # Colab puts `#@title` above it.
# These run their body once, as Python, in the notebook's own namespace.
_TRANSPARENT = {"capture", "debug", "memit", "prun", "pyinstrument", "snakeviz", "time", "wandb"}
_REST = r"(?:\\(?:\r\n?|\n)|[^\r\n])*"
_TARGETS = r"[\w(\[*][^=#\r\n]*=(?:[ \t]|\\\r?\n)*(?=[%!])"
_ESCAPE_OR_HELP = r"[%!?,;/]|[\w.*\[\]]+\?\??[ \t]*(?![^\r\n])"
# IPython's own line magics, and those of the extensions that notebooks load most.
_LINE_MAGICS = """
    aimport alias alias_magic autoawait autocall automagic autoreload autosave bookmark cat cd clear colors conda config
    cp debug dhist dirs doctest_mode ed edit env gui hist history ldir less lf lk ll load load_ext loadpy logstart ls
    lsmagic lx macro magic mamba man matplotlib micromamba mkdir more mv notebook page pastebin pdb pdef pdoc pfile
    pinfo pinfo2 pip popd precision prun psearch psource pushd pwd pycat pylab recall reload_ext rep rerun reset
    reset_selective rm rmdir run save sc set_env store sx system tb tensorboard time timeit unalias unload_ext uv
    watermark who who_ls whos xdel xmode
"""
_NAMES = "|".join(_LINE_MAGICS.split())
_PROMPT = re.compile(r"(?<![^\r\n])[ \t]*(?:>>>|\.\.\.:?|In \[\d+\]:)(?: |(?![^\r\n]))")
_PASTED = re.compile(r"\s*(?:[^\r\n]*(?:\r\n?|\n))??[ \t]*(?:>>>|In \[\d+\]:)\s")  # In the first two lines.
_AUTOMAGIC = rf"""(?:{_NAMES}) +(?:[\w~$'"]|\.*/|\.\.|-[-a-zA-Z])"""
_MAGIC = re.compile(
    rf"(?P<indent>[ \t\f]*)(?:(?P<targets>{_TARGETS})|(?={_ESCAPE_OR_HELP})|(?P<bare>)(?={_AUTOMAGIC}))"
    rf"(?P<magic>{_REST})"
)
_LOOKAHEAD = 1000  # Or a cell of commands with an open bracket each would be scanned once for each line.
_TIMED = re.compile(r"%?(?:time|memit|prun)[ \t]+(?=[^-\s])")
_FOLLOWED = re.compile(r"%?run\s|%?(?:set_)?env\s.*DETERMINIS")
UNREAD_SEEDING = "_seed()"  # To the analysis, a call of this name is a magic to follow, or else unread code.
_TOKEN = re.compile(
    r"""\"\"\"(?:[^\\]|\\.)*?(?:\"\"\"|\\?\Z)|'''(?:[^\\]|\\.)*?(?:'''|\\?\Z)"""
    r"""|"(?:[^"\\\r\n]|\\\r\n|\\.)*"?|'(?:[^'\\\r\n]|\\\r\n|\\.)*'?"""
    r"""|#[^\r\n]*|\\(?:\r\n?|\n)|(?P<open>[(\[{])|(?P<close>[)\]}])|(?P<end>\r\n?|\n)""",
    re.DOTALL,
)


def as_python(source: str) -> str | None:
    """A cell's source with its magics masked. None if the cell holds something other than the notebook's Python."""
    if _PASTED.match(source):  # Python counts indentation from a form feed.
        source = _PROMPT.sub(lambda prompt: "\f".rjust(len(prompt[0])), source)
    parts, position = [], 0
    while found := _CELL_MAGIC.match(source, position):
        if found[2] not in _TRANSPARENT:
            return None
        # The comment is indented, so that no fix takes it to belong to the next line and goes in above it.
        parts += [source[position : found.start(1)], " #".ljust(len(found[1]))]
        position = found.end()
    return "".join([*parts, *_masked(source, position)])


def is_mask(node: ast.stmt) -> bool:
    """Whether a statement stands for a magic that has no bearing on the analysis."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Name) and node.value.id == "_"


def _masked(source: str, position: int) -> Iterator[str]:
    while position < len(source):
        found = _MAGIC.match(source, position)
        if found and _is_magic(found):
            yield _mask(found["indent"], found["targets"] or "", found["magic"])
            position = found.end()
        end = _end_of_statement(source, position)
        yield source[position:end]
        position = end


def _is_magic(found: re.Match[str]) -> bool:
    """`"a=%d" % n` looks like an assignment from a magic, and `run if x else y` like a magic without its sign."""
    if found["targets"]:
        return _is_python(found["targets"] + "_")
    if found["bare"] is None:
        return True
    ahead = found.string[found.start("magic") : found.end() + _LOOKAHEAD]
    return not _is_python(ahead[: _end_of_statement(ahead, 0)])


def _mask(indent: str, targets: str, magic: str) -> str:
    if (timed := _TIMED.match(magic)) and _is_python(targets + (code := magic[timed.end() :])):
        if targets:
            return indent + targets + code.rjust(len(magic))
        return (f"\f{indent}{code}").rjust(len(indent + magic))  # Python counts indentation from a form feed.
    if "\n" in magic or "\r" in magic:
        command = magic.rstrip()
        stand_in = "(_" + re.sub(r"[^\r\n]", " ", command[2:-1]) + ")" if len(command) > 2 else "_ "
        return indent + targets + stand_in + re.sub(r"[^\r\n]", " ", magic[len(command) :])
    is_followed = _FOLLOWED.match(magic) and len(magic) >= len(UNREAD_SEEDING)
    return indent + targets + (UNREAD_SEEDING if is_followed else "_").ljust(len(magic))


def _end_of_statement(source: str, position: int) -> int:
    """A line that starts with `%` inside brackets or a string is no magic."""
    depth = 0
    for token in _TOKEN.finditer(source, position):
        if token.lastgroup == "end" and depth <= 0:
            return token.end()
        depth += (token.lastgroup == "open") - (token.lastgroup == "close")
    return len(source)


def _is_python(code: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return bool(ast.parse(code).body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
