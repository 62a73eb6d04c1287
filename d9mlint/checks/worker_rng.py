"""Processes or threads that are unseeded, share a stream, or all repeat one."""

from collections.abc import Iterator

from d9mlint.analysis.effects import Draw, Seed
from d9mlint.analysis.flow import PROCESSES, SEEDED, Visit, Worker
from d9mlint.analysis.program import Run
from d9mlint.analysis.values import Const
from d9mlint.checks.finding import Finding, Fix, Replace, code, some
from d9mlint.checks.shared.facts import Cause, Facts, Gap
from d9mlint.checks.shared.placement import runs_at_most_once
from d9mlint.checks.shared.seeding import (
    REPEATS,
    argument_of,
    at_start,
    beside_other_seeds,
    fresh_seed,
    set_argument,
)
from d9mlint.checks.shared.threads import is_kept_by_pool
from d9mlint.checks.shared.wording import called

_OWN_STREAM = "Seed each worker from the task's number or the rank, as `d9m.Seeder(seed).reseed(task)` does"
_OWN_GENERATOR = "Give each task, not each thread, a seeded generator, such as `d9m.Seeder(seed).generator(task)`"
_IN_LOADER = "Pass the loader `worker_init_fn=d9m.Seeder(seed).worker_init_fn`"


def check(facts: Facts) -> Iterator[Finding]:
    for gap in facts.gaps(Cause.IN_PROCESS):
        message = f"{called(gap.first.effect)} draws from {gap.title} in a worker process that does not seed it"
        yield _in_process(facts, gap, message)
    for run in facts.runs:
        yield from _hogwild(run)
        reported = set()
        for draw in facts.draws(run):
            for worker in draw.context.workers():
                key = (worker.spawn.site, draw.stream)
                finding = None if key in reported else _judge(facts, run, draw, worker)
                if finding and facts.matters(draw):
                    reported.add(key)
                    yield finding.concerning(run, draw, draw.status.cause)
                if worker.spawn.kind in (*PROCESSES, "loader"):
                    break


def _judge(facts: Facts, run: Run, draw: Visit[Draw], worker: Worker) -> Finding | None:
    kind, seed, stream = worker.spawn.kind, draw.status.cause, draw.stream
    assert stream is not None
    if draw.is_derived or draw.effect.row.does == "seeder":
        return None
    is_inside = seed is not None and worker in seed.context.workers()
    # Generators that are made in a loop are taken to be one for each worker.
    is_private = not stream.name and (is_inside or seed is None or (seed.effect.made and seed.context.loops > 0))
    source = stream.title if stream.name else f"the generator from {seed.effect.site.place}" if seed else ""
    subject = f"{called(draw.effect)} draws from {source}"
    if seed and is_inside and is_kept_by_pool(run, seed):
        message = f"{subject}, which each thread keeps, so its numbers depend on which thread takes the task"
        return Finding(draw.effect.site, message, _OWN_GENERATOR)
    if kind == "prange":
        message = f"{called(draw.effect)} draws in a `prange` loop, whose other threads no seed reaches"
        return None if is_inside else Finding(draw.effect.site, message, "Seed inside the loop, from its index")
    if kind in ("thread", "prefetch"):
        if is_private or draw.effect.row.library.framework == "tensorflow":
            return None
        if worker.many or _has_rival(facts, run, draw, worker):
            message = f"{subject}, which threads share, so timing decides who gets which number"
            return Finding(draw.effect.site, message, _OWN_GENERATOR)
    elif draw.status.kind != SEEDED or seed is None or kind == "map":
        return None
    elif kind == "loader":
        return _in_loader(draw, seed, worker, subject, is_inside)
    elif worker.many and kind != "rank":
        by_initializer = is_inside and "initializer" in seed.context.scopes
        if by_initializer or not (is_inside or is_private):
            gap = Gap(run, stream, [draw], Cause.IN_PROCESS, None)
            lapse = "so its numbers depend on which worker takes the task" if kind == "pool" else "which each repeats"
            return _in_process(facts, gap, f"{subject} in worker processes, {lapse}")
    return None


def _has_rival(facts: Facts, run: Run, draw: Visit[Draw], worker: Worker) -> bool:
    return any(
        other.stream is draw.stream and worker in other.beside and worker not in other.context.workers()
        for other in facts.draws(run)
    )


def _in_loader(draw: Visit[Draw], seed: Visit[Seed], loader: Worker, subject: str, is_inside: bool) -> Finding | None:
    effect = seed.effect
    if not loader.many:
        return None
    if not is_inside:
        if effect.made and effect.row.draws:
            return None
        message = f"{subject}, which each DataLoader worker copies, so workers and epochs repeat the same numbers"
        return Finding(draw.effect.site, message, f"{_IN_LOADER}, or reseed it from `get_worker_info().seed`")
    if "initializer" not in seed.context.scopes or type(effect.source) is not Const:
        return None
    argument = argument_of(effect.site, effect.row, effect.row.seed) if effect.direct else None
    edits = [Replace(argument, code("{torch.initial_seed}() % 2**32"))] if argument else []
    return Finding(
        effect.site,
        f"{called(effect)} gives every DataLoader worker the same seed in every epoch, so they repeat the same numbers",
        f"{_IN_LOADER}, or seed with `torch.initial_seed() % 2**32`",
        [Fix("Use the worker's own seed", (edit,), risk="it changes results that already repeat") for edit in edits],
    )


def _in_process(facts: Facts, gap: Gap, message: str) -> Finding:
    draw, effect = gap.first, gap.first.effect
    help_text, fixes = _OWN_STREAM, []
    is_sent = effect.row.at == "use" and effect.row.seed and effect.row.library.library == "scikit-learn"
    if is_sent and effect.direct and not _is_made_in_worker(draw):
        # The estimator is made in the parent, and carries its seed to the workers.
        is_repeated = not runs_at_most_once(effect.site)
        seed = code(gap.stream.derive) if is_repeated else str(fresh_seed(facts, gap.run, effect.site.node))
        help_text = f"Pass it `{effect.row.seed[0]}=`"
        fixes = [Fix(help_text, (set_argument(effect.site, effect.row, effect.row.seed[0], seed),), REPEATS)]
    elif gap.stream.name and gap.run.entry:
        process = draw.context.process
        peers = [g for g in facts.gaps(Cause.IN_PROCESS) if g.first.context.process is process and g is not gap]
        gaps = sorted([gap, *peers], key=lambda other: other.stream.name)
        fixes = some(beside_other_seeds(facts, gaps), at_start(facts, gaps))
    return Finding(effect.site, message, help_text, fixes, subject=gap.stream.name).concerning(gap.run, draw)


def _is_made_in_worker(draw: Visit[Draw]) -> bool:
    process = draw.context.process
    return process is not None and len(draw.context.stack) > len(process.parent.stack)


def _hogwild(run: Run) -> Iterator[Finding]:
    for shared in run.trace.marks("shared-memory")[:1]:
        for gradient in run.trace.marks("gradient"):
            process = gradient.context.process
            if process and process.many and process is not shared.context.process:
                yield Finding(
                    process.spawn.site,
                    f"These processes update the weights shared at {shared.effect.site.place} in no fixed order",
                    "Train in one process, or use `DistributedDataParallel`, which averages gradients in step",
                ).concerning(run, shared, gradient)
                return
