"""Threads whose generators outlive a task, so that a seed for each thread is not enough."""

from d9mlint.analysis.effects import Seed
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.program import Run


def is_kept_by_pool(run: Run, seed: Visit[Seed]) -> bool:
    """Whether a pool's thread makes this generator once, for whichever tasks it then takes."""
    worker = seed.context.worker
    if not (worker and worker.many and worker.spawn.kind == "thread" and worker.spawn.pooled and seed.effect.made):
        return False
    marks = run.trace.marks("kept-by-thread")
    return "initializer" in seed.context.scopes or any(mark.effect.site == seed.effect.site for mark in marks)
