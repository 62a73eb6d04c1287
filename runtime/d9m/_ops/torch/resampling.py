"""`interpolate`. The forward pass is torch's own."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from d9m._ops.torch.dropin import Op, equivalent, per_axis
from d9m._ops.torch.gradients import is_channels_last, spread
from d9m._ops.torch.linear import linear
from d9m._ops.torch.registry import replaces

_KINDS = {"linear": "linear", "bilinear": "linear", "trilinear": "linear", "bicubic": "cubic", "area": "adaptive"}


def _backward(
    grad: Tensor, kind: str, sizes: Sequence[int], align_corners: bool, scales: Sequence[float | None], last: bool
) -> Tensor:
    if kind == "adaptive":
        return spread(grad, kind, sizes, channels_last=last)
    if tuple(grad.shape[2:]) == tuple(sizes):
        return grad.contiguous().clone() if not last else grad.clone()  # Torch copies, whatever the scale.
    parameters = [[float(align_corners)] * len(sizes), [scale or 0.0 for scale in scales]]
    return spread(grad, kind, sizes, parameters, channels_last=last)


def _replace(op: str, kind: str, keeps_format: bool = False) -> None:
    @replaces(op)
    def kernel(grad: Tensor, output: list[int], input: list[int], align_corners: bool, *scales: float | None) -> Tensor:
        axes = len(output)
        last = keeps_format and is_channels_last(grad, axes)
        return _backward(grad, kind, input[2:], align_corners, [*scales, *[None] * (axes - len(scales))], last)


_replace("upsample_linear1d_backward", "linear")
_replace("upsample_bilinear2d_backward", "linear", keeps_format=True)
_replace("upsample_trilinear3d_backward", "linear", keeps_format=True)
_replace("upsample_bicubic2d_backward", "cubic")
_replace("_upsample_bilinear2d_aa_backward", "smooth linear", keeps_format=True)
_replace("_upsample_bicubic2d_aa_backward", "smooth cubic")


def upsample_linear(input: Tensor, size: Any, align_corners: bool, scales: Any) -> Tensor:
    """The bilinear or trilinear kernel, which `F.interpolate` avoids in deterministic mode."""
    op = torch._C._nn.upsample_bilinear2d if input.dim() == 4 else torch._C._nn.upsample_trilinear3d
    return op(input, size, align_corners, scales)


@equivalent(F.interpolate)
def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    if mode not in _KINDS or not input.is_floating_point() or input.dim() < 3:
        return NotImplemented
    options = (size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    axes, align = input.dim() - 2, bool(align_corners)
    scaled = scale_factor is not None and not recompute_scale_factor
    scales = per_axis(scale_factor, axes) if scaled else [None] * axes

    def forward(x: Tensor) -> Tensor:
        if mode not in ("bilinear", "trilinear") or antialias or not torch.are_deterministic_algorithms_enabled():
            return F.interpolate(x, *options)
        # On an empty batch, the original checks the arguments and works out the size.
        shape = F.interpolate(torch.empty((0, *x.shape[1:]), device="cpu"), *options).shape[2:]
        return upsample_linear(x, None, align, scales) if scaled else upsample_linear(x, shape, align, None)

    kind = f"smooth {_KINDS[mode]}" if antialias else _KINDS[mode]
    last = is_channels_last(input, axes)
    return linear(forward, lambda grad, shape: _backward(grad, kind, shape[2:], align, scales, last), input)


def _deprecated(original: Op) -> None:
    message = f"`nn.functional.{original.__name__}` is deprecated. Use `nn.functional.interpolate` instead."
    warnings.warn(message, stacklevel=4)


@equivalent(F.upsample)
def upsample(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool | None = None
) -> Tensor:
    _deprecated(F.upsample)
    return interpolate(input, size, scale_factor, mode, align_corners)


@equivalent(F.upsample_bilinear)
def upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    _deprecated(F.upsample_bilinear)
    return interpolate(input, size, scale_factor, "bilinear", True)
