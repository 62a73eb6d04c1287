"""Watch NumPy's global stream, and generators made from entropy.

NumPy's classes are compiled and cannot be wrapped, and replacing them or its functions would break `isinstance`,
pickling and Numba. But they get two things from Python: all entropy comes from `randbits`, and each draw holds a lock.
While the guard is open, new locks are of a class that can be switched to one that watches, and back.
"""

import abc
import gc
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType, SimpleNamespace
from typing import Any

from d9m._core.patches import set_attribute, wrap
from d9m._core.uncompiled import uncompiled
from d9m._unseeded import blame, lineage, verdicts, watches
from d9m._unseeded.verdicts import Verdict

_Instruction = tuple[int, int]  # The identity of a code object, and an offset in it.

_RLock: Any = type(threading.RLock())
_STREAM = "NumPy"
_LEAST_ENTROPY = 2**100  # NumPy takes 128 bits.
_MOST_OUTPUTS = 2**27

_entropy: dict[str, Any] | None = None  # The last state in which the global stream was known to be unseeded.
_searched: set[Verdict] = set()  # Finding a lock's owner takes a pass over the heap, so each line gets one.


class _Lock(_RLock):  # type: ignore[misc]
    made_under: _Instruction | None = None
    watch: "_Watch | None" = None


class _WatchingLock(_Lock):
    @uncompiled
    def __enter__(self) -> None:
        self.acquire()
        try:
            if watch := self.watch:
                watch.enter(_instruction())
        except BaseException:
            self.release()
            raise

    @uncompiled
    def __exit__(self, *error: object) -> None:
        try:
            if watch := self.watch:
                watch.leave()
        finally:
            self.release()


class _Watch(watches.Watch):
    """Seeding a generator and reading its state may take the lock too, so its state afterwards tells what happened."""

    def __init__(self, lock: _Lock, verdict: Verdict | None = None) -> None:
        super().__init__(_STREAM, verdict)
        self._lock = lock
        self._depth = 0
        self._call: tuple[Verdict, float] | None = None
        lock.watch, lock.__class__ = self, _WatchingLock

    def enter(self, instruction: _Instruction) -> None:
        self._depth += 1
        if self._depth == 1 and (verdict := self._begin(instruction)):
            self._call = verdict, time.perf_counter()

    def leave(self) -> None:
        try:
            if self._depth == 1 and self._call:
                (verdict, began), self._call = self._call, None
                # No generator gives an output a nanosecond.
                self._end(verdict, min(int((time.perf_counter() - began) * 1e9), _MOST_OUTPUTS))
        finally:
            self._depth -= 1

    @abc.abstractmethod
    def _begin(self, instruction: _Instruction) -> Verdict | None: ...

    @abc.abstractmethod
    def _end(self, verdict: Verdict, reach: int) -> None: ...

    def _has_moved(self, before: Any, after: Any) -> bool:
        if lineage.mark(before) == lineage.mark(after):
            self.overlook()
            return False
        self.release()
        return True

    def _remove(self) -> None:
        self._lock.watch, self._lock.__class__ = None, _Lock


class _GlobalWatch(_Watch):
    def __init__(self, lock: _Lock, bits: Any) -> None:
        self._bits = bits
        self._start = self._before = bits.state
        super().__init__(lock)

    def _begin(self, instruction: _Instruction) -> Verdict | None:
        self._before = self._bits.state
        return self.concern()

    def _end(self, verdict: Verdict, reach: int) -> None:
        before, after = self._before, self._bits.state
        if self._has_moved(before, after) and lineage.follows(before, after, reach):
            if lineage.follows(self._start, before):
                verdicts.give(verdict)


class _GeneratorWatch(_Watch):
    """Begins inside the bit generator's `__init__`, which has no frame, so all it has is the lock and the entropy."""

    def __init__(self, lock: _Lock, entropy: int, verdict: Verdict) -> None:
        self._entropy, self._unshared = entropy, entropy + 1
        self._bits: Any = None
        super().__init__(lock, verdict)

    def _begin(self, instruction: _Instruction) -> Verdict | None:
        is_being_made = instruction == self._lock.made_under
        return None if is_being_made or self._release_if_seeded() else self.concern()

    def _end(self, verdict: Verdict, reach: int) -> None:
        if self._release_if_seeded():
            return
        if self._bits is None and verdict not in _searched:
            _searched.add(verdict)
            base = sys.modules["numpy.random"].BitGenerator
            self._bits = next((each for each in gc.get_referrers(self._lock) if issubclass(type(each), base)), None)
        if not type(self._bits).__module__.startswith("numpy."):
            self.release()
            return
        start, after = type(self._bits)(self._entropy).state, self._bits.state
        if self._has_moved(start, after) and lineage.follows(start, after, reach):
            _searched.discard(verdict)  # Another guard may have to say it too.
            verdicts.give(verdict)

    def _release_if_seeded(self) -> bool:
        """`RandomState(n)` starts from entropy and then lets go of it, as `seed` does. This spares them the search."""
        is_seeded = sys.getrefcount(self._entropy) <= sys.getrefcount(self._unshared)
        if is_seeded:
            self.release()
        return is_seeded


class _Making(threading.local):
    """A bit generator makes its lock and then takes entropy, unless it gets a `SeedSequence` that took it before."""

    lock: _Lock | None = None
    sequence: tuple[int, int, Verdict] | None = None  # A library's: the code that made it, and its entropy.


_making = _Making()


def remember(numpy: ModuleType) -> None:
    global _entropy
    bits = numpy.mtrand._rand._bit_generator
    entropy = getattr(bits._seed_seq, "entropy", None)  # `np.random.seed` drops the sequence.
    starts = [_entropy] if _entropy else []
    if type(bits) is numpy.MT19937 and type(entropy) is int and entropy >= _LEAST_ENTROPY:
        starts.append(numpy.MT19937(entropy).state)
    _entropy = bits.state if any(lineage.follows(start, bits.state) for start in starts) else None


def install(numpy: ModuleType, undo: ExitStack) -> None:
    module: Any = sys.modules.get("numpy.random.bit_generator")
    locks = [name for name in ("RLock", "Lock") if hasattr(module, name)]
    if not locks or not hasattr(module, "randbits"):
        return
    undo.callback(_searched.clear)
    undo.callback(watches.release_all, _STREAM)
    if not watches.guard_has_seed():
        _watch_global(numpy, undo)
    set_attribute(module, locks[0], _make_lock, undo)
    wrap(module, "randbits", _around_randbits, undo)


def _watch_global(numpy: ModuleType, undo: ExitStack) -> None:
    remember(numpy)
    if _entropy:
        stream, lock = numpy.mtrand._rand, _Lock()
        _lock_with(stream, lock)
        undo.callback(lambda: _lock_with(stream, stream._bit_generator.lock))
        _GlobalWatch(lock, stream._bit_generator)


def _lock_with(stream: Any, lock: object) -> None:
    """A `RandomState` takes its lock from its bit generator, in `__init__`, which also drops a spare normal number."""
    bits, state = stream._bit_generator, stream.get_state(legacy=False)
    stream.__init__(SimpleNamespace(capsule=bits.capsule, lock=lock))
    stream._bit_generator = bits
    if state["has_gauss"]:
        stream.set_state(state)


def _instruction() -> _Instruction:
    """The one that called NumPy, which called our caller."""
    frame = sys._getframe(1).f_back
    return (id(frame.f_code), frame.f_lasti) if frame else (0, 0)


@uncompiled
def _make_lock() -> _Lock:
    _making.lock = lock = _Lock()
    lock.made_under = instruction = _instruction()
    if _making.sequence:
        (code, entropy, verdict), _making.sequence = _making.sequence, None
        if code == instruction[0]:
            _GeneratorWatch(lock, entropy, verdict)
    return lock


def _around_randbits(original: Callable[[int], int]) -> Callable[[int], int]:
    def randbits(count: int) -> int:
        entropy = original(count)
        _took_entropy(entropy, _instruction())
        return entropy

    return randbits


@uncompiled
def _took_entropy(entropy: int, instruction: _Instruction) -> None:
    newest, _making.lock = _making.lock, None
    if (cause := blame.cause()) is None or verdicts.is_given(verdict := verdicts.entropy_generator(_STREAM, cause)):
        return
    if newest and newest.made_under == instruction:
        _GeneratorWatch(newest, entropy, verdict)
    elif cause.library:
        _making.sequence = instruction[0], entropy, verdict
    else:
        verdicts.give(verdicts.entropy_seed(_STREAM, cause))
