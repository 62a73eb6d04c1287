"""Add floats with integer atomics, whose sum is the same in any order.

A cell is an int64. Its upper 62 bits count units of a power of two, chosen from the largest finite value that may reach
it, so that the sum cannot overflow. Its lowest bit says that +inf has arrived, and the next one -inf. NaN sets both.
"""

import triton
import triton.language as tl
from torch import Tensor

from d9m._ops.torch.triton.launcher import blocks, launch

_BLOCK = 1024


def precision(terms: int) -> int:
    """The bits that each value can keep when a cell may receive `terms` of them."""
    return 60 - terms.bit_length()


@triton.jit
def magnitude(value: tl.tensor) -> tl.tensor:
    """An integer that orders finite float32 values by size. It is 0 for the others."""
    bits = value.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.where(bits < 0x7F800000, bits, 0)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def deposit(cells: tl.tensor, value: tl.tensor, peak: tl.tensor, bits: tl.tensor, live: tl.tensor) -> None:
    """Add values whose `magnitude` is at most `peak`."""
    finite = tl.abs(value) < float("inf")
    units = tl.where(finite, value, 0.0).to(tl.float64) * _power_of_two(bits + 126 - (peak >> 23))
    whole = (units + tl.where(value < 0, -0.5, 0.5)).to(tl.int64)
    tl.atomic_add(cells, whole << 2, live & (whole != 0), sem="relaxed")
    flags = tl.where(value > 0, 1, tl.where(value < 0, 2, 3))
    tl.atomic_or(cells, flags.to(tl.int64), live & ~finite, sem="relaxed")


def withdraw(result: Tensor, cells: Tensor, peaks: Tensor, bits: int, *, clear: bool = False) -> None:
    """Turn cells into floats. Each peak serves an equal run of them."""
    count = result.numel()
    launch(_withdraw, blocks(count, _BLOCK), result, cells, peaks, count, count // len(peaks), bits, clear, _BLOCK)


@triton.jit
def _withdraw(
    result: tl.tensor,
    cells: tl.tensor,
    peaks: tl.tensor,
    count: tl.tensor,
    run: tl.tensor,
    bits: tl.tensor,
    CLEAR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < count
    cell, peak = tl.load(cells + at, live, 0), tl.load(peaks + at // run, live, 0)
    value = ((cell >> 2).to(tl.float64) * _power_of_two((peak >> 23) - 126 - bits)).to(tl.float32)
    value += tl.where((cell & 1) != 0, float("inf"), 0.0) - tl.where((cell & 2) != 0, float("inf"), 0.0)
    tl.store(result + at, value, live)
    if CLEAR:
        tl.store(cells + at, 0, live & (cell != 0))
