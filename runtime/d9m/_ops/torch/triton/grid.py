"""The gradients of `grid_sample`. A tile has a row for each corner and a column for each point."""

import math

import triton
import triton.language as tl
from torch import Tensor

from d9m._ops.torch.triton.fixed_point import deposit, passes
from d9m._ops.torch.triton.launcher import blocks, launch

_TILE = 1024
_SCRATCH = 2**22  # Above this many cells, the sums are made a quarter at a time.


def _geometry(input: Tensor, side: int, padding: int, align: bool) -> tuple[tuple[int, ...], dict[str, int]]:
    axes = input.dim() - 2
    sizes = (input.shape[1], *[1] * (3 - axes), *input.shape[2:])
    options = {"AXES": axes, "CUBIC": side == 4, "PADDING": padding, "ALIGN": align}
    return sizes, {**options, "CORNERS": side**axes, "BLOCK": _TILE // side**axes}


def input_gradient(result: Tensor, grad: Tensor, grid: Tensor, side: int, padding: int, align: bool) -> None:
    """A point reads `side` cells along each axis. If that is one, `grid` holds the cell's number, or -1."""
    sizes, options = _geometry(result, side, padding, align)
    planes, area, points = math.prod(result.shape[:2]), math.prod(result.shape[2:]), math.prod(grad.shape[2:])
    share, parts = max(blocks(planes, 4), _SCRATCH // area), blocks(points, options["BLOCK"])
    results = result.view(planes, area).split(share)
    for part, sums in passes(results, points * options["CORNERS"]):
        launch(_splat, len(results[part]) * parts, *sums, grad, grid, part * share, points, parts, *sizes, **options)


def grid_gradient(
    result: Tensor, grad: Tensor, input: Tensor, grid: Tensor, side: int, padding: int, align: bool
) -> None:
    sizes, options = _geometry(input, side, padding, align)
    points = math.prod(grad.shape[2:])
    parts = blocks(points, options["BLOCK"])
    launch(_slopes, len(grad) * parts, result, grad, input, grid, points, parts, *sizes, **options)


@triton.jit
def _confine(position: tl.tensor, size: tl.tensor, PADDING: tl.constexpr, ALIGN: tl.constexpr) -> tl.tuple:
    """Apply the padding mode: zeros, border or reflection. Return the new position and its derivative by the old."""
    turn = tl.full(position.shape, 1.0, tl.float32)
    if PADDING == 2:
        low = 0.0 if ALIGN else -0.5
        span = tl.maximum(size - 1.0 if ALIGN else size + 0.0, 1.0)
        distance = tl.abs(position - low)
        flips = tl.floor(tl.div_rn(distance, span))
        back = flips - 2 * tl.floor(flips * 0.5) == 1
        turn = tl.where((position < low) != back, -turn, turn)
        rest = distance - flips * span
        position = tl.where(back, span - rest, rest) + low
    if PADDING != 0:
        turn = tl.where((position > 0) & (position < size - 1), turn, 0.0)
        position = tl.where(position > 0, tl.minimum(position, size - 1.0), 0.0)
    return position, turn


@triton.jit
def _axis(
    at: tl.tensor,
    live: tl.tensor,
    size: tl.tensor,
    step: tl.tensor,
    CUBIC: tl.constexpr,
    PADDING: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tuple:
    """For one axis: the index that each corner reads, whether that is inside, its weight, and the weight's slope."""
    scale = (size - 1) * 0.5 if ALIGN else size * 0.5
    position = (tl.load(at, live, 0.0).to(tl.float32)[None, :] + 1) * scale - (0.0 if ALIGN else 0.5)
    if CUBIC:
        step -= 1
    else:
        position, turn = _confine(position, size, PADDING, ALIGN)
        position = tl.where(tl.abs(position) < 2147483648.0, position, -100.0)
    first = tl.floor(position)
    side = tl.where(step <= 0, 1.0, -1.0)
    index, distance = first + step, side * (position - first - step)
    if CUBIC:
        near = distance <= 1
        weight = tl.where(
            near,
            (1.25 * distance - 2.25) * distance * distance + 1,
            (((distance - 5) * distance + 8) * distance - 4) * -0.75,
        )
        slope = tl.where(near, (3.75 * distance - 4.5) * distance, ((3 * distance - 10) * distance + 8) * -0.75)
        index, _ = _confine(index, size, PADDING, ALIGN)
    else:
        weight, slope = 1 - distance, -turn
    inside = live[None, :] & (index >= 0) & (index < size)
    return tl.where(inside, index, 0.0).to(tl.int32), inside, weight, slope * side * scale


@triton.jit
def _corners(
    at: tl.tensor,
    live: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    AXES: tl.constexpr,
    CUBIC: tl.constexpr,
    PADDING: tl.constexpr,
    ALIGN: tl.constexpr,
    CORNERS: tl.constexpr,
) -> tl.tuple:
    """The cell that each corner reads, whether that is inside, its weight, and the weight's slopes by x, y and z."""
    corner = tl.arange(0, CORNERS)[:, None]
    side: tl.constexpr = 4 if CUBIC else 2
    x, inside_x, weight_x, slope_x = _axis(at, live, width, corner % side, CUBIC, PADDING, ALIGN)
    y, inside_y, weight_y, slope_y = _axis(at + 1, live, height, corner // side % side, CUBIC, PADDING, ALIGN)
    cell, inside, weight = y * width + x, inside_x & inside_y, weight_x * weight_y
    by_x, by_y = slope_x * weight_y, weight_x * slope_y
    if AXES == 3:
        z, inside_z, weight_z, slope_z = _axis(at + 2, live, depth, corner // 4, CUBIC, PADDING, ALIGN)
        cell += z * height * width
        return cell, inside & inside_z, weight * weight_z, by_x * weight_z, by_y * weight_z, weight * slope_z
    else:
        return cell, inside, weight, by_x, by_y, 0.0


@triton.jit(do_not_specialize=["bits", "measure", "first"])
def _splat(
    cells: tl.tensor,
    peaks: tl.tensor,
    bits: tl.tensor,
    measure: tl.tensor,
    grad: tl.tensor,
    grid: tl.tensor,
    first: tl.tensor,
    points: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    AXES: tl.constexpr,
    CUBIC: tl.constexpr,
    PADDING: tl.constexpr,
    ALIGN: tl.constexpr,
    CORNERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    plane = first + tl.program_id(0) // parts
    point = tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK)
    live = point < points
    if CORNERS == 1:
        cell = tl.load(grid + plane // channels * points + point, live, -1)[None, :]
        inside, weight = cell >= 0, 1.0
    else:
        at = grid + (plane // channels * points + point) * AXES
        cell, inside, weight, _, _, _ = _corners(at, live, depth, height, width, AXES, CUBIC, PADDING, ALIGN, CORNERS)
    value = tl.load(grad + plane * points + point, live, 0.0).to(tl.float32)[None, :] * weight
    deposit(cells, peaks, bits, measure, (plane - first) * depth * height * width + cell, value, inside)


@triton.jit
def _slopes(
    result: tl.tensor,
    grad: tl.tensor,
    input: tl.tensor,
    grid: tl.tensor,
    points: tl.tensor,
    parts: tl.tensor,
    channels: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    AXES: tl.constexpr,
    CUBIC: tl.constexpr,
    PADDING: tl.constexpr,
    ALIGN: tl.constexpr,
    CORNERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    batch = tl.program_id(0) // parts
    point = tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK)
    live = point < points
    at = (batch * points + point) * AXES
    cell, inside, _, by_x, by_y, by_z = _corners(
        grid + at, live, depth, height, width, AXES, CUBIC, PADDING, ALIGN, CORNERS
    )
    overlap = tl.zeros([CORNERS, BLOCK], tl.float32)
    for plane in range(batch * channels, (batch + 1) * channels):
        value = tl.load(grad + plane * points + point, live, 0.0).to(tl.float32)[None, :]
        overlap += value * tl.load(input + plane * depth * height * width + cell, inside, 0.0).to(tl.float32)
    overlap = tl.where(inside, overlap, 0.0)
    tl.store(result + at, tl.sum(overlap * by_x, 0), live)
    tl.store(result + at + 1, tl.sum(overlap * by_y, 0), live)
    if AXES == 3:
        tl.store(result + at + 2, tl.sum(overlap * by_z, 0), live)
