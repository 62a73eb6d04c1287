"""The global streams of the libraries that the program has imported, or imports later."""

import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

from d9m._adapters.registry import DRAWS_ON_IMPORT
from d9m._core.imports import ImportWatcher
from d9m._seeder import keras_streams, tf_streams, torch_streams
from d9m._seeder.generators import PYTHON, RANDOM_STATE, Kind
from d9m._seeder.keys import Key, material


class _Stream(NamedTuple):
    name: str  # Part of the stored format, unlike the module that holds the stream.
    kind: Kind


def _seed_numpy(random: ModuleType, key: Key) -> None:
    random.seed(list(struct.unpack("<8I", material(key, 32))))  # A single number may have only 32 bits.


_STREAMS = {
    "random": _Stream("random", PYTHON),
    "numpy.random": _Stream("numpy", RANDOM_STATE._replace(seed=_seed_numpy)),
    "torch": _Stream("torch", torch_streams.STREAMS),
    "tensorflow": _Stream("tensorflow", tf_streams.STREAMS),
    "keras.src.backend.common.global_state": _Stream("keras", keras_streams.KERAS_3),
    "keras.backend": _Stream("keras2", keras_streams.KERAS_2),  # Up to 2.12.
    "keras.src.backend": _Stream("keras2.13", keras_streams.KERAS_2),
    "tf_keras.src.backend": _Stream("tf_keras", keras_streams.KERAS_2),
}

_modules: dict[str, ModuleType] = {}
_owed: dict[str, tuple[Key | None, Mapping[str, Any]]] = {}  # What each library that is not imported yet will get.


def assign(key: Key | None, states: Mapping[str, Any]) -> None:
    """Give each stream its state. One that has none is seeded from `key`, or with no key is left alone."""
    _watch(last_word=True)
    for module in _STREAMS:
        if module in _modules:
            _settle(module, key, states)
        else:
            _owed[module] = (key, states)


def read() -> dict[str, Any]:
    _watch(last_word=False)
    found = {}
    for module, (name, kind) in _STREAMS.items():
        if module in _modules:
            found[name] = kind.read(_modules[module])
        elif module in _owed and name in _owed[module][1]:
            found[name] = _owed[module][1][name]
    return found


@contextmanager
def restored_on_error() -> Iterator[None]:
    states, owed = read(), dict(_owed)
    try:
        yield
    except BaseException:
        assign(None, states)
        _owed.clear()
        _owed.update(owed)
        raise


def _settle(module: str, key: Key | None, states: Mapping[str, Any]) -> None:
    name, kind = _STREAMS[module]
    if name in states:
        kind.write(_modules[module], states[name])
    elif key is not None:
        kind.seed(_modules[module], (key, name))


def _watch(last_word: bool) -> None:
    """It lasts for the rest of the process."""
    if "numpy" in sys.modules:
        getattr(sys.modules["numpy"], "random", None)  # NumPy imports it on first use.
    _watcher.start(last_word)


def _on_import(name: str, module: ModuleType) -> None:
    if name in _STREAMS:
        _modules[name] = module
        if owed := _owed.pop(name, None):
            _settle(name, *owed)


@contextmanager
def _undoing_draws(importing: str) -> Iterator[None]:
    """Take back what an import draws, so that a task gets the same numbers whether or not it was the first import."""
    before = {}
    for module in DRAWS_ON_IMPORT.get(importing, ()):
        name, kind = _STREAMS[module]
        before[module] = (None, {name: kind.read(_modules[module])}) if module in _modules else _owed.get(module)
    try:
        yield
    finally:
        for module, earlier in before.items():
            if earlier and module in _modules:
                _settle(module, *earlier)


_watcher = ImportWatcher([*_STREAMS, *DRAWS_ON_IMPORT], _on_import, _undoing_draws)
