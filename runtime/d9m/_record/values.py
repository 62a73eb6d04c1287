"""In a replay, digests of the values that the user's variables hold.

The first letter of a digest says what kind of value it is of.
"""

import contextlib
import datetime
import enum
import hashlib
import inspect
import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Iterable
from types import FrameType, ModuleType
from typing import Any

from d9m._core import digests
from d9m._core.digests import CONTAINER, DATA, GENERATOR, MOST_ELEMENTS, NUMBER, SET, TEXT, Digest, is_jax_array, stride
from d9m._core.frames import Owner, owner

_MOST_ITEMS = 64
_MOST_OBJECTS = 100
_DEPTH = 3
_ATOMS = (bool, int, float, str, bytes, type(None))
_GLOBAL_GENERATORS = ("random", "_inst"), ("numpy.random.mtrand", "_rand")
_NO_HOLDERS = {"builtins", "d9m", "jax", "keras", "logging", "numpy", "pandas", "tensorflow", "threading", "torch"}
_MISSING = object()


def of_name(frame: FrameType, variables: dict[str, Any], name: tuple[str, ...]) -> str | None:
    """The digest of `a.b.c`, or of as much of it as can be looked up without running any of the program's code."""
    value = _look_up(frame, variables, name)
    return None if value is _MISSING else of_value(value)


def inner_generators(frame: FrameType, names: Iterable[tuple[str, ...]]) -> dict[int, tuple[str, str]]:
    """The generators inside the libraries' objects that these names hold: each one's holder, and its state."""
    variables = frame.f_locals
    pending = deque((_look_up(frame, variables, name), "") for name in names)
    found: dict[int, tuple[str, str]] = {}
    seen = {id(getattr(sys.modules.get(module), name, None)) for module, name in _GLOBAL_GENERATORS}
    with contextlib.suppress(Exception):
        while pending and len(seen) < _MOST_OBJECTS:
            value, holder = pending.popleft()
            if id(value) in seen or type(value) in _ATOMS or isinstance(value, ModuleType | type):
                continue
            seen.add(id(value))
            if state := _read_generator(value):
                found |= {id(value): (holder, state)} if holder else {}
            elif type(value) in (list, tuple, dict):
                items = value.values() if type(value) is dict else value
                pending += ((each, holder) for each in itertools.islice(items, 8))
            elif (package := type(value).__module__.partition(".")[0]) not in _NO_HOLDERS:
                if not _is_the_users(type(value)):
                    holder = f"{package}.{type(value).__name__}"
                pending += ((each, holder) for each in _attributes(value).values())
    return found


def _look_up(frame: FrameType, variables: dict[str, Any], name: tuple[str, ...]) -> Any:
    value = variables.get(name[0], frame.f_globals.get(name[0], _MISSING))
    for part in name[1:]:
        inner = _attributes(value).get(part, _MISSING)
        if inner is _MISSING:
            break
        value = inner
    return value


def of_value(value: Any) -> str | None:
    with contextlib.suppress(Exception):  # Another thread may be changing it. One value less spoils nothing.
        return _digest(value, _DEPTH)
    return None


def _digest(value: Any, depth: int) -> str | None:
    kind = type(value)
    if value is None or kind in (bool, int, float, complex, datetime.timedelta):
        return NUMBER + _short(repr(value).encode())
    if issubclass(kind, str | bytes | enum.Enum | os.PathLike):
        return TEXT + _short(ascii(value).encode())
    if issubclass(kind, ModuleType | type) or inspect.isroutine(value):
        return None
    if kind.__name__ == "Future" and depth == _DEPTH:  # In a list, which of them are done is a matter of timing.
        return _digest(_attributes(value).get("_result"), depth - 1)
    for read in (_read_generator, _read_array, *digests.value_readers):
        if (found := read(value)) is not None:
            return found
    if not depth:
        return None
    if issubclass(kind, set | frozenset):  # Two equal sets are equal here. Their order counts where it is used.
        items = sorted(str(_digest(each, depth - 1)) for each in value) if len(value) <= 16 * _MOST_ITEMS else []
        return SET + TEXT * (set(map(type, value)) == {str}) + _short(f"{len(value)}{items}".encode())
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
        return GENERATOR + digests.python_state(value)
    if type(value) is getattr(numpy, "Generator", None):
        return GENERATOR + digests.numpy_state(value.bit_generator)
    if type(value) is getattr(numpy, "RandomState", None):
        return GENERATOR + digests.numpy_state(value._bit_generator)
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
    return kind.__module__ == "__main__" or (isinstance(file, str) and owner(file) is Owner.USER)
