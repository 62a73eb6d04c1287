"""The burden of proof: training through code that cannot be seen is taken to draw, and on a GPU to run varying kernels.

Both become visits at the call that trains, which the rules judge and fix like any others.
"""

import ast
from typing import Any

from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.effects import Doubt, Draw, LibraryEffect, Mark, Op, Seed
from d9mlint.analysis.flow import PARTIAL, UNSEEDED, Status, Visit
from d9mlint.analysis.program import Program, Run
from d9mlint.tables.schema import Row

_BASIS = "unseen"
_FRAMEWORKS = {"torch": "torch", "pytorch_lightning": "torch", "lightning": "torch", "tensorflow": "tensorflow"}


def is_assumed(effect: LibraryEffect) -> bool:
    return effect.row.basis == _BASIS


def trainings(run: Run) -> list[Visit[Mark]]:
    """The first call that trains in each process."""
    first: dict[object, Visit[Mark]] = {}
    for mark in run.trace.marks("gradient") or run.trace.marks("trains-unseen"):
        if "ops-only" not in mark.context.scopes:
            first.setdefault(mark.context.process, mark)
    return list(first.values())


def trains(run: Run) -> bool:
    return bool(run.trace.marks("gradient") or run.trace.marks("trains-unseen"))


def lost_model(run: Run) -> Visit[Mark] | None:
    """Where the weights that a run trains come from an object that was not traced, if it saw none made."""
    marks = run.trace.marks("unseen-model")
    return marks[0] if marks and trains(run) and not _makes_weights(run) else None


def assumed_draws(program: Program, run: Run) -> list[Visit[Draw]]:
    if run.entry is None or not (_unseen_code(run) or lost_model(run)):
        return []
    return [draw for training in trainings(run) if (draw := _assumed_draw(program, run, training))]


def assumed_ops(program: Program, run: Run) -> list[Visit[Op]]:
    """Only where it is the model itself that cannot be seen."""
    if run.entry is None or not (trains(run) and _hides_model(run)):
        return []
    return [op for training in trainings(run) for op in _assumed_ops(program, run, training)]


def _assumed_draw(program: Program, run: Run, training: Visit[Mark]) -> Visit[Draw] | None:
    """From the framework's stream, where nothing has seeded it. With no framework, where nothing is seeded at all."""
    framework = _framework(program, run, training)
    if not (framework and training.effect.name == "gradient") and run.trace.of(Seed):
        if not framework or not any(draw.effect.row.library.framework == framework for draw in run.trace.of(Draw)):
            return None
    stream = program.tables.streams[framework or "numpy"]
    status = training.state.get(stream.base, Status(UNSEEDED))
    if status.kind not in (UNSEEDED, PARTIAL) or status.conditions & training.context.conditions:
        return None
    row = Row(program.tables.libraries[framework or "numpy"], [], _BASIS, draws=stream.name)
    visit = _at(training, Draw(training.effect.site, "training", row, False, stream))
    visit.stream, visit.status = stream.base, status
    return visit


def _assumed_ops(program: Program, run: Run, training: Visit[Mark]) -> list[Visit[Op]]:
    """One kernel of cuDNN's, and one of any other kind."""
    if not (framework := _framework(program, run, training)):
        return []
    library = program.tables.libraries[framework]
    kinds = (True, False) if framework == "torch" else (False,)
    rows = (Row(library, [], _BASIS, op="training", strict="mends", phase="forward", cudnn=cudnn) for cudnn in kinds)
    return [_at(training, Op(training.effect.site, "training", row, False)) for row in rows]


def _at(visit: Visit[Any], effect: LibraryEffect) -> Visit[Any]:
    return Visit(effect, visit.context, visit.state, visit.index, visit.beside)


def _unseen_code(run: Run) -> list[Visit[Doubt]]:
    return [doubt for doubt in run.trace.of(Doubt) if doubt.effect.reason in (Reason.CODE, Reason.LIBRARY)]


def _makes_weights(run: Run) -> bool:
    return bool(run.trace.tracked) or any(draw.effect.row.purpose == "weights" for draw in run.trace.of(Draw))


def _hides_model(run: Run) -> bool:
    gradients = run.trace.marks("gradient")
    if not gradients or any(mark.effect.detail for mark in run.trace.marks("unseen-model")):
        return True
    if gradients[0].effect.detail != "torch" and not run.trace.marks("trains-unseen"):
        return False  # A graph may be built from plain variables, so that seeing no layer says nothing.
    return not _makes_weights(run) and bool(_unseen_code(run) or lost_model(run))


def _framework(program: Program, run: Run, training: Visit[Mark]) -> str:
    """That of the call, or else the one that the program imports."""
    assert run.entry is not None
    if training.effect.name == "gradient":
        return _FRAMEWORKS.get(training.effect.detail, "")
    files = filter(None, map(program.project.files.get, program.files_of(run.entry)))
    imports = [node for file in files for node in program.modules.outline(file).imports]
    names = [alias.name for node in imports if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in imports if isinstance(node, ast.ImportFrom)]
    found = {_FRAMEWORKS.get(name.partition(".")[0], "") for name in names}
    return "torch" if "torch" in found else max(found, default="")
