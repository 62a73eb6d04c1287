"""The sampling in `deform_conv2d`'s backward pass. A tile has a row for each corner and a column for each point."""

import triton
import triton.language as tl
from torch import Tensor

from d9m._ops.torch.triton.fixed_point import deposit, passes
from d9m._ops.torch.triton.launcher import blocks, launch

_BLOCK = 128
_CHANNELS = 8  # Those that one program deposits.


def exchange(
    columns: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    of_input: Tensor,
    of_offset: Tensor,
    of_mask: Tensor | None,
    kernel: list[int],
    geometry: list[int],
) -> None:
    points = columns.shape[2] * columns.shape[3]
    planes = offset.numel() // (2 * points)
    depth, programs = columns.numel() // (planes * points), planes * blocks(points, _BLOCK)
    layout = columns, offset, mask, (depth, points, columns.shape[3], offset.shape[3], kernel[1], *input.shape[2:])
    for _, sums in passes([of_input], points):
        launch(_deposit, programs * blocks(depth, _CHANNELS), *sums, *layout, tuple(geometry), _CHANNELS, _BLOCK)
    launch(_sample, programs, input, of_offset, of_mask, *layout, tuple(geometry), _BLOCK)


@triton.jit
def _axis(at: tl.tensor, live: tl.tensor, base: tl.tensor, size: tl.tensor, step: tl.tensor) -> tl.tuple:
    """The index that each corner reads, whether that is inside, and its weight."""
    position = (tl.load(at, live, 0.0).to(tl.float32) + base).to(at.dtype.element_ty).to(tl.float32)[None, :]
    index = tl.floor(position) + step
    inside = live[None, :] & (index >= 0) & (index < size)
    return tl.where(inside, index, 0.0).to(tl.int32), inside, tl.where(inside, 1 - tl.abs(position - index), 0.0)


@triton.jit
def _corners(
    program: tl.tensor, offset: tl.tensor, mask: tl.tensor, sizes: tl.tuple, geometry: tl.tuple, BLOCK: tl.constexpr
) -> tl.tuple:
    _, points, outputs, columns, kernel, height, width = sizes
    plane, point = program // tl.cdiv(points, BLOCK), program % tl.cdiv(points, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    live, element, output = point < points, point // outputs, point % outputs
    shift = 2 * (plane * points + point) - output
    top = output // columns * geometry[0] - geometry[2] + element // kernel * geometry[4]
    left = output % columns * geometry[1] - geometry[3] + element % kernel * geometry[5]
    corner = tl.arange(0, 4)[:, None]
    y, inside_y, weight_y = _axis(offset + shift, live, top, height, corner // 2)
    x, inside_x, weight_x = _axis(offset + shift + outputs, live, left, width, corner % 2)
    scale = 1.0 if mask is None else tl.load(mask + plane * points + point, live, 0.0).to(tl.float32)
    return plane, point, shift, scale, y * width + x, inside_y & inside_x, weight_y, weight_x


@triton.jit(do_not_specialize=["bits", "measure"])
def _deposit(
    cells: tl.tensor,
    peaks: tl.tensor,
    bits: tl.tensor,
    measure: tl.tensor,
    columns: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    sizes: tl.tuple,
    geometry: tl.tuple,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    depth, points, _, _, _, height, width = sizes
    program, first = (
        tl.program_id(0) // tl.cdiv(depth, CHANNELS),
        tl.program_id(0) % tl.cdiv(depth, CHANNELS) * CHANNELS,
    )
    plane, point, _, scale, cell, _, weight_y, weight_x = _corners(program, offset, mask, sizes, geometry, BLOCK)
    weight = weight_y * weight_x
    for channel in range(plane * depth + first, plane * depth + tl.minimum(first + CHANNELS, depth)):
        value = tl.load(columns + channel * points + point, point < points, 0.0).to(tl.float32) * scale
        deposit(cells, peaks, bits, measure, channel * height * width + cell, value[None, :] * weight, weight != 0)


@triton.jit
def _sample(
    input: tl.tensor,
    of_offset: tl.tensor,
    of_mask: tl.tensor,
    columns: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    sizes: tl.tuple,
    geometry: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    depth, points, outputs, _, _, height, width = sizes
    plane, point, shift, scale, cell, inside, weight_y, weight_x = _corners(
        tl.program_id(0), offset, mask, sizes, geometry, BLOCK
    )
    live, weight = point < points, weight_y * weight_x
    overlap = tl.zeros([4, BLOCK], tl.float32)
    for channel in range(plane * depth, (plane + 1) * depth):
        pixel = tl.load(input + channel * height * width + cell, inside, 0.0).to(tl.float32)
        at = columns + channel * points + point
        overlap += pixel * tl.load(at, live, 0.0).to(tl.float32)[None, :]
        tl.debug_barrier()  # Several threads may read the element that one of them now overwrites.
        tl.store(at, tl.sum(pixel * weight, 0) * scale, live)
    overlap, corner = tl.where(inside, overlap, 0.0), tl.arange(0, 4)[:, None]
    tl.store(of_offset + shift, tl.sum(overlap * weight_x * (corner // 2 * 2 - 1), 0) * scale, live)
    tl.store(of_offset + shift + outputs, tl.sum(overlap * weight_y * (corner % 2 * 2 - 1), 0) * scale, live)
    if mask is not None:
        tl.store(of_mask + plane * points + point, tl.sum(overlap * weight, 0), live)
