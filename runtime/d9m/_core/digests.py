"""Digests of arrays, of the containers that hold them, and of generators. Every one depends on order.

They are part of the trace format: a change here needs a new version of it.
"""

import _random
import ctypes
import functools
import hashlib
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any

DATA, GENERATOR, CONTAINER, SET, NUMBER, TEXT = "d", "g", "c", "s", "n", "t"  # The first letter of a variable's digest.
MOST_ELEMENTS = 1 << 22  # Of a variable's array. A larger one is sampled.

# A Mersenne Twister is 624 words and a position. To ask for its state makes an object of each, so it is read in place.
_TWISTER = 625 * 4
_IS_PYTHONS_IN_PLACE = sys.implementation.name == "cpython" and (
    0 <= _random.Random.__basicsize__ - object.__basicsize__ - _TWISTER < 8
)
_MOST_DEFERRED = 2048
_MOST_HELD = 1 << 16  # Bytes.
_DEPTH = 8
_TEXTS = (str, bytes)
_SCALARS = (int, float, complex, type(None))
_Memory = ctypes.c_ubyte * (sys.maxsize // 2)

# By type, the adapters' functions that take in a framework's values. One that returns False leaves the value to us.
readers: dict[type, Callable[["Digest", Any], bool]] = {}
stream_readers: dict[str, Callable[[], dict[str, str]]] = {}  # The `checksums` of each imported `Stream`, by its name.
# For a replay, their functions that give the digest of a variable's value, or None for one that is not theirs.
value_readers: list[Callable[[Any], str | None]] = []


class Digest:
    def __init__(self, *values: Any) -> None:
        self._held = bytearray()
        self._deferred: dict[Callable[[list[Any]], bytes], list[Any]] = {}
        for value in values:
            self.add(value)

    def add(self, value: Any, depth: int = _DEPTH) -> None:
        if len(self._held) > _MOST_HELD:
            self._held[:] = hashlib.sha256(self._held).digest()
        for kind in type(value).__mro__:
            if kind in readers and readers[kind](self, value):
                return
        if isinstance(value, _SCALARS):
            self.label(repr(value))
        elif isinstance(value, _TEXTS):
            self.label(f"'{len(value)}")
            self._held += value.encode(errors="backslashreplace") if isinstance(value, str) else value
        elif self._add_array(value) or not depth:
            return
        elif isinstance(value, list | tuple):
            self.label(f"[{len(value)}")
            for item in value:
                self.add(item, depth - 1)
        elif isinstance(value, Mapping):
            self.add(sorted(value.items(), key=lambda item: str(item[0])), depth)
        elif hasattr(type(value), "__dataclass_fields__"):
            self.add([getattr(value, name, None) for name in value.__dataclass_fields__], depth)

    def label(self, text: object) -> None:
        self._held += f"{text};".encode()

    def array(self, dtype: Any, shape: Any, data: Any) -> None:
        """Take in an array's bytes. SHA-256 is too slow for every weight at every step."""
        self._held += _description(dtype, shape) + zlib.crc32(data).to_bytes(4, "little")

    def defer(self, sums: Any, fetch: Callable[[list[Any]], bytes]) -> None:
        """Take in sums that a device is still working on. `fetch` brings over many of them at once."""
        waiting = self._deferred.setdefault(fetch, [])
        waiting.append(sums)
        if len(waiting) > _MOST_DEFERRED:
            self._fetch()

    def hex(self) -> str:
        if self._deferred:
            self._fetch()
        return hashlib.sha256(self._held).hexdigest()[:16]

    def _fetch(self) -> None:
        for fetch, waiting in self._deferred.items():
            self._held += fetch(waiting)
        self._deferred.clear()

    def _add_array(self, value: Any) -> bool:
        numpy: Any = sys.modules.get("numpy")
        if not hasattr(numpy, "ascontiguousarray"):
            return False
        if not isinstance(value, (numpy.ndarray, numpy.generic)) and not is_jax_array(value):
            return False
        flat = numpy.ascontiguousarray(value)
        if flat.dtype.hasobject:
            self.add([value.shape, flat.ravel().tolist()], 3)
        else:
            self.array(flat.dtype, value.shape, flat)
        return True


def memory(address: int, size: int) -> memoryview:
    """The bytes at an address, which the caller must keep alive."""
    return memoryview(_Memory.from_address(address))[:size]


def is_jax_array(value: Any) -> bool:
    return type(value).__name__ == "ArrayImpl" and value.dtype.name[:3] != "key" and not value.is_deleted()


@functools.lru_cache(maxsize=4096)
def _description(dtype: Any, shape: Any) -> bytes:
    return f"{dtype} {list(shape)};".encode()


def stream_states() -> dict[str, str]:
    return {name: state for read in list(stream_readers.values()) for name, state in read().items()}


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


def stride(elements: int) -> int:
    return -(-elements // MOST_ELEMENTS)
