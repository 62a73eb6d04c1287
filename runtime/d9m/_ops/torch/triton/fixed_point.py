"""Add floats with integer atomics, whose sum is the same in any order.

A first pass finds the largest finite term of each cell, so a small sum keeps its digits beside a large one. A cell is
an int64. Its upper 62 bits count units of a power of two, chosen from that term so that the sum cannot overflow. Its
lowest bit says that +inf has arrived, and the next one -inf. NaN sets both.
"""

from collections.abc import Iterator, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from d9m._ops.torch.triton.launcher import blocks, launch

_BLOCK = 1024


def passes(results: Sequence[Tensor], terms: int) -> Iterator[tuple[int, tuple[Tensor, Tensor, int, int]]]:
    """Fill each of `results` in turn with sums of at most `terms` terms. None may be larger than the first.

    Each step gives the number of a result and the first arguments of `deposit`. The caller deposits all its terms.
    """
    count, bits = results[0].numel(), 60 - terms.bit_length()
    cells = results[0].new_zeros(count + blocks(count, 2), dtype=torch.int64)
    peaks = cells[count:].view(torch.int32)
    for part, result in enumerate(results):
        yield part, (cells, peaks, bits, 1)
        yield part, (cells, peaks, bits, 0)
        count = result.numel()
        launch(_withdraw, blocks(count, _BLOCK), result, cells, peaks, count, bits, part + 1 < len(results), _BLOCK)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def deposit(
    cells: tl.tensor,
    peaks: tl.tensor,
    bits: tl.tensor,
    measure: tl.tensor,
    at: tl.tensor,
    value: tl.tensor,
    live: tl.tensor,
) -> None:
    """Both passes run the same machine code, so that they round a term alike."""
    exponent, peak = (value.to(tl.int32, bitcast=True) >> 23) & 0xFF, tl.load(peaks + at, live, 0)
    finite = exponent < 0xFF
    if measure != 0:
        # A stale peak is too small, never too large, so the test only spares atomics that would change nothing.
        tl.atomic_max(peaks + at, exponent, live & finite & (exponent > peak), sem="relaxed")
    else:
        units = tl.where(live & finite, value, 0.0).to(tl.float64) * _power_of_two(bits + 126 - peak)
        whole = (units + tl.where(value < 0, -0.5, 0.5)).to(tl.int64)
        tl.atomic_add(cells + at, whole << 2, whole != 0, sem="relaxed")
        flags = tl.where(value > 0, 1, tl.where(value < 0, 2, 3))
        tl.atomic_or(cells + at, flags.to(tl.int64), live & ~finite, sem="relaxed")


@triton.jit(do_not_specialize=["bits"])
def _withdraw(
    result: tl.tensor,
    cells: tl.tensor,
    peaks: tl.tensor,
    count: tl.tensor,
    bits: tl.tensor,
    CLEAR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < count
    cell, peak = tl.load(cells + at, live, 0), tl.load(peaks + at, live, 0)
    value = ((cell >> 2).to(tl.float64) * _power_of_two(peak - 126 - bits)).to(tl.float32)
    value += tl.where((cell & 1) != 0, float("inf"), 0.0) - tl.where((cell & 2) != 0, float("inf"), 0.0)
    tl.store(result + at, value, live)
    if CLEAR:
        # Threads that hold copies of one element must all have read it.
        tl.debug_barrier()
        tl.store(cells + at, 0, live & (cell != 0))
        tl.store(peaks + at, 0, live & (peak != 0))
