"""Keep `torch.compile` out of the watchers. After a graph break it tries every Python function that runs."""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any, TypeVar

from d9m.torch._versions import is_recent

Function = TypeVar("Function", bound=Callable[..., Any])

_functions: list[Callable[..., Any]] = []


def uncompiled(function: Function) -> Function:
    """Mark a function, and so what it calls, for when PyTorch is imported."""
    _functions.append(function)
    return function


def exempt(torch: ModuleType, undo: ExitStack) -> None:
    if is_recent(torch):
        from d9m.torch._ops import registry

        while _functions:
            registry.uncompiled(_functions.pop())
