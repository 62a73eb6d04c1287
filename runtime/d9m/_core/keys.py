"""From a key to the bits that seed a stream.

What `material` and `number` return is part of the stored format: old checkpoints must resume on the same numbers.
"""

import hashlib
import itertools
import json
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

Key = tuple["int | str | Key | None", ...]

_OWN = "_d9m_lineage"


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

    def has_given(self, purpose: str) -> bool:
        return any(asker[0] == purpose for asker in list(self._counts))

    def of_this_thread(self) -> "Lineage":
        thread = threading.current_thread()
        own: Lineage | None = vars(thread).get(_OWN)
        if own is not None and own.root is self:
            return own
        if thread is self.thread:
            return self
        return Lineage((self.key, "thread", thread.name), self).hand_to(thread)  # It is older than the seed.

    def hand_to(self, thread: threading.Thread) -> "Lineage":
        self.thread, vars(thread)[_OWN] = thread, self
        return self

    @contextmanager
    def running(self) -> Iterator[None]:
        """Be this thread's for the length of a task."""
        thread = threading.current_thread()
        outer = vars(thread).get(_OWN)
        self.hand_to(thread)
        try:
            yield
        finally:
            self.has_ended, vars(thread)[_OWN] = True, outer


def callers() -> Iterator[str]:
    """The module of each running function but ours, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not (name := str(frame.f_globals.get("__name__"))).startswith("d9m."):
            yield name
        frame = frame.f_back
