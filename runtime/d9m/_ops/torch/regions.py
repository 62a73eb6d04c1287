"""The backward passes of torchvision's ops on regions of interest. This does not import torchvision.

A bin of a box averages along each axis by itself, so a cell's share of it is a weight for the row times one for the
column. In a position-sensitive op, each bin of a box reads channels of its own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from d9m._ops.torch import routes
from d9m._ops.torch.registry import opaque, replaces
from d9m._ops.torch.sparse import add_taps
from d9m._ops.torch.sums import scatter_sum

# Where a box sets the number of samples, they lie over half a cell apart. A cell is within reach of this many at most.
NEAR_SAMPLES = 5
_FEW_SAMPLES = 4
# The portable path works in parts of this many elements.
_SCRATCH = 2**24
_SORTED = 2**22


class Bins(NamedTuple):
    """How a box is cut into bins and read."""

    scale: float
    ratio: int  # The samples along each axis of a bin. Unless it is positive, about one for each cell.
    aligned: bool  # A cell's centre is at a half, and a box may be smaller than a cell.
    whole: bool  # A bin averages whole cells, and takes no samples.


@replaces("torchvision::_roi_align_backward")
def _roi_align_backward(grad: Tensor, rois: Tensor, scale: float, rows: int, columns: int, *more: Any) -> Tensor:
    *shape, ratio, aligned = more
    return spread_bins(grad, rois, shape, scale, ratio, aligned, False)


@replaces("torchvision::_ps_roi_align_backward")
def _ps_roi_align_backward(
    grad: Tensor, rois: Tensor, channels: Tensor, scale: float, rows: int, columns: int, ratio: int, *shape: int
) -> Tensor:
    return spread_bins(grad, rois, list(shape), scale, ratio, True, False)


@replaces("torchvision::_ps_roi_pool_backward")
def _ps_roi_pool_backward(
    grad: Tensor, rois: Tensor, channels: Tensor, scale: float, rows: int, columns: int, *shape: int
) -> Tensor:
    return spread_bins(grad, rois, list(shape), scale, 0, False, True)


@replaces("torchvision::_roi_pool_backward")
def _roi_pool_backward(
    grad: Tensor, rois: Tensor, chosen: Tensor, scale: float, rows: int, columns: int, *shape: int
) -> Tensor:
    return add_chosen(grad, rois, chosen, list(shape), scale)


def cells_chosen(rois: Tensor, chosen: Tensor, shape: list[int]) -> Tensor:
    """The place in the flat input of each maximum, which is negative for an empty bin."""
    _, channels, height, width = shape
    planes = torch.add(torch.arange(channels, device=rois.device), rois[:, :1].long(), alpha=channels)
    return torch.add(chosen, planes[:, :, None, None], alpha=height * width).masked_fill_(chosen < 0, -1)


@opaque(
    "(Tensor grad, Tensor rois, Tensor chosen, SymInt[] shape, float scale) -> Tensor",
    lambda grad, rois, chosen, shape, _: grad.new_empty(shape),
)
def add_chosen(grad: Tensor, rois: Tensor, chosen: Tensor, shape: list[int], scale: float) -> Tensor:
    result = grad.new_empty(shape)
    if not grad.numel() or not result.numel():
        return result.zero_()
    # In 16 bits, rounding can move a bin too far for the kernel to find it.
    if grad.dtype == torch.float32 and (kernels := routes.triton_kernels("regions", grad, result.numel())):
        bins = Bins(scale, 0, aligned=False, whole=True)
        kernels.spread_bins(result, grad.contiguous(), rois.contiguous(), bins, chosen.contiguous())
        return result
    share = max(_SORTED // grad[:, 0].numel(), 1)
    for total, values, places in zip(*[each.split(share, 1) for each in (result, grad, chosen)], strict=True):
        cells = cells_chosen(rois, places, total.shape).reshape(1, 1, -1)
        total.copy_(scatter_sum(values.reshape(1, 1, -1), 2, cells, total.numel()).view(total.shape))
    return result


@opaque(
    "(Tensor grad, Tensor rois, SymInt[] shape, float scale, int ratio, bool aligned, bool whole) -> Tensor",
    lambda grad, rois, shape, *_: grad.new_empty(shape),
)
def spread_bins(grad: Tensor, rois: Tensor, shape: list[int], scale: float, *options: Any) -> Tensor:
    """The gradient of an input of `shape`. If that has more channels than `grad`, the op is position-sensitive."""
    result = grad.new_empty(shape)
    if not grad.numel() or not result.numel():
        return result.zero_()
    bins = Bins(torch.tensor(scale, dtype=rois.dtype, device="cpu").item(), *options)
    if kernels := routes.triton_kernels("regions", grad, result.numel()):
        kernels.spread_bins(result, grad.contiguous(), rois.contiguous(), bins)
        return result
    grad, images = grad.to(routes.working_type(grad)), rois[:, 0].long()
    down = _weights(rois[:, 2::2], grad.shape[2], shape[2], bins)
    across = _weights(rois[:, 1::2], grad.shape[3], shape[3], bins)
    (_add_samples if 0 < bins.ratio <= _FEW_SAMPLES else _add_planes)(result, grad, images, down, across, bins)
    return result


def _weights(ends: Tensor, count: int, size: int, bins: Bins) -> Tensor:
    """For one axis, the weight of each cell in each of the `count` bins of each box.

    What decides the cells that a bin reads is computed in the type of the boxes, as in the forward pass.
    """
    dtype, ends = routes.working_type(ends), ends[:, :, None, None] * bins.scale
    cell = torch.arange(size, dtype=dtype, device=ends.device)
    number = torch.arange(count + 1, dtype=ends.dtype, device=ends.device)[:, None]
    if bins.whole:
        ends = ends.to(dtype).trunc() + (ends.frac() * 2).trunc()  # Halves go away from zero.
    start, end = (ends - 0.5 if bins.aligned else ends).unbind(1)
    # The divisor is a tensor because CUDA would multiply by the reciprocal of a number.
    length = (end - start if bins.aligned else (end - start).clamp(min=1)).to(number.dtype) / number[-1]
    if bins.whole:
        first = ((number[:-1] * length).floor() + start).clamp(0, size)
        last = ((number[1:] * length).ceil() + start).clamp(0, size)
        return ((cell >= first) & (cell < last)) / (last - first).clamp(min=1)

    length = length.to(dtype)[..., None]
    start, cell = start[..., None] + number[:-1, None] * length, cell[:, None]
    samples = torch.full_like(length, bins.ratio) if bins.ratio > 0 else length.ceil()
    sample = torch.arange(bins.ratio if bins.ratio > 0 else NEAR_SAMPLES, device=ends.device)
    if bins.ratio <= 0:
        sample = sample + ((cell - 1 - start) * samples / length - 0.5).floor().minimum(samples - 1).clamp(min=0)
    position = start + (sample + 0.5) * length / samples
    outside = ~((sample < samples) & (position >= -1) & (position <= size))
    distance = (position.clamp_(0, size - 1).masked_fill_(outside, -1) - cell).abs_()
    return distance.neg_().add_(1).clamp_(min=0).sum(3) / samples[..., 0].nan_to_num(1).clamp(min=1)


def _add_samples(result: Tensor, grad: Tensor, images: Tensor, down: Tensor, across: Tensor, bins: Bins) -> None:
    """With few samples, a bin has few cells: list them."""
    (batch, channels, height, width), (_, depth, rows, columns) = result.shape, grad.shape
    (down, y), (across, x) = (each.topk(min(2 * bins.ratio, each.shape[2])) for each in (down, across))
    groups = channels // depth
    planes = images[:, None] * groups + torch.arange(groups, device=grad.device)
    planes = planes.expand(-1, rows * columns).reshape(-1, rows, columns, 1, 1)
    cells = (planes * height + y[:, :, None, :, None]) * width + x[:, None, :, None, :]
    weights = down[:, :, None, :, None] * across[:, None, :, None, :]
    values = grad.movedim(1, -1).reshape(-1, depth)
    total = add_taps(values, cells.masked_fill_(weights == 0, -1), weights, batch * groups * height * width)
    result.view(batch, depth, -1).copy_(total.view(batch, -1, depth).mT)


def _add_planes(result: Tensor, grad: Tensor, images: Tensor, down: Tensor, across: Tensor, bins: Bins) -> None:
    """A bin may cover any number of cells, and to ask how many would wait for the GPU: give it whole rows."""
    batch, channels, height, width = result.shape
    if grad.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        grad, down, across = grad.double(), down.double(), across.double()
    own = images[:, None, None, None] == torch.arange(batch, device=grad.device)[:, None]
    wide, narrow = ("kpcx", "ncyx") if channels == grad.shape[1] else ("kpcqx", "ncpqyx")
    share = max(max(_SCRATCH, result.numel()) // (grad.shape[2] * max(channels * width, batch * height)), 1)
    total: Any = 0
    for values, image, y, x in zip(*[each.split(share) for each in (grad, own, down, across)], strict=True):
        lines = torch.einsum(f"kcpq,kqx->{wide}", values, x)
        total += torch.einsum(f"kpny,{wide}->{narrow}", y[:, :, None] * image, lines)
    result.view(total.shape).copy_(total)
