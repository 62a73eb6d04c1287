"""TensorFlow's global seed and its global `Generator`, read and written without starting a device."""

import random
import sys
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from d9m._adapters.tf.streams import _seed_generator
from d9m._seeder.generators import PYTHON, TENSORFLOW, Kind
from d9m._seeder.keys import Key, number

_used: set[int | None] = set()  # The global seeds that cached kernels may have been made with.


def _seed(tf: ModuleType, key: Key) -> None:
    _set_global_seed(tf, number(key, 63))
    _reset_generator(tf, number((key, "generator"), 192))


def _set_global_seed(tf: ModuleType, seed: int | None) -> None:
    """`tf.random.set_seed` drops the cached kernels, which rewinds the random ops of every traced function.

    Those keep the seed that they were traced with, so each epoch would get the first one's dropout and augmentation.
    Only a seed that comes a second time needs the kernels dropped, or its eager ops would go on where they stopped.
    """
    if not tf.executing_eagerly():
        tf.compat.v1.get_default_graph().seed = seed
    context = _context()
    if seed in _used:
        _used.clear()
        context._set_global_seed(seed)
    else:
        context._seed, context._rng = seed, random.Random(seed)
    _used.add(seed)


def _reset_generator(tf: ModuleType, seed: int) -> None:
    if stateful := _stateful():
        _seed_generator(tf, stateful, seed, ExitStack())


def _read(tf: ModuleType) -> dict[str, Any]:
    context, generator = _context(), getattr(_stateful(), "global_generator", None)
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
        _reset_generator(tf, state["generator"])


def _context() -> Any:
    return sys.modules["tensorflow.python.eager.context"].context()


def _stateful() -> ModuleType | None:
    return sys.modules.get("tensorflow.python.ops.stateful_random_ops")


STREAMS = Kind(_seed, _read, _write)
