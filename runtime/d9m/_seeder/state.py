"""The stored form of a Seeder's state. docs/reference.md describes it."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

VERSION = 1
_FIELDS = frozenset({"version", "seed", "rank", "position", "launches", "streams", "generators"})


def seal(fields: Mapping[str, Any]) -> dict[str, Any]:
    state = {"version": VERSION, **fields}
    return {**state, "checksum": _checksum(state)}


def checked(state: object) -> dict[str, Any]:
    """A copy of a sound state.

    A library that is not imported yet cannot judge its part, and most accept any numbers. Hence the checksum.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be a dict from `Seeder.state_dict()`, not {type(state).__name__}")
    version = state.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(f"the state has version {version}, and this d9m reads up to {VERSION}: upgrade d9mlint")
    if missing := sorted({*_FIELDS, "checksum"}.difference(state)):
        raise ValueError(f"the state is not one from `Seeder.state_dict()`: it lacks {', '.join(missing)}")
    fields = {name: state[name] for name in _FIELDS}
    try:
        is_intact = _checksum(fields) == state["checksum"]
    except (TypeError, ValueError):
        is_intact = False
    if not is_intact:
        raise ValueError("the state was damaged or edited after `Seeder.state_dict()` made it: its checksum is wrong")
    copy: dict[str, Any] = json.loads(json.dumps({**fields, "checksum": state["checksum"]}))
    return copy


def _checksum(fields: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode("ascii")).hexdigest()[:16]
