"""Keep Inductor from choosing anything by timing, and from making a kernel that varies.

Its own `deterministic` setting is missing up to torch 2.9. In 2.13 it still times the configs of a user's Triton kernel
and of combined kernels, reads earlier winners from disk, and raises for the other options that need a clock.
"""

import inspect
import math
import operator
import sys
from contextlib import ExitStack
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from d9m._adapters.torch import checks
from d9m._core import report, scopes
from d9m._core.errors import Offence
from d9m._core.patches import intercept, set_item, wrap
from d9m._ops.torch import routes, scans
from d9m._ops.torch.dropin import Op
from d9m._ops.torch.registry import fingerprint, opaque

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

_GENERATION = 2  # Raise it with any change to what the compiler makes under a guard.
_MULTIPROCESSORS = 132  # An H100's. Inductor splits a scan when there are too few rows to keep them busy.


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

    def select_first(select: Op, self: Any, name: str, choices: list[Any], *args: Any, **kwargs: Any) -> Any:
        usable = [choice for choice in choices if choice is not None]
        library = [choice for choice in usable if isinstance(choice, module.ExternKernelCaller)]
        return select(self, name, (library or usable)[:1], *args, **kwargs)

    intercept(module.AlgorithmSelectorCache, "__call__", select_first, undo)


def _untimed(compile_fx: Op) -> Op:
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


def key_cache(codecache: ModuleType, undo: ExitStack) -> None:
    """Otherwise code that was cached without the guard, with other options or with other ops would be loaded."""

    def keyed(initialise: Op, self: Any, /, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        policy = checks.policy()
        self.d9m = policy and (_GENERATION, policy.substitute, policy.preview, fingerprint())

    intercept(codecache.FxGraphHashDetails, "__init__", keyed, undo)


def lower_scans(lowering: ModuleType, undo: ExitStack) -> None:
    """Make Inductor call torch's scans, which the guard covers. Its own split a long scan in a way that varies."""
    for name in ("cumsum", "cumprod", "logcumsumexp"):
        op, fallback = getattr(torch.ops.aten, name).default, getattr(lowering, f"fallback_{name}")
        if op in lowering.lowerings:
            set_item(lowering.lowerings, op, _lowering(lowering, name, lowering.lowerings[op], fallback), undo)


def _lowering(lowering: ModuleType, name: str, original: Op, fallback: Op) -> Op:
    def lower(input: Any, dim: int, **options: Any) -> Any:
        policy, dtype = checks.policy(), options.get("dtype") or input.get_dtype()
        on_gpu = input.get_device().type in routes.DEVICES
        if policy is None or not dtype.is_floating_point:
            return original(input, dim, **options)
        if not policy.substitute and (on_gpu or policy.preview) and _would_split(_sizes(lowering, input), dim):
            checked = lowering.fallback_handler(_split_scan, add_to_fallback_set=False)
            return checked(name, lowering.to_dtype(input, dtype), dim)
        return (fallback if on_gpu else original)(input, dim, **options)

    return lower


def _sizes(lowering: ModuleType, input: Any) -> list[int]:
    known = lowering.V.graph.sizevars
    if hasattr(known, "optimization_hint"):
        return [known.optimization_hint(size) for size in input.get_size()]
    return [known.size_hint(size, fallback=1) for size in input.get_size()]


def _would_split(sizes: list[int], dim: int) -> bool:
    """Inductor's rule, for a contiguous input."""
    if not sizes or not all(sizes):
        return False
    rows = math.prod(sizes) // sizes[dim]
    if math.prod(sizes[dim % len(sizes) + 1 :]) == 1:
        return rows < 2 * _MULTIPROCESSORS and sizes[dim] > 8192
    return rows < 64 * _MULTIPROCESSORS and sizes[dim] > 128


@opaque("(str name, Tensor input, int dim) -> Tensor", lambda name, input, dim: input.new_empty(input.shape))
def _split_scan(name: str, input: Tensor, dim: int) -> Tensor:
    """Judged when it runs, since compiled code outlives the guard that it was compiled under."""
    policy = checks.policy()
    if policy and not policy.substitute and (input.device.type in routes.DEVICES or checks.is_previewed(policy)):
        why = "Inductor splits a long scan among blocks of threads, which take their carry in no fixed order."
        remedy = f"Use `d9m.torch.{name}`, or leave the guard's `substitute` on."
        report.offend(Offence(name, "may give another result on each run when compiled", why, remedy, (name,)))
    result: Tensor = scans.opaque_scan(name, input, dim)
    return result
