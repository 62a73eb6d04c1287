"""Jobs shared between this process and others.

A worker is a new Python on every platform. It is not `multiprocessing`'s, which would run the caller's script again.
What passes through the pipes is this run's own data, and never anything from the cache.
"""

import contextlib
import gc
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from d9mlint.engine.stack import with_deep_stack

PER_WORKER = 2**19  # Characters of code that repay a worker's start.
_MOST_WORKERS = 7
_BETWEEN_COLLECTIONS = 2**22
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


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
    """A job that fails in a worker, or whose worker dies, is done again here."""
    pending = deque(sorted(jobs, key=lambda job: -job.size))
    own = list(_take(pending, 1))  # The largest never has to be copied.
    returned: list[Job] = []
    feeders = [threading.Thread(target=_feed, args=(pending, returned), daemon=True) for _ in range(count_for(jobs))]
    for feeder in feeders:
        feeder.start()
    runner = _Runner()
    for jobs_here in (own, _take(pending), _once_ended(feeders, returned)):
        for job in jobs_here:
            runner.run(job)


def count_for(jobs: Sequence[Job]) -> int:
    """How many workers these jobs are worth."""
    others = sorted(job.size for job in jobs)[:-1]
    return min(cores() - 1, _MOST_WORKERS, len(others), sum(others) // PER_WORKER)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def serve() -> None:
    """A worker's whole life. It ends with its parent, whose end of the pipe then closes."""
    with_deep_stack(_serve)


def _serve() -> None:
    import pickle

    runner = _Runner()
    with contextlib.suppress(EOFError):
        while job := pickle.load(sys.stdin.buffer):
            runner.run(job)
            sys.stdout.buffer.write(pickle.dumps(job.result))
            sys.stdout.buffer.flush()


class _Runner:
    """An analysis leaves its trees in cycles. They are collected now and then, and not after the last job."""

    def __init__(self) -> None:
        self._left = 0

    def run(self, job: Job) -> None:
        if job.leaves_cycles and self._left > _BETWEEN_COLLECTIONS:
            gc.collect()
            self._left = 0
        self._left += job.size * job.leaves_cycles
        try:
            job.result = job.action()
        except Exception as error:
            job.error = error


def _take(pending: deque[Job], most: int = sys.maxsize) -> Iterator[Job]:
    with contextlib.suppress(IndexError):
        for _ in range(most):
            yield pending.popleft()


def _once_ended(feeders: list[threading.Thread], returned: list[Job]) -> Iterator[Job]:
    for feeder in feeders:
        feeder.join()
    yield from returned


def _feed(pending: deque[Job], returned: list[Job]) -> None:
    import pickle
    from subprocess import DEVNULL, PIPE, Popen

    command = [sys.executable, "-c", _START, *sys.path]
    with contextlib.suppress(Exception), Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL) as worker:
        assert worker.stdin and worker.stdout
        try:
            for job in _take(pending):
                returned.append(job)
                worker.stdin.write(pickle.dumps(job))
                worker.stdin.flush()
                job.result = pickle.load(worker.stdout)
                if job.result is not None:
                    returned.remove(job)
        finally:
            worker.kill()  # It holds nothing but memory, which is slow to give back piece by piece.
