"""Each input cell walks its taps along up to three axes, and adds up what it finds."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from d9m._ops.torch.taps import AVERAGES
from d9m._ops.torch.triton.launcher import blocks, launch
from d9m._ops.torch.triton.taps import Table, tabulate

__all__ = ["spread", "tabulate"]

_BLOCK = 512
_FUSED_TAPS = 64  # With more taps per cell than this, there is less to read in one pass per axis.


def spread(result: Tensor, grad: Tensor, chosen: Tensor | None, kind: str, table: Table, channels_last: bool) -> None:
    axes = len(table.rows)

    def arrange(tensor: Tensor) -> Tensor:
        """Give it the shape (batch, *axes, channels), with the elements in that order."""
        return (tensor.movedim(1, -1) if channels_last else tensor.reshape(-1, *tensor.shape[-axes:], 1)).contiguous()

    result, grad = arrange(result), arrange(grad)
    if table.taps <= _FUSED_TAPS:
        _run(result, grad, None if chosen is None else arrange(chosen), kind, table.rows, table.width)
        return
    for axis, row in enumerate(table.rows.split(1), 1):  # The outermost goes first: it has the most reads, contiguous.
        shape = (*result.shape[: axis + 1], *grad.shape[axis + 1 :])
        target = result if axis == axes else grad.new_empty(shape, dtype=torch.float32)
        before = math.prod(shape[:axis])
        source = grad.view(before, grad.shape[axis], -1)
        _run(target.view(before, shape[axis], -1), source, None, kind, row, table.width)
        grad = target


def _run(result: Tensor, grad: Tensor, chosen: Tensor | None, kind: str, rows: Tensor, places: int) -> None:
    missing = [1] * (3 - len(rows))
    launch(
        _spread,
        blocks(result.numel(), _BLOCK),
        result,
        grad,
        chosen,
        rows,
        rows.shape[1],
        places,
        result.numel(),
        *missing,
        *result.shape[1:],
        *missing,
        *grad.shape[1:-1],
        AXES=len(rows),
        REFLECT=kind == "reflect",
        AVERAGES=kind in AVERAGES,
        BLOCK=_BLOCK,
    )


@triton.jit
def _span(row: tl.tensor, size: tl.tensor, at: tl.tensor, live: tl.tensor, USED: tl.constexpr) -> tl.tuple:
    """Where each cell's taps begin, how many it has, and the most that a cell of this block has."""
    if USED:
        first = tl.load(row + at, live, 0)
        count = tl.load(row + size + at, live, 0) - first
        return first, count, tl.max(count)
    else:
        return at, at + 1, 1


@triton.jit
def _tap(
    entries: tl.tensor, places: tl.tensor, tap: tl.tensor, live: tl.tensor, USED: tl.constexpr, REFLECT: tl.constexpr
) -> tl.tuple:
    """An output and its weight."""
    if not USED:
        return 0, 1.0
    elif REFLECT:
        return tl.load(entries + tap, live, 0), 1.0
    else:
        weight = tl.load(entries + tap.to(tl.int64) * places, live, 0).to(tl.float32, bitcast=True)
        return tap, tl.where(live, weight, 1.0)


@triton.jit(do_not_specialize=["length", "places"])
def _spread(
    result: tl.tensor,
    grad: tl.tensor,
    chosen: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    places: tl.tensor,
    cells: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    grad_depth: tl.tensor,
    grad_height: tl.tensor,
    grad_width: tl.tensor,
    AXES: tl.constexpr,
    REFLECT: tl.constexpr,
    AVERAGES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = cell < cells
    pixel = cell // channels
    line = pixel // width
    plane = line // height
    batch = plane // depth
    z, y, x = plane - batch * depth, line - plane * height, pixel - line * width
    row_y, row_x = rows + (AXES - 2) * length, rows + (AXES - 1) * length
    first_z, count_z, most_z = _span(rows, depth, z, live, AXES > 2)
    first_y, count_y, most_y = _span(row_y, height, y, live, AXES > 1)
    first_x, count_x, most_x = _span(row_x, width, x, live, True)
    entries_z = rows + 2 * depth + z % places
    entries_y, entries_x = row_y + 2 * height + y % places, row_x + 2 * width + x % places

    total = tl.zeros([BLOCK], tl.float32)
    for i in range(most_z):
        live_z = live & (i < count_z)
        output_z, weight_z = _tap(entries_z, places, first_z + i, live_z, AXES > 2, REFLECT)
        for j in range(most_y):
            live_y = live_z & (j < count_y)
            output_y, weight_y = _tap(entries_y, places, first_y + j, live_y, AXES > 1, REFLECT)
            row = ((batch * grad_depth + output_z) * grad_height + output_y) * grad_width
            for k in range(most_x):
                live_x = live_y & (k < count_x)
                output_x, weight_x = _tap(entries_x, places, first_x + k, live_x, True, REFLECT)
                at = (row + output_x) * channels + (cell - pixel * channels)
                if chosen is not None:
                    mine = tl.load(chosen + at, live_x, -1) == (z * height + y) * width + x
                    total += tl.load(grad + at, mine, 0.0).to(tl.float32)
                else:
                    value, weight = tl.load(grad + at, live_x, 0.0).to(tl.float32), weight_z * weight_y * weight_x
                    total += tl.div_rn(value, weight) if AVERAGES else value * weight
    tl.store(result + cell, total, live)
