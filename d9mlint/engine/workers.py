"""Jobs shared between this process and a pool. What passes between them is this run's own data, never the cache's."""

import contextlib
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from d9mlint.engine.stack import with_deep_stack

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

PER_WORKER = 2**19  # Characters of code that repay a worker's start.
START = "fork" if hasattr(os, "fork") else "spawn"
_MOST_WORKERS = 7
_BETWEEN_COLLECTIONS = 2**22

_uncollected = 0


@dataclass(eq=False)
class Job:
    action: Callable[[], Any]
    size: int
    leaves_cycles: bool = True
    result: Any = None
    error: Exception | None = None

    def outcome(self) -> Any:
        if self.error:
            raise self.error
        return self.result


def run(jobs: Sequence[Job]) -> None:
    """This process does the largest job, those that no worker has begun, and those that fail in one."""
    ordered = sorted(jobs, key=lambda job: -job.size)
    futures: dict[Job, Future[Any]] = {}
    with contextlib.ExitStack() as stack:
        if count := count_for(jobs):
            with contextlib.suppress(OSError, ImportError, RuntimeError):  # The system may allow no pool.
                pool = stack.enter_context(_pool(count))
                futures.update((job, pool.submit(_in_worker, job)) for job in ordered[1:])
        for job in ordered:
            if job not in futures or futures[job].cancel():
                _run_here(job)
        for job, future in futures.items():
            if not future.cancelled() and future.exception():
                _run_here(job)
            elif not future.cancelled():
                job.result = future.result()


def count_for(jobs: Sequence[Job]) -> int:
    """How many workers these jobs are worth."""
    if START == "spawn" and sys.version_info < (3, 11):  # It would import modules from the working directory.
        return 0
    others = sorted(job.size for job in jobs)[:-1]
    return min(cores() - 1, _MOST_WORKERS, len(others), sum(others) // PER_WORKER)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _pool(count: int) -> "Executor":
    import multiprocessing  # Most runs have no need of these.
    from concurrent.futures import ProcessPoolExecutor

    if START == "spawn":
        os.environ["PYTHONSAFEPATH"] = "1"
    return ProcessPoolExecutor(count, multiprocessing.get_context(START), _end_with_parent)


def _end_with_parent() -> None:
    import multiprocessing

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=wait, daemon=True).start()


def _in_worker(job: Job) -> Any:
    with_deep_stack(lambda: _run_here(job))
    return job.outcome()


def _run_here(job: Job) -> None:
    """An analysis leaves its trees in cycles. They are collected now and then, and not after the last job."""
    global _uncollected
    if job.leaves_cycles and _uncollected > _BETWEEN_COLLECTIONS:
        gc.unfreeze()
        gc.collect()
        _uncollected = 0
    _uncollected += job.size * job.leaves_cycles
    try:
        job.result = job.action()
    except Exception as error:
        job.error = error
