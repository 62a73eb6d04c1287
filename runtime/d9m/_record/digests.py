"""Digests of arrays, and of the containers that hold them. Every one depends on order.

They are part of the trace format: a change here needs a new version of it.
"""

import hashlib
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any

_MOST_DEFERRED = 2048
_DEPTH = 8
_TEXTS = (str, bytes)
_SCALARS = (int, float, complex, type(None))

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
        if isinstance(value, _SCALARS):
            self.label(repr(value))
        elif isinstance(value, _TEXTS):
            self.label(f"'{len(value)}")
            self._host.update(value.encode(errors="backslashreplace") if isinstance(value, str) else value)
        elif any(read(self, value) for read in readers) or self._add_array(value) or not depth:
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
        self._host.update(f"{text};".encode())

    def memory(self, data: memoryview) -> None:
        """Take in an array's bytes. SHA-256 is too slow for every weight at every step."""
        self._host.update(zlib.crc32(data).to_bytes(4, "little"))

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
        self.label((value.dtype.str, value.shape))
        if value.dtype.hasobject:
            self.add(numpy.ravel(value).tolist(), 2)
        elif value.size:
            self.memory(memoryview(numpy.ascontiguousarray(value).reshape(-1).view("u1")))
        return True


def is_jax_array(value: Any) -> bool:
    return type(value).__name__ == "ArrayImpl" and value.dtype.name[:3] != "key" and not value.is_deleted()


def _numpy() -> Any:
    numpy = sys.modules.get("numpy")
    return numpy if hasattr(numpy, "ascontiguousarray") else None
