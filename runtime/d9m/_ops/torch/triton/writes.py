"""Of the writes to one cell, make only the last."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from d9m._ops.torch.triton.launcher import blocks, launch

_BLOCK = 1024


def write_last(cells: Tensor, index: Tensor, values: Tensor) -> None:
    last = torch.zeros_like(cells, dtype=torch.int32)
    for claim in (True, False):
        launch(_write, blocks(len(index), _BLOCK), cells, last, index, values, len(index), len(cells), claim, _BLOCK)
    torch.autograd.graph.increment_version(cells)  # Autograd cannot see a kernel's writes.


@triton.jit
def _write(
    cells: tl.tensor,
    last: tl.tensor,
    index: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    CLAIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    cell = tl.load(index + at, at < count, -1)
    live = (cell >= 0) & (cell < size)
    if CLAIM:
        tl.atomic_max(last + cell, at, live, sem="relaxed")
    else:
        live &= tl.load(last + cell, live, -1) == at
        tl.store(cells + cell, tl.load(values + at, live), live)
