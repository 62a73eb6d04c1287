"""Programs whose outputs no seed or mode can change: how long something takes, or what shape it has."""

import ast
import re

from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.effects import Doubt, Draw
from d9mlint.analysis.entries import main_guard
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.names import dotted
from d9mlint.analysis.program import Run

_PURPOSE = re.compile(r"(^|_)(bench(marks?)?|profil(e|er|ing)|timing|speed|latency|throughput)(_|$)", re.IGNORECASE)
_ARRAYS = (".rand", ".randn", ".random", ".random_sample", ".standard_normal")


def outputs_of(run: Run) -> set[str]:
    """What the program shows and saves, in the words of `interpreter/outputs.py`."""
    if run.entry is None or run.entry.file.path.suffix == ".ipynb":  # A notebook shows its cells' values.
        return {"value"}
    marks = (visit.effect for visit in run.trace.marks("outputs"))
    # What a module says of itself as it loads or builds is seldom a result.
    found = {mark.detail for mark in marks if mark.detail != "unknown" or mark.site.file is run.entry.file}
    return found | {"saved"} if run.trace.marks("trains-unseen") else found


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
    """An array of noise in a module's `__main__` block, of which only shapes come out."""
    call, context = draw.effect.site.node, draw.context
    if "main" not in context.scopes or len(context.stack) > 1 or not isinstance(call, ast.Call):
        return False
    has_size = any(keyword.arg == "size" for keyword in call.keywords)
    is_array = has_size or (bool(call.args) and draw.effect.name.endswith(_ARRAYS))
    if not is_array or outputs_of(run) != {"shape"} or run.trace.marks("gradient"):
        return False
    # A mask, or a search for distinct values, gives a shape that depends on the noise.
    statements = (s for s in getattr(draw.effect.site.statement.parent, "body", []) if not isinstance(s, ast.Assert))
    nodes = (node for statement in statements for node in ast.walk(statement))
    return not any(isinstance(node, ast.Compare) or dotted(node).endswith(("unique", "nonzero")) for node in nodes)
