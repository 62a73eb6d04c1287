"""XLA's deterministic GPU kernels, for JAX. XLA reads its flags once, when JAX starts its backends."""

import functools
import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from d9m._core import report
from d9m._core.patches import Function, Patch, intercept, set_variable

_VARIABLE = "XLA_FLAGS"
_FLAG = "--xla_gpu_deterministic_ops"
_STRICTER = "--xla_gpu_exclude_nondeterministic_ops"
_GPUS = ("cuda", "rocm", "gpu")

_started_with_flag = False


def _switch_on(jax: ModuleType, undo: ExitStack) -> None:
    bridge = sys.modules["jax._src.xla_bridge"]
    running = bridge._backends
    if not running:
        _set_flag(undo)
        intercept(bridge, "_init_backend", functools.partial(_start_backend, undo), undo)
    elif any(name in running for name in _GPUS) and not (_started_with_flag or _is_set(_flags())):
        report.unchecked(
            "JAX's GPU kernels",
            f"JAX has started its GPU backend without `{_FLAG}`. Open the guard before the first computation, or "
            f"start with `{_VARIABLE}={_FLAG}=true`",
        )


def _start_backend(undo: ExitStack, start: Function, /, *args: Any, **kwargs: Any) -> Any:
    global _started_with_flag
    _set_flag(undo)  # The program may have assigned the variable since.
    _started_with_flag = True
    return start(*args, **kwargs)


def _set_flag(undo: ExitStack) -> None:
    flags = _flags()
    if not _is_set(flags) and (not flags or flags.startswith("--")):
        set_variable(_VARIABLE, f"{flags} {_FLAG}=true".lstrip(), undo)


def _flags() -> str:
    """The variable holds flags, or names a file of them. If that cannot be read, XLA says so."""
    flags = os.environ.get(_VARIABLE, "").strip()
    if flags and not flags.startswith("--"):
        with suppress(OSError, UnicodeError):
            return Path(flags).read_text(encoding="utf-8").strip()
    return flags


def _is_set(flags: str) -> bool:
    values = dict(flag.partition("=")[::2] for flag in flags.split())  # Of a repeated flag, the last counts.
    return any(values.get(flag, "false").lower() in ("", "true", "1") for flag in (_FLAG, _STRICTER))


_NEEDS = "._src.xla_bridge._backends ._src.xla_bridge._init_backend"
PATCHES = [Patch("jax", _switch_on, "JAX's GPU kernels", _NEEDS, tried="JAX 0.10")]
