"""Processes or threads that are unseeded, share a stream, or all repeat one."""

import ast
from collections.abc import Iterator

from d9mlint.analysis.effects import Draw, Seed
from d9mlint.analysis.flow import PROCESSES, SEEDED, Visit, Worker
from d9mlint.analysis.names import dotted
from d9mlint.analysis.program import Run
from d9mlint.analysis.values import Const, FunctionNode
from d9mlint.checks.finding import REPEATS, Finding, Fix, Insert, Replace, code, some
from d9mlint.checks.shared.facts import Cause, Facts, Gap
from d9mlint.checks.shared.generators import drawn_seed
from d9mlint.checks.shared.groups import seed_in_group
from d9mlint.checks.shared.phrases import called
from d9mlint.checks.shared.roots import roots_of
from d9mlint.checks.shared.seed_fixes import argument_of, is_taken, set_argument
from d9mlint.checks.shared.tasks import in_processes, per_batch
from d9mlint.checks.shared.threads import is_kept_by_pool

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.DictComp)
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
    is_private = is_private or bool(seed and seed.effect.made and _is_keyed_by_task(seed, draw, worker))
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
            return Finding(draw.effect.site, message, _OWN_GENERATOR, per_batch(facts, run, worker))
    elif draw.status.kind != SEEDED or seed is None or kind == "map":
        return None
    elif kind == "loader":
        return _in_loader(draw, seed, worker, subject, is_inside)
    elif (worker.many and kind != "rank") or (kind == "pool" and worker.is_one_of_several):
        by_initializer = is_inside and "initializer" in seed.context.scopes
        if by_initializer or not (is_inside or is_private):
            gap = Gap(run, stream, [draw], Cause.IN_PROCESS, None)
            lapse = "so its numbers depend on which worker takes the task" if kind == "pool" else "which each repeats"
            return _in_process(facts, gap, f"{subject} in worker processes, {lapse}")
    return None


def _is_keyed_by_task(seed: Visit[Seed], draw: Visit[Draw], worker: Worker) -> bool:
    """The task's own function makes the generator from the task's number, though an earlier call may have kept it."""
    site = seed.effect.site
    is_beside = site.statement.parent in list(draw.effect.site.file.ancestors(draw.effect.site.node))
    return is_beside and any(isinstance(n, ast.Name) and n.id == worker.spawn.number for n in ast.walk(site.node))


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
        advice = f"{_IN_LOADER}, or reseed it from `get_worker_info().seed`"
        return Finding(draw.effect.site, message, advice, _reseed_pipeline(draw))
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


def _reseed_pipeline(draw: Visit[Draw]) -> list[Fix]:
    """The loader gives each worker its own `random`. The same line may also be given another kind of transform."""
    site, row = draw.effect.site, draw.effect.row
    callee = dotted(site.node.func) if isinstance(site.node, ast.Call) else ""
    is_plain = isinstance(site.statement.node, ast.Assign | ast.Return | ast.Expr) and callee[:1] not in ("", ".")
    is_nested = any(isinstance(node, (*_LOOPS[2:], ast.Lambda)) for node in site.file.ancestors(site.node))
    if row.library.library != "albumentations" or not is_plain or is_nested:
        return []
    test = code(
        "if isinstance({target}, ({albumentations.BaseCompose}, {albumentations.BasicTransform})):", target=callee
    )
    seeding = code("    {target}.set_random_seed({random.getrandbits}(32))", target=callee)
    return [Fix("Reseed it for each item", (Insert(site.statement, (f"{test}\n{seeding}",)),), REPEATS)]


def _in_process(facts: Facts, gap: Gap, message: str) -> Finding:
    draw, effect = gap.first, gap.first.effect
    help_text, fixes = _OWN_STREAM, []
    is_sent = effect.row.at == "use" and effect.row.seed and effect.row.library.library == "scikit-learn"
    if is_sent and effect.direct and not _is_made_in_worker(draw):
        # The estimator is made in the parent, and carries its seed to the workers.
        help_text = f"Pass it `{effect.row.seed[0]}=`"
        fixes = _for_estimator(facts, gap, help_text)
    elif gap.stream.name and gap.run.entry and (process := draw.context.process):
        # The parent may have seeded some of the streams that the tasks draw from, and not others.
        draws = [d for d in facts.draws(gap.run) if d.context.process is process and d.stream and d.stream.name]
        wanting = [d for d in draws if facts.matters(d) and not _is_seeded_in(d, process)]
        streams = sorted({gap.stream, *(d.stream for d in wanting if d.stream)}, key=lambda stream: stream.name)
        own = ([d for d in wanting if d.stream is stream] or gap.draws for stream in streams)
        gaps = [Gap(gap.run, stream, found, gap.cause, None) for stream, found in zip(streams, own, strict=True)]
        fixes = some(facts.once(seed_in_group, gap.run)) or in_processes(facts, gaps)
    return Finding(effect.site, message, help_text, fixes, subject=gap.stream.name).concerning(gap.run, draw)


def _is_seeded_in(draw: Visit[Draw], process: Worker) -> bool:
    seed = draw.status.cause
    return seed is not None and seed.context.process is process and "initializer" not in seed.context.scopes


def _for_estimator(facts: Facts, gap: Gap, title: str) -> list[Fix]:
    """An estimator that is made in the parent carries its seed to the workers, and to every fit of it."""
    run, draw, site = gap.run, gap.first, gap.first.effect.site
    assert draw.context.process is not None
    parent, roots = draw.context.process.parent, roots_of(facts, run)
    around = list(site.file.ancestors(site.node))
    loops = sum(isinstance(node, _LOOPS) for node in around)
    is_once = not loops and all(facts.is_once(node) for node in around if isinstance(node, FunctionNode))
    root = roots.at(site, []) if is_once and run.entry else None
    is_free = root and not is_taken(run, root, "generator") and roots.claims_plain("generator", site.node)
    seed = root.text if root and is_free else drawn_seed(facts, run, parent, {}, gap.stream)
    fits = {d.context.process for d in facts.draws(run) if d.effect.site == site}
    uses = [(*(frame.site for frame in fit.parent.stack), fit.spawn.site) for fit in fits if fit]
    in_loop = any(
        isinstance(n, _LOOPS) and n not in around for use in uses for s in use for n in s.file.ancestors(s.node)
    )
    is_refitted = in_loop or len({use[-1].text for use in uses}) < len(set(uses))
    risk = "the estimator is fitted repeatedly, and every fit would be alike" * (is_refitted and bool(is_once or loops))
    row = draw.effect.row
    return [Fix(title, (set_argument(site, row, row.seed[0], seed),), REPEATS, risk)] if seed else []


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
