"""A CSR matrix times a dense one. Each program sums part of one row."""

import triton
import triton.language as tl
from torch import Tensor

from d9m._ops.torch.triton.launcher import blocks, launch


def sum_rows(starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    rows, (height, width) = len(starts) - 1, dense.shape
    result = dense.new_empty(rows, width)
    across = min(1 << (width - 1).bit_length(), 128)
    parts, down = blocks(width, across), max(128 // across, 8)
    launch(
        _sum_row, rows * parts, result, starts, columns, values, dense, height, width, parts, down, across, num_warps=1
    )
    return result


@triton.jit
def _sum_row(
    result: tl.tensor,
    starts: tl.tensor,
    columns: tl.tensor,
    values: tl.tensor,
    dense: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    parts: tl.tensor,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    row = tl.program_id(0) // parts
    x = tl.program_id(0) % parts * ACROSS + tl.arange(0, ACROSS)
    end = tl.load(starts + row + 1)
    total = tl.zeros([DOWN, ACROSS], tl.float32)
    for first in range(tl.load(starts + row), end, DOWN):
        entry = first + tl.arange(0, DOWN)
        column = tl.load(columns + entry, entry < end, -1)[:, None]
        live = (column >= 0) & (column < height) & (x < width)[None, :]
        value = tl.load(values + entry, entry < end, 0.0).to(tl.float32)[:, None]
        total += value * tl.load(dense + column * width + x[None, :], live, 0.0).to(tl.float32)
    tl.store(result + row * width + x, tl.sum(total, 0), x < width)
