"""Time what a seeded guard adds to each task of a process pool, with no framework loaded.

python benchmarks/task_seeding.py [--numpy]

A figure is the CPU time of the parent and the worker together, and the median of five rounds. The exit status is 1 if
one misses the target.
"""

import contextlib
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import d9m

TARGET = 1.0  # In milliseconds.
TASKS = 2000


def through_pool() -> None:
    with multiprocessing.Pool(1) as pool:
        pool.map(abs, range(TASKS), chunksize=1)
        pool.close()
        pool.join()


def through_executor() -> None:
    with ProcessPoolExecutor(1) as pool:
        list(pool.map(abs, range(TASKS)))


def milliseconds(submit: Callable[[], None], is_seeded: bool) -> float:
    start = sum(os.times()[:4])
    with d9m.guard(0) if is_seeded else contextlib.nullcontext():
        submit()
    return (sum(os.times()[:4]) - start) / TASKS * 1e3


def main() -> int:
    if "--numpy" in sys.argv:
        import numpy.random  # noqa: F401
    worst = 0.0
    for name, submit in ("Pool.map", through_pool), ("ProcessPoolExecutor.map", through_executor):
        added = statistics.median(milliseconds(submit, True) - milliseconds(submit, False) for _ in range(5))
        print(f"{name}: {added:+.2f} ms for each task (target {TARGET} ms)")
        worst = max(worst, added)
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
