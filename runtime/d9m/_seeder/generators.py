"""How to seed, read and write each kind of generator object, in place.

A state is made of lists, dicts, numbers and strings alone, so that any checkpoint format can hold it.
"""

import importlib
import random
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from d9m._seeder.keys import Key, material, number

_TWISTER = struct.Struct("=624Q")  # PyTorch stores each 32-bit word of its Mersenne Twister in 64 bits.
_TWISTER_OFFSET = 24


class Kind(NamedTuple):
    seed: Callable[[Any, Key], object]
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


def kind_of(value: object) -> Kind | None:
    """Classes are matched by name, so that no library has to be imported to rule it out."""
    if issubclass(type(value), random.SystemRandom):
        return None
    names = ((str(base.__module__).partition(".")[0], base.__name__) for base in type(value).__mro__)
    return next((_KINDS[name] for name in names if name in _KINDS), None)


def _read_python(generator: Any) -> list[Any]:
    version, words, spare_normal = generator.getstate()
    return [version, list(words), spare_normal]


def _write_python(generator: Any, state: list[Any]) -> None:
    version, words, spare_normal = state
    generator.setstate((version, tuple(words), spare_normal))


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _plain(value) for name, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def _seed_bits(bits: Any, key: Key) -> None:
    bits.state = type(bits)(number(key, 128)).state


def _write_bits(bits: Any, state: dict[str, Any]) -> None:
    bits.state = state


def _seed_random_state(generator: Any, key: Key) -> None:
    # Its `seed` method refuses any bit generator but MT19937.
    algorithm = getattr(sys.modules["numpy.random"], generator.get_state(legacy=False)["bit_generator"])
    generator.set_state(algorithm(number(key, 128)).state)


def _make_numpy(key: Key) -> Any:
    # By name, since the algorithm behind `default_rng` may change.
    numpy_random = importlib.import_module("numpy.random")
    return numpy_random.Generator(numpy_random.PCG64(number(key, 128)))


def _make_torch(key: Key) -> Any:
    generator = importlib.import_module("torch").Generator()
    _seed_torch(generator, key)
    return generator


def _seed_torch(generator: Any, key: Key) -> None:
    generator.manual_seed(number(key, 63))
    if generator.device.type == "cpu":
        generator.set_state(whole_twister(generator.get_state(), key))


def whole_twister(state: Any, key: Key) -> Any:
    """Fill the state of a CPU generator that was just seeded from `key`. `manual_seed` keeps 32 bits of its seed."""
    data = bytearray(state.tolist())
    if len(data) < _TWISTER_OFFSET + _TWISTER.size or _TWISTER.unpack_from(data, _TWISTER_OFFSET)[0] != number(key, 32):
        raise RuntimeError(f"`d9m.Seeder` does not know the generator of torch {sys.modules['torch'].__version__}")
    _TWISTER.pack_into(data, _TWISTER_OFFSET, *struct.unpack("<624I", material((key, "twister"), 624 * 4)))
    return from_hex(data.hex())


def to_hex(state: Any) -> str:
    return bytes(state.tolist()).hex()


def from_hex(text: str) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)


def _read_tensorflow(generator: Any) -> int:
    """The seed that `reset_from_seed` cuts into this very state."""
    if type(generator).__name__ == "DeferredGenerator":  # Reading its variable would start the devices.
        return int(generator.pending_seed)
    return sum(word % 2**64 << 64 * place for place, word in enumerate(generator.state.numpy().tolist()))


def keras_state(key: Key) -> list[int]:
    """Both words are signed on some backends, and the second is a counter that needs room to grow."""
    return [number((key, "seed"), 31), number((key, "counter"), 30)]


def _read_keras(generator: Any) -> list[int]:
    return [int(word) for word in generator.state.numpy()]


def _write_keras(generator: Any, state: list[int]) -> None:
    generator.state.assign(sys.modules["numpy"].array(state, dtype=generator.state.dtype))


PYTHON = Kind(lambda generator, key: generator.seed(number(key, 256)), _read_python, _write_python)
NUMPY = Kind(
    lambda generator, key: _seed_bits(generator.bit_generator, key),
    lambda generator: _plain(generator.bit_generator.state),
    lambda generator, state: _write_bits(generator.bit_generator, state),
)
RANDOM_STATE = Kind(
    _seed_random_state,
    lambda generator: _plain(generator.get_state(legacy=False)),
    lambda generator, state: generator.set_state(state),
)
TORCH = Kind(
    _seed_torch,
    lambda generator: to_hex(generator.get_state()),
    lambda generator, state: generator.set_state(from_hex(state)),
)
TENSORFLOW = Kind(
    lambda generator, key: generator.reset_from_seed(number(key, 192)),
    _read_tensorflow,
    lambda generator, state: generator.reset_from_seed(state),
)
KERAS = Kind(lambda generator, key: _write_keras(generator, keras_state(key)), _read_keras, _write_keras)

MAKERS: dict[str, Callable[[Key], Any]] = {
    "numpy": _make_numpy,
    "random": lambda key: random.Random(number(key, 256)),
    "torch": _make_torch,
}

_KINDS = {
    ("random", "Random"): PYTHON,
    ("numpy", "Generator"): NUMPY,
    ("numpy", "BitGenerator"): Kind(_seed_bits, lambda bits: _plain(bits.state), _write_bits),
    ("numpy", "RandomState"): RANDOM_STATE,
    ("torch", "Generator"): TORCH,
    ("tensorflow", "Generator"): TENSORFLOW,
    ("keras", "SeedGenerator"): KERAS,
}
