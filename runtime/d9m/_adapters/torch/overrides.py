"""Put our kernels in the place of torch's, for all callers."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decompositions
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from d9m._adapters.torch import checks, dispatcher
from d9m._core.patches import set_item, wrap
from d9m._ops.torch import padding, resampling, routes
from d9m._ops.torch.dropin import PLAIN, Op, is_transformed
from d9m._ops.torch.linear import tracked
from d9m._ops.torch.registry import replacements

_TRACED = (FakeTensor, FunctionalTensor)

# In deterministic mode, `torch.nn.functional` leaves the kernels of these ops for slow indexing. Each has a direct way,
# and the types of tensor that take it. The compiler would decompose `max_pool3d`'s backward pass in any case.
_DETOURS: dict[str, tuple[Op, tuple[type, ...]]] = {
    "_upsample_linear_vec": (resampling.upsample_linear, PLAIN + _TRACED),
    "_replication_pad": (padding.replicate, PLAIN + _TRACED),
    "max_pool3d_with_indices": (torch._C._nn.max_pool3d_with_indices, PLAIN),
}

# The compiler decomposes these before autograd sees them.
_RESIZES = [
    *(f"upsample_{mode}" for mode in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    *(f"{mode}{axes}d" for mode in ("upsample_nearest", "_upsample_nearest_exact") for axes in (1, 2, 3)),
]


def install(_: ModuleType, undo: ExitStack) -> None:
    _override("", undo)
    for name, (direct, types) in _DETOURS.items():
        if hasattr(decompositions, name):
            wrap(decompositions, name, _skipping_to(direct, types), undo)
    wrap(torch._VF, "stft", _framing, undo)
    for name in _RESIZES:
        op = getattr(torch.ops.aten, name).vec
        undo.callback(op._dispatch_cache.clear)
        for key in torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd:
            if decomposed := op.py_kernels.get(key):
                set_item(op.py_kernels, key, functools.partial(_resize, name, decomposed), undo)
        op._dispatch_cache.clear()


def install_torchvision(_: ModuleType, undo: ExitStack) -> None:
    _override("torchvision", undo)
    module = sys.modules.get("torchvision.ops.roi_align")
    if hasattr(module, "is_compile_supported") and sys.modules["torchvision.extension"]._has_ops():
        wrap(module, "is_compile_supported", _keeping_roi_align, undo)


def _override(library: str, undo: ExitStack) -> None:
    devices = routes.built_devices()
    for op, kernel, layouts, cpu_too in replacements():
        if op.rpartition("::")[0] == library:
            for device in devices | {"CPU"} if cpu_too else devices:
                for layout in layouts:
                    dispatcher.override(op, layout + device, kernel, undo)


def _substitutes(device: str) -> bool:
    return device in routes.DEVICES and bool((policy := checks.policy()) and policy.substitute)


def _serves(input: Tensor, types: tuple[type, ...]) -> bool:
    if torch.compiler.is_dynamo_compiling() or type(input) not in types:
        return False
    return (
        (type(input) in PLAIN or not is_transformed()) and input.is_floating_point() and _substitutes(input.device.type)
    )


def _skipping_to(direct: Op, types: tuple[type, ...]) -> Callable[[Op], Op]:
    def around(detour: Op) -> Op:
        def choose(input: Tensor, *args: Any, **kwargs: Any) -> Any:
            return (direct if _serves(input, types) else detour)(input, *args, **kwargs)

        return choose

    return around


def _framing(stft: Op) -> Op:
    """`torch.stft` calls this once it has padded. In deterministic mode, the gradient of its frames takes a sort."""

    def framed(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        ours = len(args) == 8 and not kwargs and _serves(input, PLAIN) and not is_transformed()
        result = padding.framed_stft(stft, input, *args) if ours else NotImplemented
        return stft(input, *args, **kwargs) if result is NotImplemented else result

    return framed


def _resize(name: str, decomposed: Op, input: Tensor, *options: Any) -> Tensor:
    if _serves(input, (FunctionalTensor,)) and tracked(input):
        return resampling.compiled(name, decomposed, input, *options)
    return decomposed(input, *options)


def _keeping_roi_align(is_compile_supported: Callable[[str], bool]) -> Callable[[str], bool]:
    """In deterministic mode `roi_align` asks this, and then compiles a version in Python that needs far more memory."""

    def takes_detour(device: str) -> bool:
        return not _substitutes(device) and is_compile_supported(device)

    vars(takes_detour)["_dynamo_marked_constant"] = True  # As `torch.compiler.assume_constant_result` marks it.
    return takes_detour
