"""Start a kernel on the device that holds its tensors."""

from typing import Any

import torch
import triton
import triton.language as tl

ASSERTING = {"debug": True, "sanitize_overflow": False}  # The options that keep a `device_assert`.


def launch(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Run `programs` programs, on the device of the first argument. Only a grid's first axis may be long."""
    device = arguments[0].device
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        kernel[(programs,)](*arguments, **options)
        return
    with torch.cuda.device(device):
        kernel[(programs,)](*arguments, **options)


def blocks(count: int, block: int) -> int:
    return -(-count // block)


@triton.jit
def _add_one(cell: tl.tensor) -> None:
    tl.atomic_add(cell, 1, sem="relaxed")


def try_out(device: torch.device) -> None:
    """Raise if Triton cannot build and start a kernel on `device`."""
    launch(_add_one, 1, torch.zeros(1, dtype=torch.int64, device=device))
