"""Whether a model's initial weights reach a result."""

import re

from d9mlint.analysis.effects import Call, Draw
from d9mlint.analysis.entries import main_guard
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.program import Program, Run
from d9mlint.checks.shared.benchmarks import outputs_of
from d9mlint.source.files import Site

_NEAREST = 40  # Loads that are looked at. A registry of models has thousands, on paths that exclude each other.
_SAVED = re.compile(r"\bParameter\(|\bregister_(buffer|parameter)\(")


def is_overwritten(run: Run, draw: Visit[Draw], *, trains: bool) -> bool:
    """Whether the draw makes weights that a checkpoint then replaces."""
    if not _makes_weights(draw):
        return False
    trace, context = run.trace, draw.context
    if not trains and trace.marks("reads-checkpoint"):
        return True
    gradients = trace.marks_after("gradient", draw, 1)
    for load in trace.marks_after("loads-weights", draw, _NEAREST):
        if gradients and gradients[0].index < load.index:
            break
        is_certain = context.implies(load.context) or not (trains or load.context.excludes(context))
        if is_certain and not _copies_a_model(load.effect.site):
            return True
    return False


def tries_out_a_model(program: Program, run: Run) -> bool:
    """A model's own module may end in a `__main__` block that builds it, untrained, to see that it works."""
    trace, file = run.trace, run.entry.file if run.entry and not run.entry.function else None
    if file is None or any(map(trace.marks, ("gradient", "loads-weights", "reads-checkpoint"))):
        return False
    if main_guard(file) is None or "saved" in outputs_of(run):
        return False
    is_part = program.modules.is_package(file.path.parent)  # Its block may print what it likes.
    for shown in trace.marks("outputs"):
        is_result = shown.effect.detail in ("value", "unknown") and shown.effect.site.file is file
        if is_result and (not is_part or shown.context.stack):
            return False
    return any(_builds_a_model(call.effect) and call.effect.function.scope.file is file for call in trace.of(Call))


def _makes_weights(draw: Visit[Draw]) -> bool:
    effect = draw.effect
    if effect.row.purpose or effect.row.library.framework != "torch":
        return effect.row.purpose == "weights"
    is_kept = effect.name.endswith("_") or _SAVED.search(effect.site.statement.text)
    return bool(is_kept) and any(isinstance(frame, Call) and _builds_a_model(frame) for frame in draw.context.stack)


def _builds_a_model(call: Call) -> bool:
    owner = call.function.owner
    return call.function.name == "__init__" and owner is not None and "torch.nn.Module" in owner.foreign


def _copies_a_model(load: Site) -> bool:
    """As a target network takes the weights of another, which are as random as its own."""
    return load.text.endswith((".state_dict())", ".get_weights())"))
