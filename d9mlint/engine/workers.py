"""Jobs shared between this process and workers. What passes between them is this run's own data, never the cache's.

Workers take their own jobs. A `concurrent.futures` pool would hand them out ahead of time, so that a core could idle,
and would pickle every part.
"""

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
    from multiprocessing.connection import Connection

PER_WORKER = 2**19  # Characters of code that repay a worker's start.
START = "fork" if hasattr(os, "fork") else "spawn"
_MOST_WORKERS = 7
_BETWEEN_COLLECTIONS = 2**22

Flags = Any  # A byte for each job, which may be in shared memory.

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
    """This process does the largest job, those that no worker has begun, and those that a worker does not deliver."""
    ordered = sorted(jobs, key=lambda job: -job.size)
    taken: Flags = bytearray(len(ordered))
    pipes: list[Connection] = []
    if count := count_for(jobs):
        with contextlib.suppress(OSError, ImportError):  # The system may allow no more processes.
            taken = _shared_flags(len(ordered))
            pipes.extend(_start(dict(enumerate(ordered[1:], 1)), taken) for _ in range(count))
    done = _take(dict(enumerate(ordered)), taken)
    delivered: dict[int, Any] = {}
    for pipe in pipes:
        with pipe, contextlib.suppress(EOFError, OSError):  # The worker has died.
            delivered |= pipe.recv()
    for number, job in enumerate(ordered):
        if number in delivered:
            job.result, job.error = delivered[number], None
        elif number not in done:
            _run_here(job)


def count_for(jobs: Sequence[Job]) -> int:
    """How many workers these jobs are worth."""
    if START == "spawn" and sys.version_info < (3, 11):  # It would import modules from the working directory.
        return 0
    others = sorted(job.size for job in jobs)[:-1]
    return min(cores() - 1, _MOST_WORKERS, len(others), sum(others) // PER_WORKER)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _shared_flags(count: int) -> Flags:
    import multiprocessing  # Most runs have no need of it.

    return multiprocessing.RawArray("b", count)


def _start(jobs: dict[int, Job], taken: Flags) -> "Connection":
    """Start a worker. Its results all come at its end, so that it never waits for this process."""
    import multiprocessing

    if START == "spawn":
        os.environ["PYTHONSAFEPATH"] = "1"
    context: Any = multiprocessing.get_context(START)
    results, sender = multiprocessing.Pipe(duplex=False)
    with sender:
        context.Process(target=_work, args=(jobs, taken, sender), daemon=True).start()
    return results


def _work(jobs: dict[int, Job], taken: Flags, sender: "Connection") -> None:
    import multiprocessing

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=end_with_parent, daemon=True).start()
    done = with_deep_stack(lambda: _take(jobs, taken))
    sender.send({number: job.result for number, job in done.items() if not job.error})


def _take(jobs: dict[int, Job], taken: Flags) -> dict[int, Job]:
    """Do the jobs that nobody has begun. A worker could die holding a lock; with none, a job is at worst done twice."""
    done = {}
    for number, job in jobs.items():
        if not taken[number]:
            taken[number] = 1
            _run_here(job)
            done[number] = job
    return done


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
