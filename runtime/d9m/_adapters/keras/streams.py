"""The streams that Keras adds to its backend's. Keras keeps them per thread.

`keras.utils.set_random_seed` would import TensorFlow whatever the backend, and would restart the other streams when
Keras is imported after the seed was given.
"""

import importlib
import random
import sys
import threading
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from d9m._adapters import python
from d9m._adapters.python import PYTHON
from d9m._core import streams
from d9m._core.imports import release
from d9m._core.keys import Key, number
from d9m._core.patches import Function, Patch, intercepting, set_attribute, set_item
from d9m._core.streams import Kind, Stream

_NAME = "global_seed_generator"
_STATE = "keras.src.backend.common.global_state"
_BACKENDS_2 = {"keras2": "keras.backend", "keras2.13": "keras.src.backend", "tf_keras": "tf_keras.src.backend"}

_served = threading.local()  # For each module, the lineage that this thread's stream was last seeded for.


def _state(key: Key) -> list[int]:
    """Both words are signed on some backends, and the second is a counter that needs room to grow."""
    return [number((key, "seed"), 31), number((key, "counter"), 30)]


def _read_keras(generator: Any) -> list[int]:
    return [int(word) for word in generator.state.numpy()]


def _write_keras(generator: Any, state: list[int]) -> None:
    generator.state.assign(sys.modules["numpy"].array(state, dtype=generator.state.dtype))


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


def _follows3(before: list[int] | None, after: list[int] | None) -> bool:
    """Seeding drops the generator, and drawing moves only its counter."""
    return before is None or (after is not None and before[0] == after[0])


def _start3(global_state: ModuleType, seed: int, undo: ExitStack) -> None:
    state = vars(global_state.GLOBAL_STATE_TRACKER)
    set_item(state, "global_random_seed", seed, undo)
    set_item(state, _NAME, None, undo)  # Keras makes the next one from Python's `random`.


def _start2(backend: ModuleType, seed: int, undo: ExitStack) -> None:
    if hasattr(backend, "_SEED_GENERATOR"):  # Keras 3 has modules of the same names.
        local = backend._SEED_GENERATOR
        set_item(vars(getattr(local, "original", local)), "generator", random.Random(seed), undo)


def _seed2(backend: ModuleType, key: Key) -> None:
    if hasattr(backend, "_SEED_GENERATOR"):
        backend._SEED_GENERATOR.generator = python.make(key)


def _read2(backend: ModuleType) -> Any:
    generator = getattr(getattr(backend, "_SEED_GENERATOR", None), "generator", None)
    return None if generator is None else PYTHON.read(generator)


def _write2(backend: ModuleType, state: Any) -> None:
    if hasattr(backend, "_SEED_GENERATOR"):
        generator = backend._SEED_GENERATOR.generator = None if state is None else random.Random(0)
        if generator is not None:
            PYTHON.write(generator, state)


def _owed(module: str) -> Key | None:
    """The key for the running thread's stream, once for each thread or task. The seed's own thread has had its turn."""
    lineage = streams.lineage()
    if lineage is None or lineage.thread is lineage.root.thread or vars(_served).get(module) is lineage:
        return None
    vars(_served)[module] = lineage
    return lineage.key, "keras"


def _seed_first(access: Function, /, name: str, *args: Any, **kwargs: Any) -> Any:
    """Before a write too, so that the thread's own seed comes second."""
    if name in (_NAME, "global_random_seed") and (key := _owed(_STATE)):
        global_state = sys.modules[_STATE]
        global_state.set_global_attribute("global_random_seed", number(key, 31))
        global_state.set_global_attribute(_NAME, _Deferred(global_state, _state(key)))
    return access(name, *args, **kwargs)


def _reach_threads2(backend: ModuleType, undo: ExitStack) -> None:
    class Local:
        original: Any = getattr(backend, "_SEED_GENERATOR", None)

        @property
        def generator(self) -> Any:
            if key := _owed(backend.__name__):
                self.original.generator = python.make(key)
            return self.original.generator

        @generator.setter
        def generator(self, value: Any) -> None:
            _owed(backend.__name__)
            self.original.generator = value

    if Local.original is not None:
        set_attribute(backend, "_SEED_GENERATOR", Local(), undo)


KERAS = Kind(lambda generator, key: _write_keras(generator, _state(key)), _read_keras, _write_keras)
KINDS = {("keras", "SeedGenerator"): KERAS}
_GLOBAL_3 = Kind(lambda global_state, key: _write3(global_state, _state(key)), _read3, _write3, _follows3)
_ACCESS = ".get_global_attribute .set_global_attribute"
STREAMS = [
    Stream("keras", "Keras", _STATE, _GLOBAL_3, _start3, f".GLOBAL_STATE_TRACKER {_ACCESS}"),
    *(Stream(name, "Keras", module, Kind(_seed2, _read2, _write2), _start2) for name, module in _BACKENDS_2.items()),
]
_WHAT = "the state of Keras's global stream"
PATCHES = [
    Patch(
        _STATE,
        intercepting({"get_global_attribute": _seed_first, "set_global_attribute": _seed_first}),
        _WHAT,
        _ACCESS,
        lambda _: streams.is_seeded() and release(sys.modules["keras"])[:1] != (2,),
        "Keras 3.16",
    ),
    *(Patch(module, _reach_threads2, _WHAT, optional=True) for module in _BACKENDS_2.values()),
]
