"""From a key to the bits that seed a stream, and what keys are made of: lineages and ranks.

What `material` and `number` return is part of the stored format: old checkpoints must resume on the same numbers.
"""

import hashlib
import itertools
import json
import operator
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from d9m._core.frames import callers

# The innermost launcher comes first: torchrun or Horovod may itself run under Slurm or MPI.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("LOCAL_RANK", "WORLD_SIZE"),  # Lightning's own launcher sets no `RANK`.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
Key = tuple["int | str | Key | None", ...]
_OWN = "_d9m_lineage"


def from_launcher() -> tuple[int, int]:
    """The rank and the number of ranks."""
    for rank_name, size_name in _LAUNCHERS:
        rank = _variable(rank_name)
        if rank is not None and rank >= 0:  # Scripts set -1 for a run that is not distributed.
            return rank, max(_variable(size_name) or 1, rank + 1)
    return _from_tf_config() or (0, _variable("WORLD_SIZE") or 1)


def is_launched() -> bool:
    """A `RANK` with no size may be a setting of the program's, such as a matrix's rank."""
    return "TF_CONFIG" in os.environ or any(size in os.environ for _, size in _LAUNCHERS)


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"the environment variable {name} must be an integer, not {text!r}") from None


def _from_tf_config() -> tuple[int, int] | None:
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if not config.get("cluster") or not config.get("task"):
            return None
        cluster, task = config["cluster"], config["task"]
        tasks = [(job, index) for job in ("chief", "worker") for index in range(len(cluster.get(job, ())))]
        own = (task["type"], int(task.get("index", 0)))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"the environment variable TF_CONFIG does not give a rank: {error!r}") from None
    return (tasks.index(own), len(tasks)) if own in tasks else None


def integer(value: Any, demand: str) -> int:
    """A plain `int` of what the program gave for a seed or a key. `demand` starts the error's message."""
    with suppress(TypeError):
        if not isinstance(value, bool):
            return int(operator.index(value))
    raise TypeError(f"{demand}, not {value!r}")


def material(key: Key, size: int) -> bytes:
    """JSON spells no two keys alike: it tells 1 from "1", and ("a", "b") from ("ab",)."""
    return hashlib.shake_256(json.dumps(key, separators=(",", ":")).encode("ascii")).digest(size)


def number(key: Key, bits: int) -> int:
    return int.from_bytes(material(key, (bits + 7) // 8), "little") % (1 << bits)


class Lineage:
    """The source of keys for what one process, thread or task starts, and for what would have taken entropy there."""

    def __init__(self, key: Key, parent: "Lineage | None" = None) -> None:
        self.key, self.parent = key, parent
        self.root: Lineage = parent.root if parent else self
        self.thread = threading.current_thread()
        self.has_ended = False
        self._counts: dict[Key, Iterator[int]] = {}
        self._namesakes: dict[str, list[int]] = {}

    def next(self, *purpose: str) -> Key:
        """Each module and its way here are counted apart, so that what happens only on some runs moves no other key.

        A library may compile only on a cold cache, and a pool may start workers only when it is busy.
        """
        way = []
        for name in callers():
            way.append("__main__" if name == "__mp_main__" else name)
            if name.partition(".")[0] not in sys.stdlib_module_names:
                break
        asker = (*purpose, *dict.fromkeys(way))
        return (material((self.key, asker, next(self._counts.setdefault(asker, itertools.count()))), 16).hex(),)

    def of_this_thread(self) -> "Lineage":
        thread = threading.current_thread()
        own = lineage_of(thread)
        if own is not None and own.root is self:
            return own
        if thread is self.thread:
            return self
        # It is older than the seed. Its namesakes are placed now too, since some may end before the others ask.
        alike = sorted((each for each in threading.enumerate() if each.name == thread.name), key=_native_id)
        ids = self._namesakes.setdefault(thread.name, [*map(_native_id, alike)])
        ids += {_native_id(thread)}.difference(ids)
        return Lineage((self.key, "thread", thread.name, ids.index(_native_id(thread))), self).hand_to(thread)

    def hand_to(self, thread: threading.Thread) -> "Lineage":
        self.thread, vars(thread)[_OWN] = thread, self
        return self

    @contextmanager
    def running(self) -> Iterator[None]:
        """Be this thread's for the length of a task."""
        thread = threading.current_thread()
        outer = lineage_of(thread)
        self.hand_to(thread)
        try:
            yield
        finally:
            self.has_ended, vars(thread)[_OWN] = True, outer


def lineage_of(thread: threading.Thread) -> Lineage | None:
    return vars(thread).get(_OWN)


def _native_id(thread: threading.Thread) -> int:
    """Systems count these up as threads start."""
    return thread.native_id or 0
