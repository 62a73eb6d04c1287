"""The equivalents of torchvision's ops and layers. The forward pass is torchvision's own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.utils import _pair
from torchvision import ops
from torchvision.ops._utils import check_roi_boxes_shape, convert_boxes_to_roi_format

from d9m._ops.torch.convolution import deformed_gradients
from d9m._ops.torch.dropin import Op, autocast, equivalent
from d9m._ops.torch.linear import linear, own, selected, tracked
from d9m._ops.torch.regions import add_chosen, cells_chosen, spread_bins

_equivalent = functools.partial(equivalent, module="d9m.torchvision.ops")


def _in_float32(op: Callable[..., Tensor], input: Tensor, *others: Tensor | None) -> Tensor:
    """Under autocast these ops compute in float32, and return the input's type."""
    if not torch.is_autocast_enabled(input.device.type):
        return op(input, *others)
    tensors = [None if each is None else autocast(each, torch.float32) for each in (input, *others)]
    return op(*tensors).to(input.dtype)


def _rois(boxes: Any) -> Tensor:
    check_roi_boxes_shape(boxes)
    return boxes if isinstance(boxes, Tensor) else convert_boxes_to_roi_format(boxes)


def _average(pool: Op, input: Tensor, boxes: Any, scale: float, ratio: int, aligned: bool, whole: bool) -> Tensor:
    def transpose(grad: Tensor, shape: list[int], rois: Tensor) -> Tensor:
        return spread_bins(grad, rois, shape, scale, ratio, aligned, whole)

    return _in_float32(lambda x, rois: linear(pool, transpose, x, rois), input, _rois(boxes))


@_equivalent(ops.roi_align)
def roi_align(
    input: Tensor,
    boxes: Any,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Any:
    if not input.is_floating_point():
        return NotImplemented
    size = _pair(output_size)

    def pool(x: Tensor, rois: Tensor) -> Tensor:
        # In deterministic mode, the public function takes a slow detour.
        return torch.ops.torchvision.roi_align(x, rois, spatial_scale, size[0], size[1], sampling_ratio, aligned)

    return _average(pool, input, boxes, spatial_scale, sampling_ratio, aligned, False)


@_equivalent(ops.ps_roi_align)
def ps_roi_align(
    input: Tensor, boxes: Any, output_size: Any, spatial_scale: float = 1.0, sampling_ratio: int = -1
) -> Tensor:
    def pool(x: Tensor, rois: Tensor) -> Tensor:
        return ops.ps_roi_align(x, rois, output_size, spatial_scale, sampling_ratio)

    return _average(pool, input, boxes, spatial_scale, sampling_ratio, True, False)


@_equivalent(ops.ps_roi_pool)
def ps_roi_pool(input: Tensor, boxes: Any, output_size: Any, spatial_scale: float = 1.0) -> Tensor:
    def pool(x: Tensor, rois: Tensor) -> Tensor:
        return ops.ps_roi_pool(x, rois, output_size, spatial_scale)

    return _average(pool, input, boxes, spatial_scale, 0, False, True)


@_equivalent(ops.roi_pool)
def roi_pool(input: Tensor, boxes: Any, output_size: Any, spatial_scale: float = 1.0) -> Any:
    if not tracked(input):
        return NotImplemented
    size = _pair(output_size)

    def select(x: Tensor, rois: Tensor) -> Any:
        with torch.autocast(x.device.type, enabled=False):  # It would round the indices to the input's type.
            return torch.ops.torchvision.roi_pool(x, rois, spatial_scale, size[0], size[1])

    def pick(x: Tensor, chosen: Tensor, rois: Tensor) -> Tensor:
        return x.flatten()[cells_chosen(rois, chosen, x.shape)].where(chosen >= 0, 0)

    def transpose(grad: Tensor, shape: list[int], chosen: Tensor, rois: Tensor) -> Tensor:
        return add_chosen(grad, rois, chosen, shape, spatial_scale)

    return _in_float32(lambda x, rois: selected(select, pick, transpose, x, rois)[0], input, _rois(boxes))


class _Deform(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, pairs: Any
    ) -> Tensor:
        ctx.save_for_backward(input, weight, offset, mask)
        ctx.geometry, ctx.biased = [each for pair in pairs for each in _pair(pair)], bias is not None
        return own(ops.deform_conv2d(input, offset, weight, bias, *pairs, mask))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, offset, mask = ctx.saved_tensors
        gradients = _DeformGradient.apply if torch.is_grad_enabled() else deformed_gradients
        of_input, of_weight, of_offset, of_mask = gradients(grad, input, weight, offset, mask, ctx.geometry)
        of_bias = grad.sum((0, 2, 3)) if ctx.biased else None
        return of_input, of_offset, of_weight, of_bias, None if mask is None else of_mask, None


class _DeformGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        return deformed_gradients(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError("double backwards on deform_conv2d not supported")


@_equivalent(ops.deform_conv2d)
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = (1, 1),
    padding: Any = (0, 0),
    dilation: Any = (1, 1),
    mask: Tensor | None = None,
) -> Any:
    tensors = input, offset, weight, bias, mask
    if not tracked(*[each for each in tensors if each is not None]):
        return NotImplemented
    return _in_float32(lambda *cast: _Deform.apply(*cast, (stride, padding, dilation)), *tensors)


class RoIAlign(ops.RoIAlign):
    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)


class RoIPool(ops.RoIPool):
    def forward(self, input: Tensor, rois: Tensor | list[Tensor]) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)


class PSRoIAlign(ops.PSRoIAlign):
    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        return ps_roi_align(input, rois, self.output_size, self.spatial_scale, self.sampling_ratio)


class PSRoIPool(ops.PSRoIPool):
    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        return ps_roi_pool(input, rois, self.output_size, self.spatial_scale)


class DeformConv2d(ops.DeformConv2d):
    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)
