"""The tables of `taps`, for all axes in one launch.

A row of the table serves one axis. It holds the first output of each input position, then the end of its outputs, then
`width` weights for each output. An output reads a run of positions, so position `i` can keep its weight in place
`i % width`. Reflection reads no runs: its entries are outputs in place of weights.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from d9m._ops.torch.taps import Axis, step
from d9m._ops.torch.triton.launcher import blocks, launch

_BLOCK = 128
_RADII = {"linear": 1, "cubic": 2, "smooth linear": 1, "smooth cubic": 2}


class Table(NamedTuple):
    rows: torch.Tensor
    width: int
    taps: float  # How many outputs feed a cell, on average.


def tabulate(kind: str, axes: tuple[Axis, ...], device: torch.device) -> Table:
    radius, parameters, widths = _RADII.get(kind, 0), [], []
    for size, count, given in axes:
        if radius:
            stride = step(size, count, *given)
            given = (given[0], stride)
            widths.append(2 * math.ceil(radius * max(stride, 1.0)) + 1 if "smooth" in kind else 2 * radius)
        parameters.append((*map(float, given), *[0.0] * (5 - len(given))))
    width = max(widths) + 1 if radius else 1  # One place is spare, as the ends of a run may round differently.
    sizes, counts, _ = zip(*axes, strict=True)
    length = 2 * max(sizes) + (3 * max(sizes) if kind == "reflect" else width * max(counts))
    rows = torch.empty(len(axes), length, dtype=torch.int32, device=device)
    launch(
        _tabulate,
        len(axes) * blocks(max(sizes), _BLOCK),
        rows,
        length,
        width,
        *(*sizes, 0, 0)[:3],
        *(*counts, 0, 0)[:3],
        tuple(parameters),
        AXES=len(axes),
        KIND="smooth" if "smooth" in kind else "resize" if radius else kind,
        RADIUS=radius,
        BLOCK=_BLOCK,
    )
    taps = math.prod(max(each * axis.outputs / axis.size, 1) for each, axis in zip(widths, axes, strict=False))
    return Table(rows, width, taps)


@triton.jit
def _filter(distance: tl.tensor, RADIUS: tl.constexpr, A: tl.constexpr) -> tl.tensor:
    if RADIUS == 1:
        return tl.maximum(1 - distance, 0.0)
    else:
        near = ((A + 2) * distance - (A + 3)) * distance * distance + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * A
        return tl.where(distance <= 1, near, tl.where(distance < 2, far, 0.0))


@triton.jit
def _clamp(position: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(position, 0), size - 1)


@triton.jit
def _source(output: tl.tensor, given: tl.tuple, RADIUS: tl.constexpr) -> tl.tensor:
    source = tl.where(given[0] != 0, output * given[1], (output + 0.5) * given[1] - 0.5)
    return tl.maximum(source, 0.0) if RADIUS == 1 else source


@triton.jit
def _window(
    output: tl.tensor, size: tl.tensor, count: tl.tensor, given: tl.tuple, KIND: tl.constexpr, RADIUS: tl.constexpr
) -> tl.tuple:
    """The first position that an output may read, and the end of them. Neither falls as the output rises."""
    if KIND == "adaptive":
        scaled = output.to(tl.int64) * size
        first, end = (scaled // count).to(tl.int32), ((scaled + size + count - 1) // count).to(tl.int32)
    elif KIND == "average" or KIND == "dilated":
        kernel, pad = tl.cast(given[0], tl.int32), tl.cast(given[2], tl.int32)
        first = output * tl.cast(given[1], tl.int32) - pad
        dilation = tl.cast(given[3], tl.int32) if KIND == "dilated" else 1
        end = tl.minimum(first + (kernel - 1) * dilation + 1, size + pad)
    elif KIND == "fractional":
        room, slack = size - given[0], 0.01 + size * 0.000001
        start = tl.where(count > 1, output * (room / tl.maximum(count - 1.0, 1.0)), room)
        first, end = tl.floor(start - slack).to(tl.int32), (tl.ceil(start + slack) + given[0]).to(tl.int32)
    elif KIND == "replicate":
        first = _clamp(output - tl.cast(given[0], tl.int32), size)
        end = first + 1
    elif KIND == "resize":
        below = tl.floor(_source(output, given, RADIUS)).to(tl.int32)
        first, end = _clamp(below + 1 - RADIUS, size), _clamp(below + RADIUS, size) + 1
    else:
        centre, reach = (output + 0.5) * given[1], RADIUS * tl.maximum(given[1], 1.0)
        first = tl.maximum(tl.floor(centre - reach + 0.5).to(tl.int32), 0)
        end = tl.minimum(tl.floor(centre + reach + 0.5).to(tl.int32), size)
    return first, end


@triton.jit
def _weight(
    at: tl.tensor,
    output: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    given: tl.tuple,
    KIND: tl.constexpr,
    RADIUS: tl.constexpr,
) -> tl.tensor:
    """For an average, this is the divisor."""
    first, end = _window(output, size, count, given, KIND, RADIUS)
    weight = tl.zeros(at.shape, tl.float32)
    if KIND == "resize":
        source = _source(output, given, RADIUS)
        for tap in tl.static_range(1 - RADIUS, 1 + RADIUS):
            position = tl.floor(source) + tap
            share = _filter(tl.abs(position - source), RADIUS, -0.75)
            weight += tl.where(_clamp(position.to(tl.int32), size) == at, share, 0.0)
    elif KIND == "smooth":
        centre, shrink = (output + 0.5) * given[1], tl.div_rn(1.0, tl.maximum(given[1], 1.0))
        for tap in range(width):
            share = _filter(tl.abs(first + tap - centre + 0.5) * shrink, RADIUS, -0.5)
            weight += tl.where(first + tap < end, share, 0.0)
        own = _filter(tl.abs(at - centre + 0.5) * shrink, RADIUS, -0.5)
        weight = tl.div_rn(own, tl.where(weight != 0, weight, 1.0))
    elif KIND == "average":
        covered = tl.where(given[3] != 0, end - first, tl.minimum(end, size) - tl.maximum(first, 0))
        weight += tl.where(given[4] != 0, given[4], covered.to(tl.float32))
    else:
        weight += end - first
    return weight


@triton.jit
def _fill(
    row: tl.tensor,
    at: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    given: tl.tuple,
    KIND: tl.constexpr,
    RADIUS: tl.constexpr,
) -> None:
    live, entries = at < size, row + 2 * size
    if KIND == "reflect":
        first = 3 * at
        end = first
        for image in tl.static_range(3):
            output = tl.cast(given[0], tl.int32) + (at if image == 0 else (image - 1) * 2 * (size - 1) - at)
            real = live & (output >= 0) & (output < count) & ((image == 0) | (at != (image - 1) * (size - 1)))
            tl.store(entries + end, output, real)
            end += real.to(tl.int32)
    else:
        # Count the outputs that end before this position, and those that begin at or before it, a bit at a time.
        first, end = at * 0, at * 0
        leap = count
        while leap > 0:
            leap = tl.where(leap > 1, (leap + 1) // 2, 0)
            more = tl.maximum(leap, 1)
            _, ended = _window(first + more - 1, size, count, given, KIND, RADIUS)
            begun, _ = _window(end + more - 1, size, count, given, KIND, RADIUS)
            first += tl.where((more <= count - first) & (ended <= at), more, 0)
            end += tl.where((more <= count - end) & (begun <= at), more, 0)
        for tap in range(tl.max(tl.where(live, end - first, 0))):
            weight = _weight(at, first + tap, size, count, width, given, KIND, RADIUS)
            place = (first + tap).to(tl.int64) * width + at % width
            tl.store(entries + place, weight.to(tl.int32, bitcast=True), live & (first + tap < end))
    tl.store(row + at, first, live)
    tl.store(row + size + at, end, live)


@triton.jit(do_not_specialize=["length", "width", "size_0", "size_1", "size_2", "count_0", "count_1", "count_2"])
def _tabulate(
    rows: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    size_0: tl.tensor,
    size_1: tl.tensor,
    size_2: tl.tensor,
    count_0: tl.tensor,
    count_1: tl.tensor,
    count_2: tl.tensor,
    parameters: tl.tuple,
    AXES: tl.constexpr,
    KIND: tl.constexpr,
    RADIUS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) // AXES * BLOCK + tl.arange(0, BLOCK)
    sizes, counts = (size_0, size_1, size_2), (count_0, count_1, count_2)
    for axis in tl.static_range(AXES):
        if tl.program_id(0) % AXES == axis:
            _fill(rows + axis * length, at, sizes[axis], counts[axis], width, parameters[axis], KIND, RADIUS)
