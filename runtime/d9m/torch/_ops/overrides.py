"""Put our kernels in the place of torch's, for all callers."""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions

from d9m._settings import set_attribute, set_item, wrap
from d9m.torch import _functions, nn  # noqa: F401  They import every family, which lists its kernels.
from d9m.torch._ops import dispatching, padding, resampling, routing
from d9m.torch._ops.dropin import Op
from d9m.torch._ops.registry import REPLACEMENTS

# In deterministic mode, `torch.nn.functional` leaves the kernels of these ops for slow indexing.
_DETOURS: dict[str, Op] = {
    "_upsample_linear_vec": resampling.upsample_linear,
    "_replication_pad": padding.replicate,
    "max_pool3d_with_indices": torch._C._nn.max_pool3d_with_indices,
}


def install(undo: ExitStack) -> None:
    undo.callback(dispatching.withdraw)
    devices = {device.upper() for device in routing.DEVICES if device != "cuda" or torch.backends.cuda.is_built()}
    for op, kernel, layouts, cpu_too in REPLACEMENTS:
        for device in devices | {"CPU"} if cpu_too else devices:
            for layout in layouts:
                dispatching.override(op, layout + device, kernel)
    for name, direct in _DETOURS.items():
        if hasattr(decompositions, name):
            wrap(decompositions, name, _skipping_to(direct), undo)
    wrap(torch._prims_common, "alert_not_deterministic", _excusing, undo)


def _skipping_to(direct: Op) -> Callable[[Op], Op]:
    def around(detour: Op) -> Op:
        def choose(input: Tensor, *args: Any, **kwargs: Any) -> Any:
            # The compiler keeps the detour: it would turn the direct op's backward pass into its own kernel.
            eager = not torch.compiler.is_compiling() and type(input) in (Tensor, torch.nn.Parameter)
            if eager and input.device.type in routing.DEVICES and input.is_floating_point():
                return direct(input, *args, **kwargs)
            return detour(input, *args, **kwargs)

        return choose

    return around


def _excusing(alert: Op) -> Op:
    """The compiler's shape functions repeat the refusals of these kernels, which are now ours."""

    def excuse(caller: str) -> None:
        if not caller.startswith(("max_unpooling", "median", "_histc")):
            alert(caller)

    return excuse


def install_in_inductor(lowering: ModuleType, undo: ExitStack) -> None:
    """Make Inductor call torch's scans, which the guard covers. Its own split a long scan in a way that varies."""
    for name in ("cumsum", "cumprod", "logcumsumexp"):
        op, fallback = getattr(torch.ops.aten, name).default, getattr(lowering, f"fallback_{name}", None)
        if fallback is not None and op in lowering.lowerings:
            set_item(lowering.lowerings, op, _lowering(lowering.lowerings[op], fallback), undo)
    # Otherwise code that was cached without this change would be loaded.
    set_attribute(torch.compiler.config, "cache_key_tag", f"{torch.compiler.config.cache_key_tag}+d9m", undo)


def _lowering(original: Op, fallback: Op) -> Op:
    def lower(input: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = kwargs.get("dtype") or input.get_dtype()
        varies = dtype.is_floating_point and input.get_device().type in routing.DEVICES
        return (fallback if varies else original)(input, *args, **kwargs)

    return lower
