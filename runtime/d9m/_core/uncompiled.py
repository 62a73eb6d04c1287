"""Keep `torch.compile` out of our code. After a graph break it tries every Python function that runs.

`torch.compiler.disable` would import the compiler.
"""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

from d9m._core.scopes import Hook

Function = TypeVar("Function", bound=Callable[..., Any])

_waiting: set[CodeType] = set()


def uncompiled(function: Function) -> Function:
    """Mark a function, and so what it calls, now or once PyTorch has been imported."""
    _waiting.add(function.__code__)
    _exempt()
    return function


def _exempt(*_: object) -> None:
    frames: Any = getattr(getattr(sys.modules.get("torch._C"), "_dynamo", None), "eval_frame", None)
    while _waiting and hasattr(frames, "_FrameExecStrategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(_waiting.pop(), frames._FrameExecStrategy(skip, skip))


HOOKS = [Hook("torch", _exempt)]
