"""Watch Python's `random`: the global stream, and generators made from entropy.

Every method of a generator draws through its `random` or `getrandbits`, so two attributes of the instance see all of
them, under whatever name they were imported.
"""

import copy
import functools
import os
import random
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from d9m._core import scopes
from d9m._core.patches import set_item, wrap
from d9m._core.uncompiled import uncompiled
from d9m._unseeded import blame, lineage, twister, verdicts, watches
from d9m._unseeded.verdicts import Verdict

_STREAM = "Python"
_GLOBAL = random._inst

_entropy: tuple[int, ...] | None = None  # The last state in which the global stream was known to be unseeded.
_watches: "weakref.WeakValueDictionary[int, _Watch]" = weakref.WeakValueDictionary()  # By their generators.


class _StandIn:
    """Calls something else until it is undone. It passes for its method, which is how compilers know those."""

    def __init__(self, method: Any, call: Callable[..., Any], undo: ExitStack) -> None:
        self.__wrapped__ = method
        self.__doc__ = method.__doc__
        self.call = call
        undo.callback(setattr, self, "call", method)

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if type(other) is _StandIn else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)  # A built-in method goes on drawing from the same generator.

    def __reduce__(self) -> Any:
        return self.__wrapped__.__reduce__()


class _Watch(watches.Watch):
    def __init__(self, generator: random.Random, verdict: Verdict | None = None) -> None:
        super().__init__(_STREAM, verdict)
        self._generator = generator
        self._start = lineage.python_state(generator)
        self._undo = ExitStack()
        set_item(_watches, id(generator), self, self._undo)
        for name in "random", "getrandbits":
            method = getattr(random if generator is _GLOBAL else generator, name)
            if type(method) is type(len) and name not in vars(generator):  # Or the program has replaced it.
                stand_in = _StandIn(method, functools.partial(self._draw, method), self._undo)
                set_item(vars(generator), name, stand_in, self._undo)
                if generator is _GLOBAL:
                    _rebind(name, stand_in, self._undo)

    def _draw(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if verdict := self.concern():
            self.release()
            reach = lineage.NEAR if self._generator is _GLOBAL else 0  # Libraries may have drawn from that one.
            if lineage.follows(self._start, lineage.python_state(self._generator), reach):
                verdicts.give(verdict)
        return method(*args, **kwargs)

    def _remove(self) -> None:
        self._undo.close()


def remember() -> None:
    global _entropy
    state = lineage.python_state(_GLOBAL)
    is_unseeded = (_entropy and lineage.follows(_entropy, state)) or twister.is_fresh_entropy(state)
    _entropy = state if is_unseeded else None


def install(module: ModuleType, undo: ExitStack) -> None:
    undo.callback(watches.release_all, _STREAM)
    is_untouched = getattr(random.seed, "__self__", None) is _GLOBAL
    wrap(random.Random, "seed", _around_seed, undo)
    if is_untouched:
        _rebind("seed", _StandIn(random.seed, _GLOBAL.seed, undo), undo)
    if not watches.guard_has_seed():
        _watch_global()


def _watch_global() -> None:
    remember()
    if _entropy:
        _Watch(_GLOBAL)


def _around_seed(original: Callable[..., None]) -> Callable[..., None]:
    def seed(self: random.Random, a: Any = None, *args: Any, **kwargs: Any) -> None:
        original(self, a, *args, **kwargs)
        _release(self)
        if a is None and scopes.OPEN:
            _took_entropy(self)

    return seed


@uncompiled
def _took_entropy(generator: random.Random) -> None:
    if (cause := blame.cause()) is None:
        return
    if generator is _GLOBAL:
        verdicts.give(verdicts.entropy_seed(_STREAM, cause))
    elif type(generator) is random.Random:
        if not verdicts.is_given(verdict := verdicts.entropy_generator(_STREAM, cause)):
            _Watch(generator, verdict)  # It may yet be seeded, restored or replaced.


def _release(generator: random.Random) -> None:
    if watch := _watches.get(id(generator)):
        watch.release()


def _rebind(name: str, new: object, undo: ExitStack) -> None:
    """Replace a function of `random`, in the main module too, and put it back in the modules imported since."""
    old, known = getattr(random, name), len(sys.modules)

    def swap(old: object, new: object, others: list[Any]) -> None:
        for module in random, sys.modules.get("__main__"), *others:
            if type(module) is ModuleType and vars(module).get(name) is old:
                setattr(module, name, new)

    swap(old, new, [])
    undo.callback(lambda: swap(new, old, list(sys.modules.values())[known:]))


def _after_fork() -> None:
    """Python has just reseeded the child's global stream from entropy, unless the guard has a seed to give it."""
    global _entropy
    _entropy = None
    if scopes.OPEN:
        _release(_GLOBAL)
        _watch_global()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
