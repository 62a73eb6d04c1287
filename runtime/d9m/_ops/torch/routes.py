"""Which tensors our code serves, and whether Triton does the work."""

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

# The kernels of other devices are left alone. Tests add the CPU, and turn Triton off to reach the portable paths.
DEVICES = {"cuda"}
USE_TRITON = True

_TRITON_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_TRITON_LIMIT = 2**31 - 2**16  # The kernels index with int32, and the last block runs past the end.

_trusted: dict[tuple[str, torch.device], ModuleType | None] = {}


class _Trial(threading.local):
    name = ""  # The kernel that this thread is proving.


trial = _Trial()


def built_devices() -> set[str]:
    """The dispatch keys of the devices that we serve and this build of torch has."""
    return {device.upper() for device in DEVICES if device != "cuda" or torch.backends.cuda.is_built()}


def triton_kernels(name: str, values: Tensor, *sizes: int) -> ModuleType | None:
    """A module of `triton`, if it can serve `values` and other tensors with `sizes` elements.

    `name` is that of a proof, and begins with the module's.
    """
    device = values.device
    if trial.name:
        return _module(name) if name == trial.name else None
    if not USE_TRITON or device.type not in DEVICES or values.dtype not in _TRITON_TYPES:
        return None
    if not all(0 < size < _TRITON_LIMIT for size in (values.numel(), *sizes)):
        return None
    if (name, device) not in _trusted:
        # A capture cannot hold a proof. A verdict on disk must not count either, or a second run would round otherwise.
        if _is_capturing(device):
            return None
        _trusted[name, device] = _module(name) if _triton_works(device) and _is_proven(name, device) else None
    return _trusted[name, device]


@contextlib.contextmanager
def on_trial(name: str) -> Iterator[None]:
    trial.name = name
    try:
        yield
    finally:
        trial.name = ""


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"d9m._ops.torch.triton.{name.partition('.')[0]}")


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return bool(torch.cuda.is_current_stream_capturing())


def _is_proven(name: str, device: torch.device) -> bool:
    if fault := importlib.import_module("d9m._ops.torch.proofs").fault(name, device):
        what = f"d9m's Triton kernel `{name}` failed its test on {device}"
        warnings.warn(f"{what}, so its ops take a slower path and round differently: {fault}", stacklevel=1)
    return not fault


@functools.cache
def _triton_works(device: torch.device) -> bool:
    try:
        _module("launcher").try_out(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # It also needs a C compiler and a recent GPU, and each lack has its own error.
        message = f"d9m cannot use Triton on {device}, so its ops take a slower path and round differently: {error!r}"
        warnings.warn(message, stacklevel=1)
        return False
    return True


def working_type(tensor: Tensor) -> torch.dtype:
    """The type in which to add up elements of `tensor`."""
    inexact = tensor.is_floating_point() or tensor.is_complex()
    return torch.promote_types(tensor.dtype, torch.float32) if inexact else tensor.dtype
