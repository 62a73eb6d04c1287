"""TensorFlow's global seed and its generators, read and written without starting a device."""

import functools
import os
import random
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack
from types import ModuleType
from typing import Any, TypeVar

from d9m._adapters.python import PYTHON
from d9m._core import digests
from d9m._core.keys import Key, number
from d9m._core.patches import set_attribute
from d9m._core.streams import Kind, Stream

T = TypeVar("T")

_CONTEXT = "tensorflow.python.eager.context"
_STATEFUL = "tensorflow.python.ops.stateful_random_ops"

_used: set[int | None] = set()  # The global seeds that cached kernels may have been made with.
_is_stale: bool | None = None  # Whether a cached kernel may have been made with the mode off.
_has_traced_draws = False
_accepted: set[str] = set()
_started_in: list[int] = []  # The process whose threads run the ops, once it has forked. In any other an op may hang.


def _context() -> Any:
    return sys.modules[_CONTEXT].context()


def mode_comes_on() -> None:
    """Some kernels check the mode only when they are made, but dropping them rewinds traced functions' random ops.

    So that a guard around each step leaves those going, it is done the first time, and later only by `freshly`.
    """
    global _is_stale
    if _is_stale is None:
        _context().clear_kernel_cache()
    _is_stale = _is_stale is not None


def is_stale() -> bool:
    return bool(_is_stale)


def freshly(ops: Collection[str], run: Callable[[], T]) -> T:
    """Run ops that TensorFlow should refuse, and would not if it had made their kernels between two guards."""
    global _is_stale
    if _is_stale and not _accepted.issuperset(ops):
        _context().clear_kernel_cache()
        _is_stale = False
    result = run()
    _accepted.update(ops)
    return result


def note_traced_draws() -> None:
    """A traced function with random ops has run. Rewinding it for each new seed would give each the same numbers."""
    global _has_traced_draws
    _has_traced_draws = True


def _before_fork() -> None:
    context = getattr(sys.modules.get(_CONTEXT), "context_safe", lambda: None)()
    if not _started_in and getattr(context, "_initialized", False):
        _started_in.append(os.getpid())


def _start(tf: ModuleType, seed: int, undo: ExitStack) -> None:
    # `tf.random.set_seed` sets one of these two. We set both, as the program may yet call `disable_eager_execution`.
    set_attribute(tf.compat.v1.get_default_graph(), "seed", seed, undo)
    context = _context()
    undo.callback(_restore_eager_seed, context, context._seed, getattr(context, "_rng", None))
    _used.add(context._seed)
    _set_eager_seed(seed, rewind=seed in _used or not _has_traced_draws)
    _seed_generator(tf, seed, undo)


def _restore_eager_seed(context: Any, seed: int | None, op_seeds: object) -> None:
    _set_eager_seed(seed, rewind=not _has_traced_draws)
    context._rng = op_seeds  # Each eager op draws its own seed from here, so this is the stream's position.


def _seed_generator(tf: ModuleType, seed: int, undo: ExitStack) -> None:
    """Reseed the global generator in place, since traced functions and the user's variables refer to it."""
    stateful = sys.modules[_STATEFUL]
    generator = stateful.global_generator
    if not tf.compat.v1.executing_eagerly_outside_functions() or _started_in not in ([], [os.getpid()]):
        generator = _deferred_generator(tf, stateful)  # Without a session, a variable cannot be read or assigned.
    elif generator is None:
        generator = _lasting_generator(tf, stateful)
    set_attribute(stateful, "global_generator", generator, undo)

    with tf.init_scope():
        if type(generator).__name__ == "DeferredGenerator":
            pending = generator.pending_seed
            undo.callback(lambda: generator.reset_from_seed(pending))  # By then it may be an ordinary generator.
        else:
            undo.callback(generator.reset, generator.state.numpy())
        generator.reset_from_seed(seed)


def _deferred_generator(tf: ModuleType, stateful: ModuleType) -> Any:
    """A generator that makes its variable on first use, and is then an ordinary one.

    Making a variable initialises the devices, after which `set_memory_growth` and `set_visible_devices` raise.
    """
    base: Any = stateful.Generator

    class DeferredGenerator(base):  # type: ignore[misc]
        def __init__(self) -> None:
            self.reset_from_seed(0)

        def reset_from_seed(self, seed: int) -> None:
            self.__dict__["pending_seed"] = seed

        def __getattr__(self, name: str) -> Any:
            with tf.init_scope():
                self.__dict__.update(vars(base.from_seed(self.pending_seed)))
            object.__setattr__(self, "__class__", base)
            return getattr(self, name)

    return DeferredGenerator()


# One serves every guard, so that a function traced under one guard is reseeded by the next.
_lasting_generator = functools.cache(_deferred_generator)


def _seed(tf: ModuleType, key: Key) -> None:
    _set_global_seed(tf, number(key, 63))
    _seed_generator(tf, number((key, "generator"), 192), ExitStack())


def _set_global_seed(tf: ModuleType, seed: int | None) -> None:
    if not tf.executing_eagerly():
        tf.compat.v1.get_default_graph().seed = seed
    _set_eager_seed(seed, rewind=seed in _used)


def _set_eager_seed(seed: int | None, rewind: bool) -> None:
    """`tf.random.set_seed` drops the cached kernels, which rewinds the random ops of every traced function.

    Those keep the seed that they were traced with, so each epoch would get the first one's dropout and augmentation.
    Only a seed that comes a second time needs the kernels dropped, or its eager ops would go on where they stopped.
    """
    global _has_traced_draws
    context = _context()
    if rewind:
        _used.clear()
        _has_traced_draws = False
        context._set_global_seed(seed)
    else:
        context._seed, context._rng = seed, random.Random(seed)
    _used.add(seed)


def _read(tf: ModuleType) -> dict[str, Any]:
    context, generator = _context(), sys.modules[_STATEFUL].global_generator
    is_seeded = context._seed is not None
    is_readable = generator is not None and tf.compat.v1.executing_eagerly_outside_functions()
    _used.add(context._seed)  # It may be the program's own.
    return {
        "seed": int(context._seed) if is_seeded else None,
        "ops": PYTHON.read(context._rng) if is_seeded else None,  # Each eager op draws its own seed from here.
        "generator": TENSORFLOW.read(generator) if is_readable else None,
    }


def _write(tf: ModuleType, state: dict[str, Any]) -> None:
    _set_global_seed(tf, state["seed"])
    if state["ops"] is not None:
        PYTHON.write(_context()._rng, state["ops"])
    if state["generator"] is not None:
        _seed_generator(tf, state["generator"], ExitStack())


def _checksums(tf: ModuleType) -> dict[str, str]:
    """The seed, and the generator from which eager ops take theirs. The ops' own counters cannot be read."""
    context = sys.modules[_CONTEXT].context_safe()
    if context is None or context._seed is None:
        return {}
    generator = getattr(context, "_rng", None)
    state = f"{context._seed} {generator and digests.python_state(generator)}"
    return {"tensorflow": digests.checksum(state.encode())}


def _read_tensorflow(generator: Any) -> int:
    """The seed that `reset_from_seed` cuts into this very state."""
    if type(generator).__name__ == "DeferredGenerator":  # Reading its variable would start the devices.
        return int(generator.pending_seed)
    return sum(word % 2**64 << 64 * place for place, word in enumerate(generator.state.numpy().tolist()))


TENSORFLOW = Kind(
    lambda generator, key: generator.reset_from_seed(number(key, 192)),
    _read_tensorflow,
    lambda generator, state: generator.reset_from_seed(state),
)
KINDS = {("tensorflow", "Generator"): TENSORFLOW}
STREAM = Stream(
    "tensorflow",
    "TensorFlow",
    "tensorflow",
    Kind(_seed, _read, _write, lambda before, after: bool(before["seed"] == after["seed"])),
    _start,
    f"{_CONTEXT}.Context._set_global_seed {_CONTEXT}.context()._seed {_STATEFUL}.global_generator",
    plain=lambda tf, seed: tf.random.set_seed(seed),
    checksums=_checksums,
)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
