"""Python's `random`.

Every method of a generator draws through its `random` or `getrandbits`, so two attributes of the instance see all of
them, under whatever name they were imported.
"""

import copy
import functools
import linecache
import os
import random
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from d9m._core import digests, draws, streams
from d9m._core.frames import Owner, callers, owner, stack, users_modules
from d9m._core.generators import occurs
from d9m._core.keys import Key, number
from d9m._core.patches import Patch, set_attribute, set_item
from d9m._core.streams import Kind, Listener, Stream
from d9m._core.uncompiled import uncompiled

_GLOBAL: Any = getattr(random.getstate, "__self__", None)
_BASE: Any = random.Random.__bases__[-1]

_watching: list[ExitStack] = []


def make(key: Key) -> random.Random:
    return random.Random(number(key, 256))


def _read(generator: Any) -> list[Any]:
    version, words, spare_normal = generator.getstate()
    return [version, list(words), spare_normal]


def _write(generator: Any, state: list[Any]) -> None:
    version, words, spare_normal = state
    generator.setstate((version, tuple(words), spare_normal))


def _follows(before: list[Any], after: list[Any]) -> bool:
    def outputs(state: list[Any]) -> Callable[[int], bytes]:
        (generator := _BASE(0)).setstate(tuple(state[1]))
        return lambda count: generator.getrandbits(32 * count).to_bytes(4 * count, "little")

    return occurs(outputs(after)(3), outputs(before), 2**18)


def _start(module: ModuleType, seed: int, undo: ExitStack) -> None:
    undo.callback(random.setstate, random.getstate())
    _GLOBAL.seed(seed)  # The program may have assigned a number to `random.seed`.


def _holds_entropy(module: object = None) -> bool:
    global _entropy
    state = _read(random)
    _entropy = state if _entropy and _follows(_entropy, state) else None
    return _entropy is not None


def note_entropy(state: tuple[Any, ...]) -> None:
    """Learn of a state that the global stream had before anything could seed it."""
    global _entropy
    _entropy = list(state)


def _may_have_been_seeded() -> bool:
    """A seed leaves no mark, so this asks whether any line of the user's that has run so far speaks of one."""
    running = {frame.f_code.co_filename: frame for frame in stack()}  # The outermost of each file.
    for file in {*running, *users_modules()}:
        if owner(file) is Owner.USER:
            frame = running.get(file)
            text = "".join(linecache.getlines(file)[: frame and frame.f_lineno]).lower()
            if (frame and (frame.f_code.co_name != "<module>" or not text)) or "seed" in text or "setstate" in text:
                return True
    return "IPython" in sys.modules


class _Seeding:
    """A further base of `Random`. That reaches a `seed` which was imported by name, or bound, before the guard."""

    __slots__ = ()

    def seed(self: Any, value: object = None) -> None:
        takes_entropy = value is None and next((each for each in callers() if each != "random"), "") != "tempfile"
        _BASE.seed(self, draws.take(256) if takes_entropy else value)
        if takes_entropy and not streams.root():
            _took_entropy(self)


@uncompiled
def _took_entropy(generator: random.Random) -> None:
    if generator is _GLOBAL:
        draws.seeded_from_entropy("Python")
    elif type(generator) is random.Random and (watch := draws.made_from_entropy("Python")):
        start = _BASE.getstate(generator)
        _listen(generator, watch.hear, watch.undo, lambda: _BASE.getstate(generator) == start)


def _reach_entropy(module: ModuleType, undo: ExitStack) -> None:
    set_attribute(random.Random, "__bases__", (_Seeding, *random.Random.__bases__), undo)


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


def _listen(generator: Any, listener: Listener, undo: ExitStack, is_entropy: Callable[[], bool] = bool) -> None:
    def draw(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        listener(is_entropy)
        return method(*args, **kwargs)

    for name in "random", "getrandbits":
        method = getattr(random if generator is _GLOBAL else generator, name)
        if type(method) is type(len) and name not in vars(generator):  # Or the program has replaced it.
            stand_in = _StandIn(method, functools.partial(draw, method), undo)
            set_item(vars(generator), name, stand_in, undo)
            if generator is _GLOBAL:
                _rebind(name, stand_in, undo)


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
    """Python has just reseeded the child's global stream from entropy."""
    global _entropy
    _entropy = _read(random)
    for undo in _watching:
        draws.watch_unseeded(STREAM, sys, undo)


def _watch(module: ModuleType, undo: ExitStack) -> None:
    _watching.append(undo)
    undo.callback(_watching.clear)
    draws.watch_unseeded(STREAM, module, undo)


PYTHON = Kind(lambda generator, key: generator.seed(number(key, 256)), _read, _write, _follows, _listen)
KINDS = {("random", "Random"): PYTHON}
STREAM = Stream(
    "random",
    "Python",
    "sys",  # Ours is the real `random`, whatever the program imports under that name.
    PYTHON._replace(
        seed=lambda _, key: PYTHON.seed(_GLOBAL, key),
        read=lambda _: _read(random),
        write=lambda _, state: _write(random, state),
        listen=lambda _, listener, undo: _listen(_GLOBAL, listener, undo, _holds_entropy),
    ),
    _start,
    generator=lambda _: _GLOBAL,
    holds_entropy=_holds_entropy,
    checksums=lambda _: {"random": digests.python_state(_GLOBAL)},
)
PATCHES = [
    Patch("sys", _reach_entropy, "Python's generators that take entropy"),
    Patch("sys", _watch, "whether Python's global stream is seeded", wanted=draws.is_unseeded),
]

# The last state in which the global stream was known to be unseeded. One that was never drawn from is at word 624.
_entropy = _read(random) if random.getstate()[1][::624] == (2**31, 624) and not _may_have_been_seeded() else None

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
