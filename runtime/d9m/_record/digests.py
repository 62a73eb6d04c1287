"""Digests of arrays, and of the containers that hold them. Every one depends on order.

They are part of the trace format: a change here needs a new version of it.
"""

import functools
import hashlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

BLOCK = 4096  # In words of four bytes.
_HASHED_DIRECTLY = 8 * BLOCK
_MOST_DEFERRED = 2048
_DEPTH = 6

# A framework's adapter adds a function that takes in one of its tensors, and returns False for any other value.
readers: list[Callable[["Digest", Any], bool]] = []


class Digest:
    def __init__(self, *values: Any) -> None:
        self._host = hashlib.sha256()
        self._device = hashlib.sha256()
        self._deferred: dict[Callable[[list[Any]], bytes], list[Any]] = {}
        for value in values:
            self.add(value)

    def add(self, value: Any, depth: int = _DEPTH) -> None:
        if isinstance(value, bool | int | float | complex | None):
            self.label(repr(value))
        elif isinstance(value, str | bytes):
            self.label(len(value))
            self._host.update(value.encode(errors="backslashreplace") if isinstance(value, str) else value)
        elif isinstance(value, list | tuple):
            self.label(len(value))
            for item in value if depth else ():
                self.add(item, depth - 1)
        elif any(read(self, value) for read in readers) or self._add_array(value) or not depth:
            return
        elif isinstance(value, Mapping):
            self.add(sorted(value.items(), key=lambda item: str(item[0])), depth)
        elif hasattr(type(value), "__dataclass_fields__"):
            self.add([getattr(value, name, None) for name in value.__dataclass_fields__], depth)

    def label(self, *parts: object) -> None:
        self._host.update(f"{parts};".encode())

    def memory(self, data: memoryview) -> None:
        """Take in bytes. SHA-256 alone is too slow for every weight at every step, so blocks are first summed."""
        if len(data) >= _HASHED_DIRECTLY and (numpy := _numpy()) is not None:
            whole = len(data) - len(data) % (4 * BLOCK)
            words = numpy.frombuffer(data[:whole], "<u4").reshape(-1, BLOCK)
            self._host.update(numpy.einsum("ij,j->i", words, _multipliers(numpy)).tobytes())
            data = data[whole:]
        self._host.update(data)

    def defer(self, sums: Any, fetch: Callable[[list[Any]], bytes]) -> None:
        """Take in sums that a device is still working on. `fetch` brings over many of them at once."""
        waiting = self._deferred.setdefault(fetch, [])
        waiting.append(sums)
        if len(waiting) > _MOST_DEFERRED:
            self._fetch()

    def hex(self) -> str:
        self._fetch()
        return hashlib.sha256(self._host.digest() + self._device.digest()).hexdigest()[:16]

    def _fetch(self) -> None:
        for fetch, waiting in self._deferred.items():
            self._device.update(fetch(waiting))
        self._deferred.clear()

    def _add_array(self, value: Any) -> bool:
        numpy = _numpy()
        if numpy is None:
            return False
        if is_jax_array(value):
            value = numpy.asarray(value)
        if not isinstance(value, numpy.ndarray | numpy.generic):
            return False
        self.label(value.dtype.str, value.shape)
        if value.dtype.hasobject:
            self.add(numpy.ravel(value).tolist(), 2)
        elif value.size:
            self.memory(memoryview(numpy.ascontiguousarray(value).reshape(-1).view("u1")))
        return True


def is_jax_array(value: Any) -> bool:
    return type(value).__name__ == "ArrayImpl" and value.dtype.name[:3] != "key" and not value.is_deleted()


@functools.cache
def multipliers() -> bytes:
    """An odd 64-bit number for each word of a block, so that no change to one word leaves the block's sum as it was."""
    data = bytearray(hashlib.shake_128(b"d9m trace 1").digest(8 * BLOCK))
    data[::8] = bytes(byte | 1 for byte in data[::8])
    return bytes(data)


@functools.cache
def _multipliers(numpy: Any) -> Any:
    return numpy.frombuffer(multipliers(), "<u8")


def _numpy() -> Any:
    numpy = sys.modules.get("numpy")
    return numpy if hasattr(numpy, "einsum") else None
