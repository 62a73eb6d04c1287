"""Each input cell walks its taps along up to three axes, and adds up what it finds."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from d9m._ops.torch.taps import Taps
from d9m._ops.torch.triton.launcher import blocks, launch

_BLOCK = 512
_FUSED_TAPS = 64  # With more taps per cell than this, there is less to read in one pass per axis.


def spread(
    result: Tensor, grad: Tensor, chosen: Tensor | None, tables: list[Taps], averages: bool, channels_last: bool
) -> None:
    axes = len(tables)

    def arrange(tensor: Tensor) -> Tensor:
        """Give it the shape (batch, *axes, channels), with the elements in that order."""
        return (tensor.movedim(1, -1) if channels_last else tensor.reshape(-1, *tensor.shape[-axes:], 1)).contiguous()

    result, grad = arrange(result), arrange(grad)
    taps = math.prod(max(len(table.outputs) / (len(table.starts) - 1), 1) for table in tables)
    if chosen is not None or averages or taps <= _FUSED_TAPS:
        _run(result, grad, None if chosen is None else arrange(chosen), tables, averages)
        return
    for axis, table in enumerate(tables, 1):  # The outermost goes first: its reads are the most, and contiguous.
        shape = (*result.shape[: axis + 1], *grad.shape[axis + 1 :])
        target = result if axis == axes else grad.new_empty(shape, dtype=torch.float32)
        before = math.prod(shape[:axis])
        _run(target.view(before, shape[axis], -1), grad.view(before, grad.shape[axis], -1), None, [table], False)
        grad = target


def _run(result: Tensor, grad: Tensor, chosen: Tensor | None, tables: list[Taps], averages: bool) -> None:
    missing = 3 - len(tables)
    launch(
        _spread,
        blocks(result.numel(), _BLOCK),
        result,
        grad,
        grad if chosen is None else chosen,
        *[part for table in [tables[0]] * missing + tables for part in table],
        result.numel(),
        *[1] * missing,
        *result.shape[1:],
        *[1] * missing,
        *grad.shape[1:-1],
        AXES=len(tables),
        CHOSEN=chosen is not None,
        AVERAGES=averages,
        BLOCK=_BLOCK,
    )


@triton.jit
def _span(starts: tl.tensor, at: tl.tensor, live: tl.tensor, USED: tl.constexpr) -> tl.tuple:
    """Where each cell's taps begin, how many it has, and the most that a cell of this block has."""
    if USED:
        first = tl.load(starts + at, live, 0)
        count = tl.load(starts + at + 1, live, 0) - first
        return first, count, tl.max(count)
    else:
        return at, at + 1, 1


@triton.jit
def _tap(
    outputs: tl.tensor,
    weights: tl.tensor,
    entry: tl.tensor,
    live: tl.tensor,
    USED: tl.constexpr,
    AVERAGES: tl.constexpr,
) -> tl.tuple:
    if USED:
        output = tl.load(outputs + entry, live, 0)
        return output, tl.load(weights + (output if AVERAGES else entry), live, 1.0)
    else:
        return 0, 1.0


@triton.jit
def _spread(
    result: tl.tensor,
    grad: tl.tensor,
    chosen: tl.tensor,
    starts_z: tl.tensor,
    outputs_z: tl.tensor,
    weights_z: tl.tensor,
    starts_y: tl.tensor,
    outputs_y: tl.tensor,
    weights_y: tl.tensor,
    starts_x: tl.tensor,
    outputs_x: tl.tensor,
    weights_x: tl.tensor,
    cells: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    grad_depth: tl.tensor,
    grad_height: tl.tensor,
    grad_width: tl.tensor,
    AXES: tl.constexpr,
    CHOSEN: tl.constexpr,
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
    first_z, count_z, most_z = _span(starts_z, z, live, AXES > 2)
    first_y, count_y, most_y = _span(starts_y, y, live, AXES > 1)
    first_x, count_x, most_x = _span(starts_x, x, live, True)

    total = tl.zeros([BLOCK], tl.float32)
    for i in range(most_z):
        live_z = live & (i < count_z)
        output_z, weight_z = _tap(outputs_z, weights_z, first_z + i, live_z, AXES > 2, AVERAGES)
        for j in range(most_y):
            live_y = live_z & (j < count_y)
            output_y, weight_y = _tap(outputs_y, weights_y, first_y + j, live_y, AXES > 1, AVERAGES)
            row = ((batch * grad_depth + output_z) * grad_height + output_y) * grad_width
            for k in range(most_x):
                live_x = live_y & (k < count_x)
                output_x, weight_x = _tap(outputs_x, weights_x, first_x + k, live_x, True, AVERAGES)
                at = (row + output_x) * channels + (cell - pixel * channels)
                if CHOSEN:
                    mine = tl.load(chosen + at, live_x, -1) == (z * height + y) * width + x
                    total += tl.load(grad + at, mine, 0.0).to(tl.float32)
                else:
                    value, weight = tl.load(grad + at, live_x, 0.0).to(tl.float32), weight_z * weight_y * weight_x
                    total += tl.div_rn(value, weight) if AVERAGES else value * weight
    tl.store(result + cell, total, live)
