"""Keep Inductor from choosing anything by timing.

Its own `deterministic` setting is missing up to torch 2.9. In 2.13 it still times the configs of a user's Triton kernel
and of combined kernels, reads earlier winners from disk, and raises for the other options that need a clock.
"""

import inspect
import operator
import sys
from contextlib import ExitStack
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from d9m._core import scopes
from d9m._core.patches import Function, intercept, wrap

_UNTIMED = {
    "max_autotune": False,
    "max_autotune_gemm": False,
    "max_autotune_pointwise": False,
    "coordinate_descent_tuning": False,
    "shape_padding": False,
    "dynamic_scale_rblock": False,
    "benchmark_fusion": False,
    "benchmark_combo_kernel": False,
    "combo_kernel_per_subkernel_blocks": False,
    "runtime_estimations_mms_benchmark": False,
    "triton.multi_kernel": 0,
    "triton.mix_order_reduction_autotune_split_size": False,
    "autotune_local_cache": False,
    "autotune_remote_cache": False,
    "bundled_autotune_remote_cache": False,
    "search_autotune_cache": False,
}
_MOST_SPILLS = 16  # Inductor passes over a config of its own that spills more registers.

_compiling = ContextVar("compiling", default=False)


def untime_options(module: ModuleType, undo: ExitStack) -> None:
    """Override the options of each compilation, since `mode` and `options` would override global settings."""
    if "config_patches" not in inspect.signature(module.compile_fx).parameters:
        raise TypeError("`compile_fx` takes no `config_patches`")
    wrap(module, "compile_fx", _untimed, undo)


def pin_launchers(module: ModuleType, undo: ExitStack) -> None:
    wrap(module.CachingAutotuner, "benchmark_all_configs", lambda _: _rank_launchers, undo)


def pin_algorithms(module: ModuleType, undo: ExitStack) -> None:
    """A few products have several implementations even without `max_autotune`."""
    if hasattr(sys.modules["torch._inductor.config"], "deterministic"):
        return

    def select_first(select: Function, self: Any, name: str, choices: list[Any], *args: Any, **kwargs: Any) -> Any:
        usable = [choice for choice in choices if choice is not None]
        library = [choice for choice in usable if isinstance(choice, module.ExternKernelCaller)]
        return select(self, name, (library or usable)[:1], *args, **kwargs)

    intercept(module.AlgorithmSelectorCache, "__call__", select_first, undo)


def _untimed(compile_fx: Function) -> Function:
    signature = inspect.signature(compile_fx)

    def untimed(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        patches = dict(call.arguments.get("config_patches") or {})
        # It calls itself once it has applied the patches, and a name imported inside a guard outlives the guard.
        if (_compiling.get() and not patches) or not scopes.OPEN:
            return compile_fx(*args, **kwargs)
        patches.update((name, value) for name, value in _UNTIMED.items() if _exists(name))
        if "deterministic" in patches:
            patches["deterministic"] = True
        call.arguments["config_patches"] = patches
        token = _compiling.set(True)
        try:
            return compile_fx(*call.args, **call.kwargs)
        finally:
            _compiling.reset(token)

    return untimed


def _exists(option: str) -> bool:
    try:
        operator.attrgetter(option)(sys.modules["torch._inductor.config"])
    except AttributeError:
        return False
    return True


def _rank_launchers(tuner: Any, /, *args: Any, **kwargs: Any) -> dict[Any, float]:
    """Stand-ins for times, by which the first launcher wins. Only configs that fit the device have a launcher."""
    if hasattr(tuner, "reset_to_zero_args"):
        tuner.reset_to_zero_args(*args, **kwargs)  # Tuning ends with this, and a kernel may count on it.
    limit = float("inf") if getattr(tuner, "custom_kernel", False) else _MOST_SPILLS
    ordered = sorted(tuner.launchers, key=lambda launcher: (getattr(launcher, "n_spills", 0) or 0) > limit)
    return {launcher: float(place) for place, launcher in enumerate(ordered)}
