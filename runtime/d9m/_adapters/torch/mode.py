"""Set PyTorch's deterministic mode, of which there is one for all threads. This does not import torch."""

import inspect
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from d9m._core.locks import ForkSafeLock

_QUIET = ("ignore", re.compile(".* does not have a deterministic implementation"), UserWarning, None, 0)

lock = ForkSafeLock()  # Whoever holds it finds the mode as the guards have set it.
_relaxation = ExitStack()


def make_strict(undo: ExitStack) -> None:
    with lock:
        undo.callback(_set, *_get())
        _set(True, False)


@contextmanager
def relaxed() -> Iterator[None]:
    """Turn refusals into warnings, and hide those."""
    with lock, ExitStack() if _get()[1] else _relaxation as undo:  # An inner one must not end the outer.
        filters: Any = warnings.filters  # `catch_warnings` would make every other warning repeat.
        filters.insert(0, _QUIET)
        undo.callback(filters.remove, _QUIET)
        is_on, warn_only = _get()
        undo.callback(_set, is_on, warn_only)
        _set(is_on, True)
        yield


def _get() -> tuple[bool, bool]:
    torch = sys.modules["torch"]
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set(is_on: bool, warn_only: bool) -> None:
    # `torch.use_deterministic_algorithms` is this call and a setting of Inductor's, for which it spends seconds
    # importing the compiler. `_holding` waits until the program imports that.
    with lock:
        inspect.unwrap(sys.modules["torch"]._C._set_deterministic_algorithms)(is_on, warn_only=warn_only)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_relaxation.close)  # The thread that would end it does not exist there.
