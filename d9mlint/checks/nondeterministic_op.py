"""An op that, with these arguments and versions, varies or raises even in deterministic mode."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from d9mlint.analysis.effects import Mendable, Op
from d9mlint.analysis.flow import SUBSTITUTE, UNKNOWN, Visit
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import Finding, Fix, some
from d9mlint.checks.shared.availability import can_import_d9m, is_supported
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.gradients import mode_raises
from d9mlint.checks.shared.guard_fixes import enable, lacks_tensorflow_seed
from d9mlint.checks.shared.kernels import can_substitute, is_ever_on, is_layer, live_ops, mend, switch_at, uses_gpu
from d9mlint.checks.shared.op_fixes import rewrite
from d9mlint.checks.shared.phrases import called

_DEVICES = {"cuda": " on a GPU", "cpu": " on the CPU", "any": ""}


class _Use(NamedTuple):
    run: Run
    op: Visit[Op]
    is_run: bool  # The run itself reaches the kernel, and does not just make the layer.


def check(facts: Facts) -> Iterator[Finding]:
    by_place: dict[ast.AST, list[_Use]] = {}
    for use in _uses(facts):
        if use.op.effect.row.strict != "mends":
            by_place.setdefault(use.op.effect.site.node, []).append(use)
    for uses in by_place.values():
        effect, fixes = uses[0].op.effect, _fixes(facts, uses)
        message, advice = _message(facts, effect), _advice(facts, uses[0])
        for run, op, _ in uses:
            finding = Finding(effect.site, message, advice, fixes).concerning(run, op)
            finding.related.update(fix.path for fix in fixes)
            yield finding


def _uses(facts: Facts) -> Iterator[_Use]:
    for run in facts.runs:
        ops = (op for op in live_ops(facts, run) if run.entry or not _is_left_to_callers(facts, op.effect))
        yield from (_Use(run, op, run.entry is not None) for op in ops)
        yield from (_Use(run, op, False) for op in _trained_elsewhere(facts, run))


def _is_left_to_callers(facts: Facts, op: Op) -> bool:
    """Code that could not be traced still runs under `d9m`, if every program that imports it does."""
    if not can_substitute(facts, op.row):
        return False
    callers = [run for run in facts.runs if run.entry and op.site.file.path in facts.program.files_of(run.entry)]
    return bool(callers) and all(is_ever_on(run, SUBSTITUTE) for run in callers)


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
        and not (can_substitute(facts, op.effect.row) and is_ever_on(run, SUBSTITUTE))
    ]


def _message(facts: Facts, op: Op) -> str:
    row = op.row
    if not row.library.framework:  # There is no mode to speak of.
        return f"{called(op)} may vary between runs" + (f": {row.why}" if row.why else "")
    outcome = "deterministic mode raises" if mode_raises(facts, op) else "it may vary even in deterministic mode"
    return f"{called(op)} has no deterministic {row.phase} kernel{_DEVICES[row.device]}, so {outcome}"


def _advice(facts: Facts, use: _Use) -> str:
    effect, row = use.op.effect, use.op.effect.row
    equivalent = row.equivalent_of(effect.name)
    if equivalent and not equivalent.startswith("d9m."):
        return f"Use `{equivalent}`"
    if not ((equivalent or row.substituted) and is_supported(facts, row)):
        return row.remedy or "Use another op"
    ways = [f"use `{equivalent}`"] if equivalent else []
    if row.substituted:
        is_declined = switch_at(use.run, use.op, SUBSTITUTE).kind == "off"
        ways.append("leave out `substitute=False`" if is_declined else "start the program with `d9m.enable()`")
    advice = ", or ".join(ways)
    if not can_import_d9m(facts, row.library.framework):
        return f"Add d9mlint to the project's dependencies and {advice}"
    return advice[0].upper() + advice[1:]


def _fixes(facts: Facts, uses: list[_Use]) -> list[Fix]:
    """The equivalent together with `d9m.enable()`. Where the source cannot be rewritten, substitution alone."""
    if (op := uses[0].op.effect).row.mend:
        return some(mend(Mendable(op.site, op.name, op.row, op.direct, {})))
    rewrites = [
        rewrite(facts, op) for op in {(u.op.effect.name, u.op.effect.written): u.op.effect for u in uses}.values()
    ]
    switches = [_enabling(facts, use) for use in uses]
    enabling, fixes = some(*dict.fromkeys(switches)), []
    if all(rewrites):
        first, *rest = sorted(some(*rewrites), key=lambda fix: not fix.unsafe)
        # `d9m.enable()` must wait for TensorFlow's seed, and this finding is what would add it.
        is_early = any(use.is_run and lacks_tensorflow_seed(use.run) for use in uses)
        fixes.append(replace(first, also=(*rest, *enabling), goes_last=is_early))
    if all(switches) and all(can_substitute(facts, use.op.effect.row) for use in uses):
        awaits = frozenset(node for fix in enabling for node in fix.awaits)
        fixes.append(replace(enabling[0], also=(*enabling[1:],), awaits=awaits))
    return sorted(fixes, key=lambda fix: fix.unsafe)


def _enabling(facts: Facts, use: _Use) -> Fix | None:
    run, op, is_run = use
    row = op.effect.row
    if not (is_run and is_supported(facts, row) and can_import_d9m(facts, row.library.framework)):
        return None
    mode = switch_at(run, op, f"{row.library.framework}.mode")
    if switch_at(run, op, SUBSTITUTE).kind or (mode.kind == UNKNOWN and mode.cause):
        return None  # The program runs under `d9m` already, or an option of the author's selects the mode.
    return enable(facts, run, op.context.process)
