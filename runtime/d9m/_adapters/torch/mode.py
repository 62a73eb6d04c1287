"""Set and hold PyTorch's deterministic mode, of which there is one for all threads. This does not import torch."""

import functools
import inspect
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from d9m._core import report
from d9m._core.errors import NondeterminismError
from d9m._core.patches import set_attribute, set_variable, wrap
from d9m._core.scopes import ForkSafeLock

_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"
_FIXED_WORKSPACES = (":4096:8", ":16:8")
_REMEDY = (
    "Remove this setting, or make it ask for determinism, as `Trainer(deterministic=True)` does in Lightning. "
    "To accept one op that varies, use `guard(allow=[...])`."
)
_QUIET = ("ignore", re.compile(".* does not have a deterministic implementation"), UserWarning, None, 0)

lock = ForkSafeLock()  # Whoever holds it finds the mode as the guards have set it.
_relaxation = ExitStack()


def switch_on(torch: ModuleType, undo: ExitStack) -> None:
    workspace = os.environ.get(_CUBLAS, "")
    set_variable(_CUBLAS, workspace if workspace in _FIXED_WORKSPACES else _FIXED_WORKSPACES[0], undo)
    try:
        with lock:
            undo.callback(_set, *_get())
            _set(True, False)
        for name, value in ("deterministic", True), ("benchmark", False):
            # The attribute cannot be assigned after `torch.backends.disable_global_flags()`.
            public = functools.partial(setattr, torch.backends.cudnn, name)
            assign = getattr(torch._C, f"_set_cudnn_{name}", public)
            undo.callback(assign, getattr(torch.backends.cudnn, name))
            assign(value)
    except Exception as error:
        raise NondeterminismError(f"the guard cannot turn PyTorch's deterministic mode on: {error!r}") from error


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
    # importing the compiler. `hold_inductor` waits until the program imports that.
    torch = sys.modules["torch"]
    assign = getattr(torch._C, "_set_deterministic_algorithms", torch.use_deterministic_algorithms)
    with lock:
        inspect.unwrap(assign)(is_on, warn_only=warn_only)


def hold(torch: ModuleType, undo: ExitStack) -> None:
    def around(set_mode: Callable[..., None]) -> Callable[..., None]:
        def keep(mode: Any, *, warn_only: Any = False) -> None:
            if not isinstance(mode, bool) or not isinstance(warn_only, bool) or (mode and not warn_only):
                set_mode(mode, warn_only=warn_only)  # Torch has its own error for other types.
            elif mode:
                _tell("weakens deterministic mode", "With `warn_only`, ops that vary go on, and attention varies.")
            else:
                _tell("turns deterministic mode off", "Without it, many GPU kernels add in no fixed order.")

        return keep

    wrap(torch._C, "_set_deterministic_algorithms", around, undo)
    for name, held, change, why in (
        ("benchmark", False, "turns `cudnn.benchmark` on", "cuDNN would then choose its algorithms by timing them."),
        ("deterministic", True, "turns `cudnn.deterministic` off", "cuDNN could then choose algorithms that vary."),
    ):
        keeping = functools.partial(_keeping, held, functools.partial(_tell, change, why))
        wrap(vars(type(torch.backends.cudnn))[name], "setter", keeping, undo)
        # `cudnn.flags()` calls these. Its default turns `deterministic` off, which few of its callers mean.
        wrap(torch._C, f"_set_cudnn_{name}", functools.partial(_keeping, held, lambda: None) if held else keeping, undo)


def hold_inductor(config: ModuleType, undo: ExitStack) -> None:
    """Inductor keeps its settings per thread, but a forced value holds in all."""
    if hasattr(config, "deterministic"):
        can_force = hasattr(entry := config._config["deterministic"], "env_value_force")
        # Another thread may close the last guard, and could not put this thread's value back.
        set_attribute(config, "deterministic", config.deterministic if can_force else True, undo)
        if can_force:
            set_attribute(entry, "env_value_force", True, undo)


def _keeping(held: bool, tell: Callable[[], None], set_flag: Callable[[Any], None]) -> Callable[[Any], None]:
    def keep(value: Any) -> None:
        if value is (not held):
            tell()
        else:
            set_flag(value)

    return keep


def _tell(change: str, why: str) -> None:
    report.caution(f"this line {change}, and the guard has kept the switch as it was", why, _REMEDY, topic="switch")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_relaxation.close)  # The thread that would end it does not exist there.
