"""Watch NumPy's global stream, and generators made from entropy.

NumPy's classes are compiled and cannot be wrapped, and replacing them or its functions would break `isinstance`,
pickling and Numba. But they get two things from Python: all entropy comes from `randbits`, and each draw holds a lock.
While the guard is open, new locks are of a class that can be switched to one that watches, and back.
"""

import _thread
import gc
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType, SimpleNamespace
from typing import Any

from d9m._settings import set_attribute, wrap
from d9m._unseeded import blame, lineage, verdicts, watches
from d9m._unseeded.compiler import uncompiled
from d9m._unseeded.verdicts import Verdict

_STREAM = "NumPy"
_LEAST_ENTROPY = 2**100  # NumPy takes 128 bits.
_MOST_OUTPUTS = 2**27
_MOST_YOUNG_OBJECTS = 50_000  # With the collector off, there is no end to them.

_entropy: dict[str, Any] | None = None  # The last state in which the global stream was known to be unseeded.


class _Lock(_thread.RLock):  # type: ignore[misc,name-defined,unused-ignore]
    watch: "_Watch | None" = None


class _WatchingLock(_Lock):
    @uncompiled
    def __enter__(self) -> None:  # type: ignore[override,unused-ignore]
        self.acquire()
        try:
            if watch := self.watch:
                watch.enter()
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
    """Seeding a generator and reading its state may take the lock too, so its states before and after tell which."""

    def __init__(self, bits: Any, lock: _Lock, start: Callable[[], Any], verdict: Verdict | None = None) -> None:
        super().__init__(_STREAM, verdict)
        self._bits, self._lock, self._start = bits, lock, start
        self._depth = 0
        self._call: tuple[Verdict, Any, float] | None = None
        lock.watch, lock.__class__ = self, _WatchingLock

    def enter(self) -> None:
        self._depth += 1
        if self._verdict and self._bits._seed_seq is None:  # `RandomState(n)` starts from entropy, and drops it.
            self.release()
        elif self._depth == 1 and (verdict := self.concern()):
            self._call = verdict, self._bits.state, time.perf_counter()

    def leave(self) -> None:
        try:
            if self._depth == 1 and (call := self._call):
                self._call = None
                self._judge(*call)
        finally:
            self._depth -= 1

    def _judge(self, verdict: Verdict, before: Any, began: float) -> None:
        reach = min(int((time.perf_counter() - began) * 1e9), _MOST_OUTPUTS)  # No generator is as quick as that.
        after = self._bits.state
        if lineage.mark(before) == lineage.mark(after):
            self.overlook()
            return
        self.release()
        if lineage.follows(self._start(), before, self.reach) and lineage.follows(before, after, reach):
            verdicts.give(verdict)

    def _remove(self) -> None:
        self._lock.watch, self._lock.__class__ = None, _Lock


class _Making(threading.local):
    """A bit generator makes its lock and then takes entropy, unless it is given a `SeedSequence` that took it before."""

    lock: tuple[tuple[int, int], _Lock] | None = None  # The newest, with the instruction that it was made under.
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
    undo.callback(watches.release_all, _STREAM)
    if not watches.guard_has_seed():
        _watch_global(numpy, undo)
    set_attribute(module, locks[0], _make_lock, undo)
    wrap(module, "randbits", _around_randbits, undo)


def _watch_global(numpy: ModuleType, undo: ExitStack) -> None:
    remember(numpy)
    if start := _entropy:
        stream, lock = numpy.mtrand._rand, _Lock()
        _lock_with(stream, lock)
        undo.callback(lambda: _lock_with(stream, stream._bit_generator.lock))
        _Watch(stream._bit_generator, lock, lambda: start)


def _lock_with(stream: Any, lock: object) -> None:
    """A `RandomState` takes its lock from its bit generator, in `__init__`, which also drops a spare normal number."""
    bits, state = stream._bit_generator, stream.get_state(legacy=False)
    stream.__init__(SimpleNamespace(capsule=bits.capsule, lock=lock))
    stream._bit_generator = bits
    if state["has_gauss"]:
        stream.set_state(state)


@uncompiled
def _make_lock() -> _Lock:
    lock, caller = _Lock(), sys._getframe(1)
    _making.lock = (id(caller.f_code), caller.f_lasti), lock
    if _making.sequence:
        (code, entropy, verdict), _making.sequence = _making.sequence, None
        if code == id(caller.f_code):
            _watch_new(None, lock, entropy, verdict)
    return lock


def _around_randbits(original: Callable[[int], int]) -> Callable[[int], int]:
    def randbits(count: int) -> int:
        entropy, caller = original(count), sys._getframe(1)
        _took_entropy(entropy, (id(caller.f_code), caller.f_lasti))
        return entropy

    return randbits


@uncompiled
def _took_entropy(entropy: int, instruction: tuple[int, int]) -> None:
    newest, _making.lock = _making.lock, None
    if (cause := blame.cause()) is None or verdicts.is_given(verdict := verdicts.entropy_generator(_STREAM, cause)):
        return
    if newest and newest[0] == instruction:
        _watch_new(newest[1], newest[1], entropy, verdict)
    elif cause.library:
        _making.sequence = instruction[0], entropy, verdict
    else:
        verdicts.give(verdicts.entropy_seed(_STREAM, cause))


def _watch_new(held: _Lock | None, lock: _Lock, entropy: int, verdict: Verdict) -> None:
    """Watch the bit generator whose `__init__` is running. That has no frame, but it is among the youngest objects."""
    if gc.get_count()[0] > _MOST_YOUNG_OBJECTS:
        return
    base = sys.modules["numpy.random"].BitGenerator
    young = (each for generation in range(3) for each in reversed(gc.get_objects(generation)))
    bits: Any = next((each for each in young if issubclass(type(each), base) and each.lock is held), None)
    if type(bits).__module__.startswith("numpy."):
        _Watch(bits, lock, lambda: type(bits)(entropy).state, verdict)
