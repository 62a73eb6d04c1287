"""`grid_sample`. The forward pass is torch's own."""

import itertools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from d9m._ops.torch import routes
from d9m._ops.torch.dropin import equivalent
from d9m._ops.torch.linear import linear, tracked
from d9m._ops.torch.registry import opaque, replaces
from d9m._ops.torch.sums import accumulate, scatter_sum
from d9m._ops.torch.taps import cubic

_MODES = ("bilinear", "nearest", "bicubic")
_PADDINGS = ("zeros", "border", "reflection")
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_SIDES = (2, 1, 4)  # The cells that each mode reads along an axis.
_ZEROS, _BORDER, _REFLECTION = range(3)


@replaces("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _grid_sampler_backward(
    grad: Tensor, input: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool, wanted: list[bool]
) -> tuple[Tensor | None, Tensor]:
    of_input, of_grid = _gradients(grad, input, grid, mode, padding, align_corners, *wanted)
    return of_input if wanted[0] else None, of_grid if wanted[1] else grid.new_zeros(grid.shape)


@replaces("cudnn_grid_sampler_backward")
def _cudnn_grid_sampler_backward(input: Tensor, grid: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    return _gradients(grad, input, grid, _BILINEAR, _ZEROS, True, True, True)


def _empty(grad: Tensor, input: Tensor, grid: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return input.new_empty(input.shape if options[-2] else 0), grid.new_empty(grid.shape if options[-1] else 0)


@opaque(
    "(Tensor grad, Tensor input, Tensor grid, int mode, int padding, bool align, bool for_input, bool for_grid)"
    " -> (Tensor, Tensor)",
    _empty,
)
def _gradients(
    grad: Tensor, input: Tensor, grid: Tensor, mode: int, padding: int, align: bool, for_input: bool, for_grid: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of the input and of the grid. One that is not asked for is empty."""
    kernels = routes.triton_kernels("grid", grad, input.numel(), grid.numel())
    if not kernels:
        return _differentiable_gradients(grad, input, grid, mode, padding, align, for_input, for_grid)
    of_input, of_grid = _empty(grad, input, grid, for_input, for_grid)
    grad, grid, options = grad.contiguous(), grid.contiguous(), (_SIDES[mode], padding, align)
    if mode == _NEAREST:
        if for_input:
            kernels.input_gradient(of_input, grad, _nearest_cells(input, grid, padding, align).contiguous(), *options)
        return of_input, of_grid.zero_()
    if for_input:
        kernels.input_gradient(of_input, grad, grid, *options)
    if for_grid:
        kernels.grid_gradient(of_grid, grad, input.contiguous(), grid, *options)
    return of_input, of_grid


def _differentiable_gradients(
    grad: Tensor, input: Tensor, grid: Tensor, mode: int, padding: int, align: bool, for_input: bool, for_grid: bool
) -> tuple[Tensor, Tensor]:
    if not grad.numel():
        of_input, of_grid = _empty(grad, input, grid, for_input, for_grid)
        return of_input.zero_(), of_grid.zero_()
    if mode == _NEAREST:
        of_input = _nearest_gradient(grad, input, grid, padding, align) if for_input else input.new_empty(0)
        return of_input, grid.new_zeros(grid.shape if for_grid else 0)

    (batch, channels, *sizes), dtype = input.shape, routes.working_type(grad)
    area = math.prod(sizes)
    rows = grad.to(dtype).flatten(2).transpose(1, 2).contiguous()
    pixels = input.to(dtype).flatten(2).transpose(1, 2).reshape(-1, channels) if for_grid else None
    points = grid.to(dtype).flatten(1, -2).unbind(-1)[::-1]  # The grid lists the last axis first.
    axes = [_taps(point, size, mode, padding, align) for point, size in zip(points, sizes, strict=True)]
    first = torch.arange(batch, device=grad.device)[:, None] * area
    elsewhere = torch.arange(rows.shape[1], device=grad.device) % area  # Each cell is summed by one warp.

    total: Any = 0
    slopes: list[Any] = [0] * len(sizes)
    for corner in itertools.product(*axes):
        cell, inside = corner[0].index, corner[0].inside
        for tap, size in zip(corner[1:], sizes[1:], strict=True):
            cell, inside = cell * size + tap.index, inside & tap.inside
        cell, inside = first + cell.where(inside, elsewhere), inside[..., None]
        if for_input:
            weight: Tensor = math.prod(tap.weight for tap in corner)
            total = total + accumulate([batch * area, channels], (cell,), (rows * weight[..., None]).where(inside, 0))
        if pixels is not None:
            overlap = (pixels[cell] * rows).where(inside, 0).sum(2)
            for axis, along in enumerate(corner):
                slope = math.prod(tap.slope if tap is along else tap.weight for tap in corner)
                slopes[axis] = slopes[axis] + overlap * slope

    of_input, of_grid = _empty(grad, input, grid, for_input, for_grid)
    if for_input:
        of_input.copy_(total.view(batch, *sizes, channels).movedim(-1, 1))
    if for_grid:
        of_grid.copy_(torch.stack(slopes[::-1], -1).view(grid.shape))
    return of_input, of_grid


def _nearest_cells(input: Tensor, grid: Tensor, padding: int, align: bool) -> Tensor:
    """Rounding decides ties, so let torch say which cell it took: sample an image of cell numbers."""
    (batch, _, *sizes), dtype = input.shape, routes.working_type(grid)

    def sample(numbers: Tensor) -> Tensor:
        image = numbers.to(dtype).view(sizes).expand(batch, 1, *sizes)
        return torch.grid_sampler(image, grid.detach().to(dtype), _NEAREST, padding, align).flatten(2).long()

    if (area := math.prod(sizes)) < 2**24:  # A float32 holds the number whole.
        return sample(torch.arange(1, area + 1, dtype=dtype, device=grid.device)) - 1
    numbers = torch.arange(1, area + 1, device=grid.device)
    return (sample(numbers >> 16) << 16) + sample(numbers & 0xFFFF) - 1


def _nearest_gradient(grad: Tensor, input: Tensor, grid: Tensor, padding: int, align: bool) -> Tensor:
    return linear(
        lambda values, cell: scatter_sum(values, 2, cell, math.prod(input.shape[2:])),
        lambda values, _, cell: values.take_along_dim(cell.clamp(min=0), 2).where(cell >= 0, 0),
        grad.flatten(2),
        _nearest_cells(input, grid, padding, align),
    ).view(input.shape)


class _Tap(NamedTuple):
    index: Tensor
    inside: Tensor
    weight: Tensor
    slope: Tensor  # The derivative of the weight by the grid's coordinate.


def _taps(point: Tensor, size: int, mode: int, padding: int, align: bool) -> list[_Tap]:
    """The cells that each point reads along one axis."""
    scale = (size - 1 if align else size) / 2
    position = (point + 1) * scale if align else (point + 1) * scale - 0.5
    turn: Any = 1
    if mode == _BILINEAR:
        position, turn = _confine(position, size, padding, align)
        position = position.where(position.abs() < 2**31, -100)
    first = position.detach().floor()
    taps = []
    for step in (0, 1) if mode == _BILINEAR else (-1, 0, 1, 2):
        side = 1 if step <= 0 else -1
        distance, index = side * (position - first - step), first + step
        if mode == _BILINEAR:
            weight, slope = 1 - distance, torch.full_like(first, -side * scale) * turn
        else:
            weight, slope = cubic(distance), _cubic_slope(distance) * (side * scale)
            index = _confine(index, size, padding, align)[0]
        inside = (index >= 0) & (index < size)
        taps.append(_Tap(index.where(inside, 0).long(), inside, weight, slope))
    return taps


def _cubic_slope(distance: Tensor, a: float = -0.75) -> Tensor:
    near = (3 * (a + 2) * distance - 2 * (a + 3)) * distance
    return near.where(distance <= 1, ((3 * distance - 10) * distance + 8) * a)


def _confine(position: Tensor, size: int, padding: int, align: bool) -> tuple[Tensor, Any]:
    """Apply the padding mode. Return the new position and its derivative by the old."""
    if padding == _ZEROS:
        return position, 1
    turn: Any = 1
    if padding == _REFLECTION and size > 1:
        low, span = (0.0, size - 1) if align else (-0.5, size)
        distance = (position - low).abs()
        back = (distance / span).floor() % 2 == 1
        turn = torch.where((position < low) != back, -1, 1)
        rest = distance.fmod(span)
        position = torch.where(back, span - rest, rest) + low
    free = (position > 0) & (position < size - 1)
    return position.where(free, position.detach().nan_to_num(0).clamp(0, size - 1)), turn * free


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool | None) -> Tensor:
        ctx.save_for_backward(input, grid)
        ctx.options = _MODES.index(mode), _PADDINGS.index(padding), bool(align_corners)
        ctx.wanted = input.requires_grad, grid.requires_grad
        return F.grid_sample(input, grid, mode, padding, align_corners)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, grid = ctx.saved_tensors
        gradients = _differentiable_gradients if torch.is_grad_enabled() else _gradients
        # Autocast may have run the forward pass in a wider type.
        of_input, of_grid = gradients(grad, input.to(grad.dtype), grid.to(grad.dtype), *ctx.options, *ctx.wanted)
        return of_input if ctx.wanted[0] else None, of_grid if ctx.wanted[1] else None, None, None, None


@equivalent(F.grid_sample)
def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Any:
    if not tracked(input, grid) or mode not in _MODES or padding_mode not in _PADDINGS:
        return NotImplemented
    return _Sample.apply(input, grid, mode, padding_mode, align_corners)
