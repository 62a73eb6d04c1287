"""TensorFlow's global seed and its global `Generator`."""

import functools
import sys
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from d9m._core.patches import set_attribute


def seed(tf: ModuleType, seed: int, undo: ExitStack) -> None:
    # `tf.random.set_seed` sets one of these two. We set both, as the program may yet call `disable_eager_execution`.
    set_attribute(tf.compat.v1.get_default_graph(), "seed", seed, undo)
    context = sys.modules["tensorflow.python.eager.context"].context()
    undo.callback(_restore_eager_seed, context, context._seed, getattr(context, "_rng", None))
    context._set_global_seed(seed)

    if stateful := sys.modules.get("tensorflow.python.ops.stateful_random_ops"):
        _seed_generator(tf, stateful, seed, undo)


def _restore_eager_seed(context: Any, seed: int | None, op_seeds: object) -> None:
    context._set_global_seed(seed)
    context._rng = op_seeds  # Each eager op draws its own seed from here, so this is the stream's position.


def _seed_generator(tf: ModuleType, stateful: ModuleType, seed: int, undo: ExitStack) -> None:
    """Reseed the global generator in place, since traced functions and the user's variables refer to it."""
    generator = stateful.global_generator
    if not tf.compat.v1.executing_eagerly_outside_functions():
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
