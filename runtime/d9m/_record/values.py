"""In a replay, digests of the values that the user's variables hold.

The first letter of a digest says what kind of value it is of.
"""

import contextlib
import enum
import hashlib
import inspect
import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from d9m._core.frames import Owner, owner
from d9m._record import streams
from d9m._record.digests import Digest, is_jax_array

DATA, GENERATOR, CONTAINER, SET, NUMBER, TEXT = "d", "g", "c", "s", "n", "t"
MOST_ELEMENTS = 1 << 22
_MOST_ITEMS = 64
_DEPTH = 3
_MISSING = object()

# A framework's adapter adds a function that returns the digest of one of its values, and None for any other.
readers: list[Callable[[Any], str | None]] = []


def of_name(frame: FrameType, variables: dict[str, Any], name: tuple[str, ...]) -> str | None:
    """The digest of `a.b.c`, or of as much of it as can be looked up without running any of the program's code."""
    value = variables.get(name[0], frame.f_globals.get(name[0], _MISSING))
    for part in name[1:]:
        inner = _attributes(value).get(part, _MISSING)
        if inner is _MISSING:
            break
        value = inner
    return None if value is _MISSING else of_value(value)


def of_value(value: Any) -> str | None:
    with contextlib.suppress(Exception):  # Another thread may be changing it. One value less spoils nothing.
        return _digest(value, _DEPTH)
    return None


def stride(elements: int) -> int:
    return -(-elements // MOST_ELEMENTS)


def _digest(value: Any, depth: int) -> str | None:
    kind = type(value)
    if value is None or kind in (bool, int, float, complex):
        return NUMBER + _short(repr(value).encode())
    if issubclass(kind, str | bytes | enum.Enum | os.PathLike):
        return TEXT + _short(ascii(value).encode())
    if issubclass(kind, ModuleType | type) or inspect.isroutine(value):
        return None
    if kind.__name__ == "Future" and depth == _DEPTH:  # In a list, which of them are done is a matter of timing.
        return _digest(_attributes(value).get("_result"), depth - 1)
    for read in (_read_generator, _read_array, *readers):
        if (found := read(value)) is not None:
            return found
    if not depth:
        return None
    if issubclass(kind, set | frozenset):  # Two equal sets are equal here. Their order counts where it is used.
        items = sorted(str(_digest(each, depth - 1)) for each in value) if len(value) <= 16 * _MOST_ITEMS else []
        return SET + _short(f"{len(value)}{items}".encode())
    if issubclass(kind, dict):
        return _container(len(value), itertools.islice(dict.items(value), _MOST_ITEMS), depth + 1)
    if issubclass(kind, list | tuple):
        half = _MOST_ITEMS // 2
        return _container(len(value), value if len(value) <= _MOST_ITEMS else [*value[:half], *value[-half:]], depth)
    if kind is deque:
        return _container(len(value), itertools.islice(value, _MOST_ITEMS), depth)
    if not callable(value) and _is_the_users(kind):
        return _container(0, itertools.islice(_attributes(value).values(), _MOST_ITEMS), depth)
    return None


def _short(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _container(size: int, items: Any, depth: int) -> str:
    inner = [_digest(each, depth - 1) or "" for each in items]
    kind = DATA if any(each.startswith(DATA) for each in inner) else CONTAINER
    return kind + _short(f"{size}{inner}".encode())


def _read_generator(value: Any) -> str | None:
    random, numpy = sys.modules.get("random"), sys.modules.get("numpy.random")
    if type(value) is getattr(random, "Random", None):
        return GENERATOR + streams.python_state(value)
    if type(value) is getattr(numpy, "Generator", None):
        return GENERATOR + streams.numpy_state(value.bit_generator)
    if type(value) is getattr(numpy, "RandomState", None):
        return GENERATOR + streams.numpy_state(value._bit_generator)
    return None


def _read_array(value: Any) -> str | None:
    numpy: Any = sys.modules.get("numpy")
    kind = type(value)
    if kind.__module__.partition(".")[0] == "pandas" and kind.__name__ in ("DataFrame", "Series"):
        return DATA + Digest(value.head(_MOST_ITEMS).to_numpy()).hex()
    if kind.__name__ == "PRNGKeyArray":  # JAX's.
        return _read_array(value._base_array)
    if numpy is not None and issubclass(kind, numpy.generic):
        return NUMBER + Digest(value).hex()
    if (numpy is not None and kind is numpy.ndarray) or is_jax_array(value):
        return DATA + Digest(value[:: stride(value.size)] if value.size > MOST_ELEMENTS else value).hex()
    return None


def _attributes(value: Any) -> dict[str, Any]:
    try:
        found = vars(value) if type(value) is threading.local else object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if type(found) is dict else {}


def _is_the_users(kind: type) -> bool:
    file = _attributes(sys.modules.get(kind.__module__)).get("__file__")
    return isinstance(file, str) and owner(file) is Owner.USER
