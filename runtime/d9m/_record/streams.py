"""The states of the global generators, read without drawing from them."""

import _random
import sys
import zlib
from collections.abc import Callable
from typing import Any

from d9m._record.digests import memory

# A Mersenne Twister is 624 words and a position. To ask for its state makes an object of each, so it is read in place.
_TWISTER = 625 * 4
_IS_PYTHONS_IN_PLACE = sys.implementation.name == "cpython" and (
    0 <= _random.Random.__basicsize__ - object.__basicsize__ - _TWISTER < 8
)

# A framework's adapter adds a function that returns its generator's state, or None while it has none.
readers: dict[str, Callable[[], str | None]] = {}


def states() -> dict[str, str]:
    return {name: state for name, read in list(readers.items()) if (state := read()) is not None}


def checksum(state: Any) -> str:
    return f"{zlib.crc32(state):08x}"


def python_state(generator: Any) -> str:
    if _IS_PYTHONS_IN_PLACE and issubclass(type(generator), _random.Random):
        return checksum(memory(id(generator) + object.__basicsize__, _TWISTER))
    return checksum(repr(generator.getstate()).encode())


def numpy_state(bit_generator: Any) -> str:
    if type(bit_generator).__name__ == "MT19937":
        return checksum(memory(bit_generator.ctypes.state_address, _TWISTER))
    return checksum(repr(bit_generator.state).encode())


def _python() -> str | None:
    generator = getattr(sys.modules.get("random"), "_inst", None)
    return None if generator is None else python_state(generator)


def _numpy() -> str | None:
    generator = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    return None if generator is None else numpy_state(generator._bit_generator)


readers.update(random=_python, numpy=_numpy)
