"""Programs whose outputs no seed or mode can change: how long something takes, or what shape it has."""

import ast
import re
from functools import lru_cache

from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.effects import Doubt, Draw
from d9mlint.analysis.entries import main_guard
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.names import dotted
from d9mlint.analysis.program import Run

_PURPOSE = re.compile(r"(^|_)(bench(marks?)?|profil(e|er|ing)|timing|speed|latency|throughput)(_|$)", re.IGNORECASE)
_ARRAYS = (".rand", ".randn", ".random", ".random_sample", ".standard_normal")


@lru_cache(maxsize=1)  # Each of a run's draws asks in turn.
def outputs_of(run: Run) -> set[str]:
    """What the program shows and saves, in the words of `interpreter/outputs.py`."""
    if run.entry is None or run.entry.file.path.suffix == ".ipynb":  # A notebook shows its cells' values.
        return {"value"}
    marks = (visit.effect for visit in run.trace.marks("outputs"))
    # What a module says of itself as it loads or builds is seldom a result.
    found = {mark.detail for mark in marks if mark.detail != "unknown" or mark.site.file is run.entry.file}
    return found | {"saved"} if run.trace.marks("trains-unseen") else found


@lru_cache(maxsize=1)
def only_measures_time(run: Run) -> bool:
    """A benchmark shows times, and neither shows nor saves another result.

    Where flow cannot settle that, or it shows its loss too, it must also be named as one.
    """
    outputs = outputs_of(run)
    if run.entry is None or "time" not in outputs or outputs & {"value", "saved"}:
        return False
    is_seen_whole = not any(doubt.effect.reason in (Reason.LIBRARY, Reason.CODE) for doubt in run.trace.of(Doubt))
    if outputs <= {"time", "shape"} and is_seen_whole and not run.trace.marks("gradient"):
        return True
    guard = main_guard(run.entry.file)
    calls = [dotted(node.func) for node in ast.walk(guard) if isinstance(node, ast.Call)] if guard else []
    return any(map(_PURPOSE.search, [run.entry.file.path.stem, *(calls if len(calls) == 1 else [])]))


def is_probe(run: Run, draw: Visit[Draw]) -> bool:
    """Whether a draw only gives a benchmark or a module's self-test something to work on."""
    outputs, row = outputs_of(run), draw.effect.row
    if outputs & {"value", "saved", "loss"}:
        return False
    if only_measures_time(run):
        return bool(row.purpose or row.library.framework) or ("unknown" not in outputs and _is_noise(draw.effect))
    if "main" not in draw.context.scopes or len(draw.context.stack) > 1 or run.trace.marks("gradient"):
        return False
    block = getattr(draw.effect.site.statement.parent, "body", [])
    checks = outputs == {"shape"} or (not outputs and any(isinstance(node, ast.Assert) for node in block))
    return checks and all(map(_only_computes, block)) and _is_noise(draw.effect)


def _only_computes(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    return not isinstance(call, ast.Call) or dotted(call.func) == "print"


def _is_noise(draw: Draw) -> bool:
    """An array of a fixed shape. A mask, or a search for distinct values, would make shapes depend on it."""
    call, statement = draw.site.node, draw.site.statement
    if not isinstance(call, ast.Call):
        return False
    has_size = any(keyword.arg == "size" for keyword in call.keywords)
    if not (has_size or (call.args and (draw.name.endswith(_ARRAYS) or isinstance(call.args[-1], ast.Tuple)))):
        return False
    derived: set[str] = set()
    for later in getattr(statement.parent, "body", []):
        if isinstance(later, ast.Assert) or not _involves(later, call, derived):
            continue
        for node in ast.walk(later):
            selects = isinstance(node, ast.Call) and dotted(node.func).endswith(("unique", "nonzero", "set"))
            if (selects or isinstance(node, ast.Compare)) and _involves(node, call, derived):
                return False
        derived.update(n.id for n in ast.walk(later) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    return True


def _involves(tree: ast.AST, call: ast.Call, names: set[str]) -> bool:
    return any(node is call or (isinstance(node, ast.Name) and node.id in names) for node in ast.walk(tree))
