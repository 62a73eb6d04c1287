"""From a key to the bits that seed a stream.

What these functions return is part of the stored format: a change makes old checkpoints resume on other numbers.
"""

import hashlib
import json
import operator
from typing import Any

Key = tuple["int | str | Key | None", ...]


def material(key: Key, size: int) -> bytes:
    """JSON spells no two keys alike: it tells 1 from "1", and ("a", "b") from ("ab",)."""
    return hashlib.shake_256(json.dumps(key, separators=(",", ":")).encode("ascii")).digest(size)


def number(key: Key, bits: int) -> int:
    return int.from_bytes(material(key, (bits + 7) // 8), "little") % (1 << bits)


def part(value: Any, what: str) -> int | str:
    """Other types have no spelling that is sure to be the same in the next process."""
    if isinstance(value, str):
        return str.__str__(value)  # A plain string, for an enum's member and NumPy's strings too.
    return _integer(value, f"{what} must be an integer or a string")


def natural(value: Any, what: str) -> int:
    result = _integer(value, f"{what} must be an integer")
    if result < 0:
        raise ValueError(f"{what} must not be negative, and is {result}")
    return result


def _integer(value: Any, demand: str) -> int:
    try:
        if not isinstance(value, bool):
            return int(operator.index(value))
    except TypeError:
        pass
    raise TypeError(f"{demand}, not {value!r}")
