"""Which tensors our code serves, and whether Triton does the work."""

import functools
import importlib
import warnings
from types import ModuleType

import torch
from torch import Tensor

# The kernels of other devices are left alone. Tests add the CPU, and turn Triton off to reach the portable paths.
DEVICES = {"cuda"}
USE_TRITON = True

_TRITON_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_TRITON_LIMIT = 2**31 - 2**16  # The kernels index with int32, and the last block runs past the end.


def built_devices() -> set[str]:
    """The dispatch keys of the devices that we serve and this build of torch has."""
    return {device.upper() for device in DEVICES if device != "cuda" or torch.backends.cuda.is_built()}


def triton_kernels(family: str, values: Tensor, *sizes: int) -> ModuleType | None:
    """A module of `triton`, if it can serve `values` and other tensors with `sizes` elements."""
    if not USE_TRITON or values.device.type not in DEVICES or values.dtype not in _TRITON_TYPES:
        return None
    if not all(0 < size < _TRITON_LIMIT for size in (values.numel(), *sizes)):
        return None
    return _load(family, values.device)


@functools.cache
def _load(family: str, device: torch.device) -> ModuleType | None:
    return importlib.import_module(f"d9m._ops.torch.triton.{family}") if _triton_works(device) else None


@functools.cache
def _triton_works(device: torch.device) -> bool:
    try:
        importlib.import_module("d9m._ops.torch.triton.launcher").try_out(device)
    except Exception as error:  # It also needs a C compiler and a recent GPU, and each lack has its own error.
        message = f"d9m cannot use Triton on {device}, so its ops take a slower path and round differently: {error!r}"
        warnings.warn(message, stacklevel=1)
        return False
    return True


def working_type(tensor: Tensor) -> torch.dtype:
    """The type in which to add up elements of `tensor`."""
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return torch.promote_types(tensor.dtype, torch.float32) if inexact else tensor.dtype
