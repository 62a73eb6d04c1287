"""A digest of a call's result, blind to the generators and seeds that it holds."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_IGNORED = re.compile(r"(?i)seed|random_state|rng|generator|_random$|time|^R$|fingerprint|name$|hooks|_id$|cache")
_DEEPEST = 12
_LONGEST = 300


def digest(value: Any) -> str:
    return hashlib.sha1(b"\0".join(_parts(value, _DEEPEST, {}))).hexdigest()


def _parts(value: Any, depth: int, seen: dict[int, Any]) -> Iterator[bytes]:
    library = type(value).__module__.partition(".")[0]
    if value is None or isinstance(value, int | float | complex | str | bytes | np.generic):
        yield repr(value).encode()
    elif id(value) in seen or not depth or isinstance(value, type) or library in ("logging", "threading"):
        return
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield value.tobytes()
    else:
        seen[id(value)] = value  # It is kept alive, so that no other object takes its id.
        for part in _contents(value, library)[:_LONGEST]:
            yield from _parts(part, depth - 1, seen)


def _contents(value: Any, library: str) -> list[Any]:
    if hasattr(value, "detach") and hasattr(value, "layout"):
        return [] if type(value).__name__.startswith("Uninitialized") else [_from_torch(value)]
    if library == "datasets" and hasattr(value, "features"):
        return list(value)
    if library in ("PIL", "pandas", "polars", "tensorflow", "keras", "jaxlib") and hasattr(
        value, "shape" if library != "PIL" else "size"
    ):
        return [np.asarray(value)]
    if isinstance(value, Mapping):
        kept = (pair for pair in value.items() if not (isinstance(pair[0], str) and _IGNORED.search(pair[0])))
        return [part for pair in kept for part in pair]
    if isinstance(value, list | tuple | set | frozenset | np.ndarray):
        return list(value)
    if hasattr(value, "__dict__") and vars(value):
        return _contents(vars(value), "")
    state = value.__reduce_ex__(2)[1:] if library in ("sklearn", "scipy") else ()  # Compiled types, such as a tree.
    return list(state)


def _from_torch(tensor: Any) -> Any:
    dense = tensor.detach().to_dense()
    return np.asarray(dense.float() if str(dense.dtype) == "torch.bfloat16" else dense)
