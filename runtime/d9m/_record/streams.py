"""The states of the global generators, read without drawing from them."""

import hashlib
import sys
from collections.abc import Callable
from typing import Any

# A framework's adapter adds a function that returns its generator's state, or None while it has none.
readers: dict[str, Callable[[], str | None]] = {}


def states() -> dict[str, str]:
    return {name: state for name, read in list(readers.items()) if (state := read()) is not None}


def short(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def python_state(generator: Any) -> str:
    return f"{hash(generator.getstate()[1]) % 2**48:012x}"  # A tuple of integers has one hash under any hash seed.


def numpy_state(state: dict[str, Any]) -> str:
    inner = state["state"]
    if "pos" in inner:
        return short(inner["key"].tobytes() + str(inner["pos"]).encode())
    return short(repr(state).encode())


def _python() -> str | None:
    generator = getattr(sys.modules.get("random"), "_inst", None)
    return None if generator is None else python_state(generator)


def _numpy() -> str | None:
    generator = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    return None if generator is None else numpy_state(generator.get_state(legacy=False))


readers.update(random=_python, numpy=_numpy)
