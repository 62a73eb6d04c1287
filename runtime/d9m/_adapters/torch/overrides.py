"""Put our kernels in the place of torch's, for all callers."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions

from d9m._adapters.torch import checks, dispatcher
from d9m._core.patches import wrap
from d9m._ops.torch import functions, padding, resampling, routes  # noqa: F401  It lists the kernels, as `nn` does.
from d9m._ops.torch.dropin import Op
from d9m._ops.torch.registry import REPLACEMENTS
from d9m.torch import nn  # noqa: F401  It imports the other families, which list their kernels.

# In deterministic mode, `torch.nn.functional` leaves the kernels of these ops for slow indexing.
_DETOURS: dict[str, Op] = {
    "_upsample_linear_vec": resampling.upsample_linear,
    "_replication_pad": padding.replicate,
    "max_pool3d_with_indices": torch._C._nn.max_pool3d_with_indices,
}


def install(undo: ExitStack) -> None:
    devices = routes.built_devices()
    for op, kernel, layouts, cpu_too in REPLACEMENTS:
        for device in devices | {"CPU"} if cpu_too else devices:
            for layout in layouts:
                dispatcher.override(op, layout + device, kernel, undo)
    for name, direct in _DETOURS.items():
        if hasattr(decompositions, name):
            wrap(decompositions, name, _skipping_to(direct), undo)


def _skipping_to(direct: Op) -> Callable[[Op], Op]:
    def around(detour: Op) -> Op:
        def choose(input: Tensor, *args: Any, **kwargs: Any) -> Any:
            # The compiler keeps the detour: it would turn the direct op's backward pass into its own kernel.
            eager = not torch.compiler.is_compiling() and type(input) in (Tensor, torch.nn.Parameter)
            if eager and input.device.type in routes.DEVICES and input.is_floating_point():
                if (policy := checks.policy()) and policy.substitute:
                    return direct(input, *args, **kwargs)
            return detour(input, *args, **kwargs)

        return choose

    return around
