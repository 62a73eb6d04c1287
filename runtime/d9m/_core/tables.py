"""What the library tables, which the analyzer also reads, say about an op."""

import functools
import re
import sys
from pathlib import Path
from typing import Any

from d9m._core import report
from d9m._core.errors import Offence, Refusal
from d9m._core.frames import Site

Row = dict[str, Any]

_TABLES = {"torch": ("torch", "torchvision"), "tensorflow": ("tensorflow", "keras")}


def explain(refusal: Refusal, site: Site | None, backward: bool = False) -> Offence:
    """Take the op's names, cause and remedy from the row that fits best, if any does."""
    fitting = _fitting(refusal.library, refusal.text)
    if not fitting:
        return Offence(refusal.op, refusal.problem, refusal.why, refusal.remedy)
    called, written = (site.called, re.findall(r"\w+", site.text)) if site else ((), [])
    phase = "backward" if backward else "forward"

    def rank(row: Row) -> tuple[int, bool, bool, bool]:
        # Several ops may share a kernel. Prefer the outermost on the stack, then one in the user's line, then one of
        # this pass (`take` calls `put_` in its backward pass), then the one that the kernel is named for.
        name = row["op"].rpartition(".")[2]
        depth = called.index(name) if name in called else -1
        return depth, name in written, row.get("phase", "backward") == phase, name in refusal.text

    best = max(fitting, key=rank)
    inner = [row for row in fitting if row["op"] in called]
    names = _names([row for row in fitting if row["op"] == best["op"]] + inner)
    return Offence(best["op"], refusal.problem, best.get("why", refusal.why), best.get("remedy", refusal.remedy), names)


@functools.cache
def silent(library: str, op: str, problem: str) -> Offence:
    """The offence of an op that varies in deterministic mode with no error."""
    found = [row for row in rows(library) if row["op"] == op and row.get("strict") == "varies"]
    first = found[0] if found else {}
    why = first.get("why", "Its kernel adds in no fixed order.")
    return Offence(op, problem, why, first.get("remedy", "Compute it from other ops."), _names(found) or (op,))


def op_names() -> list[str]:
    return [name for library in _TABLES for name in _names(rows(library))]


@functools.cache
def rows(library: str) -> list[Row]:
    """The rows about the ops of a framework, `torch` or `tensorflow`."""
    from importlib import resources

    try:
        folder = resources.files("d9mlint_rules.libraries")
        tables = [_load(folder.joinpath(f"{name}.toml").read_bytes()) for name in _TABLES[library]]
    except (ImportError, OSError):
        return []  # A frozen application may have left the data out. The op must still be reported.
    return [*_users_rows(), *(row for table in tables for row in table.get("call", []) if "op" in row)]


@functools.cache
def _users_rows() -> list[Row]:
    """Those of `extend-libraries`, in the nearest settings above the working folder or else the script."""
    try:
        starts = Path.cwd(), Path(sys.argv[0] if sys.argv else "").resolve()
        for file in (folder / "pyproject.toml" for start in starts for folder in (start, *start.parents)):
            settings = _load(file.read_bytes()).get("tool", {}).get("d9mlint") if file.is_file() else None
            if settings is not None:
                tables = [_load((file.parent / name).read_bytes()) for name in settings.get("extend-libraries", [])]
                found = [row for table in tables for row in table.get("call", []) if "op" in row]
                _names(found), [_fit(row, "") for row in found]  # A faulty row fails here, and not in a report.
                return found
    except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
        why = f"reading them gave {error!r}. `d9mlint` says what is wrong with a table"
        report.unchecked("the ops in the tables of `extend-libraries`", why, unguarded=True)
    return []


def _load(data: bytes) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    return tomllib.loads(data.decode("utf-8-sig"))


@functools.cache
def _fitting(library: str, text: str) -> list[Row]:
    fits = [(_fit(row, text), row) for row in rows(library)]
    best = max((fit for fit, _ in fits), default=0)
    return [row for fit, row in fits if fit == best > 0]


def _fit(row: Row, text: str) -> int:
    """The length of the row's longest fragment that begins a word in `text`."""
    fragments = row.get("refusal", ())
    return max((len(each) for each in fragments if re.search(rf"(?<!\w){re.escape(each)}", text)), default=0)


def _names(found: list[Row]) -> tuple[str, ...]:
    """The rows' ops, and the last part of each name by which they are called."""
    paths = (path.removesuffix(".__call__") for row in found for name in row["names"] for path in _expand(name))
    called = (path.rpartition(".")[2] for path in paths)
    return tuple(dict.fromkeys([*(row["op"] for row in found), *(name for name in called if "*" not in name)]))


def _expand(pattern: str) -> list[str]:
    match = re.search(r"\{([^{}]*)\}", pattern)
    if match is None:
        return [pattern]
    before, after = pattern[: match.start()], pattern[match.end() :]
    return [name for choice in match[1].split(",") for name in _expand(before + choice + after)]
