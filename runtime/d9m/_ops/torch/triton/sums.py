"""`scatter_sum` in fixed point. A first pass finds the largest value for each cell, so small sums keep their digits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from d9m._ops.torch.triton.fixed_point import deposit, magnitude, precision, withdraw
from d9m._ops.torch.triton.launcher import blocks, launch

_BLOCK = 512


def scatter_sum(values: Tensor, dim: int, index: Tensor, shape: list[int]) -> Tensor:
    values, index = values.contiguous(), index.contiguous().expand(values.shape)
    result = values.new_empty(shape)
    cells = values.new_zeros(result.numel(), dtype=torch.int64)
    peaks = values.new_zeros(result.numel(), dtype=torch.int32)
    steps = [0 if axis == dim else step for axis, step in enumerate(result.stride())]
    bits = precision(values.shape[dim])
    layout = (values.numel(), *values.shape[1:], *index.stride(), *steps, result.stride(dim), shape[dim])
    for measure in (True, False):
        launch(_scatter, blocks(values.numel(), _BLOCK), cells, peaks, values, index, *layout, bits, measure, _BLOCK)
    withdraw(result, cells, peaks, bits)
    return result


@triton.jit
def _scatter(
    cells: tl.tensor,
    peaks: tl.tensor,
    values: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    index_z: tl.tensor,
    index_y: tl.tensor,
    index_x: tl.tensor,
    step_z: tl.tensor,
    step_y: tl.tensor,
    step_x: tl.tensor,
    step: tl.tensor,
    size: tl.tensor,
    bits: tl.tensor,
    MEASURE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    line = at // width
    z, y, x = line // height, line % height, at % width
    place = tl.load(index + z * index_z + y * index_y + x * index_x, at < count, -1)
    live = (place >= 0) & (place < size)
    cell = z * step_z + y * step_y + x * step_x + place.to(tl.int32) * step
    value = tl.load(values + at, live, 0.0).to(tl.float32)
    peak = tl.load(peaks + cell, live, 0)
    if MEASURE:
        # A stale peak is too small, never too large, so the test only spares atomics that would change nothing.
        tl.atomic_max(peaks + cell, magnitude(value), live & (magnitude(value) > peak), sem="relaxed")
    else:
        deposit(cells + cell, value, peak, bits, live)
