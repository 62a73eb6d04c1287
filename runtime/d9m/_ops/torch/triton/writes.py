"""Of the writes to one cell, make only the last."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from d9m._ops.torch.triton.launcher import ASSERTING, blocks, launch

_BLOCK = 1024


def write_last(cells: Tensor, index: Tensor, values: Tensor, unpool: bool) -> None:
    """Each row of `index` names cells in its own row of `cells`.

    To `unpool` is to clear the other cells. Otherwise they are kept, and a negative index counts from the end.
    """
    last, count, size = torch.zeros_like(cells, dtype=torch.int32), index.numel(), cells.numel()
    launch(
        _claim, blocks(count, _BLOCK), last, index, count, index.shape[1], cells.shape[1], unpool, _BLOCK, **ASSERTING
    )
    launch(_write, blocks(size, _BLOCK), cells, last, values, size, unpool, _BLOCK)
    torch.autograd.graph.increment_version(cells)  # Autograd cannot see a kernel's writes.


@triton.jit
def _claim(
    last: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    run: tl.tensor,
    size: tl.tensor,
    UNPOOL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    cell = tl.load(index + at, at < count, 0)
    if not UNPOOL:
        cell = tl.where(cell < 0, cell + size, cell)
    inside = (cell >= 0) & (cell < size)
    tl.device_assert(inside, "an index is out of range")
    tl.atomic_max(last + at // run * size + cell, at + 1, inside & (at < count), sem="relaxed")


@triton.jit
def _write(
    cells: tl.tensor, last: tl.tensor, values: tl.tensor, size: tl.tensor, UNPOOL: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    writer = tl.load(last + at, at < size, 0)
    tl.store(cells + at, tl.load(values + writer - 1, writer > 0, 0.0), at < size if UNPOOL else writer > 0)
