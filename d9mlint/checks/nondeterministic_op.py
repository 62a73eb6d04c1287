"""An op that, with these arguments and versions, varies or raises even in deterministic mode."""

from collections.abc import Iterator

from d9mlint.analysis.effects import Op
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.program import Run
from d9mlint.checks.facts import Facts
from d9mlint.checks.finding import Finding
from d9mlint.checks.kernels import is_layer, live_ops, uses_gpu
from d9mlint.checks.wording import called

_DEVICES = {"cuda": " on a GPU", "cpu": " on the CPU", "any": ""}
_FIRST_TORCH_TO_RAISE = (1, 7)


def check(facts: Facts) -> Iterator[Finding]:
    for run in facts.runs:
        for op in (*live_ops(facts, run), *_trained_elsewhere(facts, run)):
            row = op.effect.row
            if row.strict == "mends":
                continue
            raises = row.strict == "raises" and not (
                row.library.framework == "torch" and facts.tables.version("torch") < _FIRST_TORCH_TO_RAISE
            )
            kernel = f"{row.phase} kernel{_DEVICES[row.device]}"
            outcome = "deterministic mode raises" if raises else "it may vary even in deterministic mode"
            message = f"{called(op.effect)} has no deterministic {kernel}, so {outcome}"
            yield Finding(op.effect.site, message, row.remedy or "Use another op").concerning(run, op)


def _trained_elsewhere(facts: Facts, run: Run) -> list[Visit[Op]]:
    """A package's layers that this run only makes, where code that no entry point reaches does the training."""
    library = facts.runs[-1]
    if run is library or library.entry or not library.trace.marks("gradient"):
        return []
    return [
        op
        for op in run.trace.of(Op)
        if is_layer(op)
        and op.effect.row.device == "cuda"
        and facts.program.modules.is_package(op.effect.site.file.path.parent)
        and uses_gpu(facts, library, op.effect.row.library.framework)
    ]
