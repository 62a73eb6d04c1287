"""The backward pass of torchvision's `deform_conv2d`. This does not import torchvision.

The op samples the input at a point for each output and each element of the kernel, and multiplies these columns by the
weight. Tensors of columns have the shape (images, channels, elements, outputs).
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from d9m._ops.torch import routes
from d9m._ops.torch.registry import opaque, replaces
from d9m._ops.torch.sparse import add_taps

_COLUMNS = 2**26  # Above this many elements, the columns are made for a few images at a time.


@replaces("torchvision::_deform_conv2d_backward")
def _deform_conv2d_backward(
    grad: Tensor, input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    *geometry, _, _, use_mask = options
    *gradients, of_mask = deformed_gradients(grad, input, weight, offset, mask if use_mask else None, geometry)
    return *gradients, of_mask if use_mask else torch.zeros_like(mask), grad.sum((0, 2, 3))


def _empty(grad: Tensor, input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, *_: Any) -> Any:
    return tuple(grad.new_empty(0 if each is None else each.shape) for each in (input, weight, offset, mask))


@opaque(
    "(Tensor grad, Tensor input, Tensor weight, Tensor offset, Tensor? mask, SymInt[] geometry)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _empty,
)
def deformed_gradients(
    grad: Tensor, input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, geometry: list[int]
) -> tuple[Tensor, ...]:
    """The gradients of the input, weight, offset and mask. `geometry` is the stride, padding and dilation, in pairs."""
    of_input, of_weight, of_offset, of_mask = results = _empty(grad, input, weight, offset, mask)
    if not grad.numel() or not input.numel():
        return tuple(each.zero_() for each in results)
    (batch, channels, _, _), (_, depth, *kernel) = input.shape, weight.shape
    groups, outputs = channels // depth, grad.shape[2] * grad.shape[3]
    elements = kernel[0] * kernel[1]
    share = min(max(_COLUMNS // max(channels * elements * outputs, weight.numel()), 1), batch)
    sizes = (share * each for each in (channels * elements * outputs, input[0].numel(), offset[0].numel()))
    kernels = routes.triton_kernels("convolution", grad, *sizes)
    exchange: Any = kernels.exchange if kernels else _exchange
    matrices = weight.reshape(groups, -1, depth * elements)
    total: Any = None
    for first in range(0, batch, share):
        part = slice(first, first + share)
        rows = grad[part].reshape(-1, groups, matrices.shape[1], outputs)
        columns = torch.matmul(matrices.mT, rows).contiguous()
        tensors = input, offset, mask, of_input, of_offset, None if mask is None else of_mask
        parts = [None if each is None else each[part].contiguous() for each in tensors]
        exchange(columns.view(-1, channels, elements, outputs), *parts, kernel, geometry)
        product = torch.matmul(rows, columns.mT).sum(0, dtype=routes.working_type(grad))
        total = product if total is None else total.add_(product)
    return of_input, of_weight.copy_(total.view(weight.shape)), of_offset, of_mask


def _exchange(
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
    """Given the gradient of the columns, fill in the other gradients, and put the columns in its place."""
    (height, width), dtype, device = input.shape[2:], routes.working_type(input), input.device
    shifts = offset.view(-1, *kernel, 2, *offset.shape[2:])
    planes, area = len(shifts), height * width
    axes = []
    for axis, size in enumerate((height, width)):
        stride, pad, dilation = geometry[axis::2]
        element = torch.arange(-pad, kernel[axis] * dilation - pad, dilation, device=device)
        output = torch.arange(0, offset.shape[2 + axis] * stride, stride, device=device)
        base = element.view(-1, *[1] * (3 - axis)) + output.view(-1, *[1] * (1 - axis))
        position = (shifts[:, :, :, axis] + base).to(dtype).view(planes, -1, 1)
        index = position.floor() + torch.arange(2, device=device)
        inside = (index >= 0) & (index < size)
        axes.append((index.where(inside, 0).long(), inside, (1 - (position - index).abs()).where(inside, 0)))
    (y, inside_y, weight_y), (x, inside_x, weight_x) = axes
    first = torch.arange(0, planes * area, area, device=device)[:, None, None, None]
    cells, inside = first + y[..., None] * width + x[..., None, :], inside_y[..., None] & inside_x[..., None, :]
    weights = weight_y[..., None] * weight_x[..., None, :]
    scale = weights.new_ones(()) if mask is None else mask.view(planes, -1, 1)
    scaled = weights * scale[..., None]

    grads = columns.view(planes, -1, cells.shape[1])
    rows = grads.mT.to(dtype, copy=True, memory_format=torch.contiguous_format)
    total = add_taps(rows.flatten(0, 1), cells.masked_fill(weights == 0, -1), scaled, planes * area)
    of_input.view(planes, -1, area).copy_(total.view(planes, area, -1).mT)

    pixels = input.view(planes, -1, area).mT.to(dtype).flatten(0, 1)
    samples, overlap = torch.zeros_like(rows), torch.empty_like(weights)
    for i, j in itertools.product(range(2), repeat=2):
        corner = pixels[cells[..., i, j]].masked_fill_(~inside[..., i, j, None], 0)
        samples.addcmul_(corner, scaled[..., i, j, None])
        overlap[..., i, j] = corner.mul_(rows).sum(2)
    grads.copy_(samples.mT)
    slopes = (overlap.diff(dim=2)[:, :, 0] * weight_x).sum(2), (overlap.diff(dim=3)[..., 0] * weight_y).sum(2)
    by_axis = (torch.stack(slopes, 2) * scale).view(-1, columns.shape[3], 2)
    of_offset.view(-1, 2, columns.shape[3]).copy_(by_axis.mT)
    if of_mask is not None:
        of_mask.view(planes, -1).copy_((overlap * weights).sum((2, 3)))
