"""Keep `torch.compile` out of our code. After a graph break it tries every Python function that runs.

`torch.compiler.disable` would import the compiler.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_waiting: dict[CodeType, bool] = {}  # Whether what each calls is exempt too.


def uncompiled(function: Function, is_deep: bool = True) -> Function:
    """Mark a function, and so what it calls, now or once PyTorch has been imported."""
    _waiting[function.__code__] = is_deep
    exempt()
    return function


def transparent(function: Function) -> Function:
    """Mark a function, but not what it calls."""
    return uncompiled(function, is_deep=False)


def exempt(*_: object) -> None:
    frames: Any = getattr(getattr(sys.modules.get("torch._C"), "_dynamo", None), "eval_frame", None)
    with suppress(AttributeError, KeyError):  # PyTorch's adapter declares these names.
        while _waiting:
            skip, strategy, assign = frames._FrameAction.SKIP, frames._FrameExecStrategy, frames.set_code_exec_strategy
            code, is_deep = _waiting.popitem()
            assign(code, strategy(skip, skip if is_deep else frames._FrameAction.DEFAULT))
