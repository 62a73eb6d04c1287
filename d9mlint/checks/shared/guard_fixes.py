"""The fix that adds `d9m.enable()`, and what stands in the way of turning a deterministic mode on."""

import ast
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from d9mlint.analysis.effects import Draw, Op
from d9mlint.analysis.flow import PARTIAL, SUBSTITUTE, UNSEEDED, Visit, Worker
from d9mlint.analysis.modules import is_main_test
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import Fix, code
from d9mlint.checks.shared.availability import with_reminder
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.gradients import mode_raises
from d9mlint.checks.shared.kernels import can_substitute, is_ever_on, live_ops, switch_at
from d9mlint.checks.shared.placement import Place, start_of_program

SLOWER = "Deterministic kernels can be slower than the default ones."


def enable(facts: Facts, run: Run, process: Worker | None) -> Fix | None:
    """Every finding in a process gets the same fix, so that the line is added once."""
    if (run, process) not in facts.enabling:
        facts.enabling[run, process] = _enable(facts, run, process)
    return facts.enabling[run, process]


def refused(facts: Facts, run: Run) -> list[Op]:
    """The ops at which the mode would stop the program. Code that is imported and not traced counts too."""
    assert run.entry is not None
    files = facts.program.files_of(run.entry)
    untraced = (op for other in facts.runs if other.entry is None for op in live_ops(facts, other))
    imported = [op for op in untraced if op.effect.site.file.path in files]
    if is_ever_on(run, SUBSTITUTE):
        imported = [op for op in imported if not can_substitute(facts, op.effect.row)]
    return [op.effect for op in (*live_ops(facts, run), *imported) if mode_raises(facts, op.effect)]


def awaiting(fix: Fix, ops: Iterable[Op]) -> Fix:
    return replace(fix, awaits=frozenset(op.site.node for op in ops))


def lacks_tensorflow_seed(run: Run) -> bool:
    """In its deterministic mode, TensorFlow refuses to draw from a stream that is not seeded."""
    draws = (draw for draw in run.trace.of(Draw) if draw.stream and draw.stream.name.startswith("tensorflow"))
    return any(draw.status.kind in (UNSEEDED, PARTIAL) for draw in draws)


def draws_in_maps(facts: Facts, run: Run) -> list[Visit[Draw]]:
    """TensorFlow's mode makes a parallel `map` serial, and so fixes which item gets which number."""
    return [draw for draw in facts.draws(run) if any(w.spawn.kind == "map" for w in draw.context.workers())]


def _enable(facts: Facts, run: Run, process: Worker | None) -> Fix | None:
    if lacks_tensorflow_seed(run):
        return None
    everywhere: list[Visit[Any]] = [*live_ops(facts, run), *draws_in_maps(facts, run)]
    visits = sorted((visit for visit in everywhere if visit.context.process is process), key=lambda v: v.index)
    place = _at_authors_switch(run, visits) or start_of_program(facts, run, visits)
    if place is None:
        return None
    fix = Fix("Add `d9m.enable()`", (place.insert(code("{d9m.enable}()")),), with_reminder(facts, SLOWER))
    return awaiting(fix, (op for op in refused(facts, run) if not can_substitute(facts, op.row)))


def _at_authors_switch(run: Run, visits: list[Visit[Any]]) -> Place | None:
    """Where the author turns the mode on under a condition, `d9m` comes under the same condition."""
    ops = (visit for visit in visits if isinstance(visit.effect, Op))
    statuses = [switch_at(run, op, f"{op.effect.row.library.framework}.mode") for op in ops]
    if not statuses or not all(status.kind in ("on", "warn") for status in statuses):
        return None
    switch = statuses[0].cause
    if switch is None or switch.effect.row.library.library == "d9m":
        return None
    sites = (switch.effect.site, *(frame.site for frame in switch.context.stack))
    around = (node for site in sites for node in site.file.ancestors(site.node))
    if not any(isinstance(node, ast.If) and not is_main_test(node.test) for node in around):
        return None
    statement = switch.effect.site.statement
    return Place(statement, after=isinstance(statement.node, ast.Expr))
