"""`scatter_sum` in fixed point."""

import triton
import triton.language as tl
from torch import Tensor

from d9m._ops.torch.triton.fixed_point import deposit, passes
from d9m._ops.torch.triton.launcher import ASSERTING, blocks, launch

_BLOCK = 512


def scatter_sum(values: Tensor, dim: int, index: Tensor, shape: list[int], checked: bool = False) -> Tensor:
    """If `checked`, a negative index counts from the end, and one that is out of range stops the program."""
    values, index = values.contiguous(), index.contiguous().expand(values.shape)
    result = values.new_empty(shape)
    steps = [0 if axis == dim else step for axis, step in enumerate(result.stride())]
    layout = (values.numel(), *values.shape[1:], *index.stride(), *steps, result.stride(dim), shape[dim])
    options = ASSERTING if checked else {}
    for _, sums in passes([result], values.shape[dim]):
        launch(_scatter, blocks(values.numel(), _BLOCK), *sums, values, index, *layout, checked, _BLOCK, **options)
    return result


@triton.jit(do_not_specialize=["bits", "measure"])
def _scatter(
    cells: tl.tensor,
    peaks: tl.tensor,
    bits: tl.tensor,
    measure: tl.tensor,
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
    CHECKED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    line = at // width
    z, y, x = line // height, line % height, at % width
    place = tl.load(index + z * index_z + y * index_y + x * index_x, at < count, 0)
    if CHECKED:
        place = tl.where(place < 0, place + size, place)
        tl.device_assert((place >= 0) & (place < size), "an index is out of range")
    live = (at < count) & (place >= 0) & (place < size)
    cell = z * step_z + y * step_y + x * step_x + place.to(tl.int32) * step
    deposit(cells, peaks, bits, measure, cell, tl.load(values + at, live, 0.0).to(tl.float32), live)
