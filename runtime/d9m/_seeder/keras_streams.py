"""The streams that Keras adds to its backend's. Keras keeps them per thread."""

import importlib
import random
from types import ModuleType
from typing import Any

from d9m._seeder.generators import KERAS, PYTHON, Kind, keras_state
from d9m._seeder.keys import Key, number

_NAME = "global_seed_generator"


class _Deferred:
    """Stands in for the global `SeedGenerator` until its first use, since making its variable starts the devices."""

    def __init__(self, global_state: ModuleType, pending: list[int]) -> None:
        self.global_state = global_state
        self.pending = pending

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        keras = importlib.import_module("keras")
        generator = keras.random.SeedGenerator(0, name=_NAME)
        # The first use may be in a trace, where an assignment would run again at each call.
        generator.state = keras.Variable(
            lambda shape, dtype: keras.ops.convert_to_tensor(self.pending, dtype),
            shape=(2,),
            dtype=generator.state.dtype,
            trainable=False,
            name=generator.state.name,
        )
        self.global_state.set_global_attribute(_NAME, generator)
        return getattr(generator, name)


def _read3(global_state: ModuleType) -> Any:
    generator = global_state.get_global_attribute(_NAME)
    if generator is None:
        return None
    return list(generator.pending) if isinstance(generator, _Deferred) else KERAS.read(generator)


def _write3(global_state: ModuleType, state: list[int] | None) -> None:
    generator = global_state.get_global_attribute(_NAME)
    if state is None or generator is None or isinstance(generator, _Deferred):
        global_state.set_global_attribute(_NAME, state and _Deferred(global_state, list(state)))
    else:
        KERAS.write(generator, state)  # In place, since traced functions refer to its variable.


def _seed2(backend: ModuleType, key: Key) -> None:
    if hasattr(backend, "_SEED_GENERATOR"):  # Keras 3 has modules of the same names.
        backend._SEED_GENERATOR.generator = random.Random(number(key, 256))


def _read2(backend: ModuleType) -> Any:
    generator = getattr(getattr(backend, "_SEED_GENERATOR", None), "generator", None)
    return None if generator is None else PYTHON.read(generator)


def _write2(backend: ModuleType, state: Any) -> None:
    if hasattr(backend, "_SEED_GENERATOR"):
        generator = backend._SEED_GENERATOR.generator = None if state is None else random.Random(0)
        if generator is not None:
            PYTHON.write(generator, state)


KERAS_3 = Kind(lambda global_state, key: _write3(global_state, keras_state(key)), _read3, _write3)
KERAS_2 = Kind(_seed2, _read2, _write2)
