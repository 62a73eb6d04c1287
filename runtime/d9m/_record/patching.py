"""Wrap a framework's function for the life of the process."""

import functools
from collections.abc import Callable
from typing import Any


def patch(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Send calls to `around(original, *args, **kwargs)`. A guard wraps and unwraps on top of this."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    vars(wrapper)["autograph_info__"] = None  # TensorFlow then calls it as it is, and does not rewrite it.
    setattr(owner, name, wrapper)
