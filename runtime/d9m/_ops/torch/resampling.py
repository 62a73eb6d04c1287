"""`interpolate`. The forward pass is torch's own."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size

from d9m._ops.torch.dropin import Op, equivalent, per_axis
from d9m._ops.torch.gradients import is_channels_last, memory_format, spread
from d9m._ops.torch.linear import linear
from d9m._ops.torch.registry import opaque, replaces

_KINDS = {"linear": "linear", "bilinear": "linear", "trilinear": "linear", "bicubic": "cubic", "area": "adaptive"}


def _backward(
    grad: Tensor, kind: str, sizes: Sequence[int], align_corners: bool, scales: Sequence[float | None], last: bool
) -> Tensor:
    if kind == "adaptive":
        return spread(grad, kind, sizes, channels_last=last)
    if tuple(grad.shape[2:]) == tuple(sizes):
        return grad.contiguous().clone() if not last else grad.clone()  # Torch copies, whatever the scale.
    return _transpose(grad, kind, sizes, align_corners, scales, last)


def _transpose(
    grad: Tensor, kind: str, sizes: Sequence[int], align_corners: bool, scales: Sequence[float | None], last: bool
) -> Tensor:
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


def compiled(op: str, decomposed: Op, input: Tensor, size: Any, *options: Any) -> Tensor:
    """An op's `vec` overload, for the compiler. It would differentiate `decomposed` into a sort for each corner."""
    *align, scales = options
    axes = input.dim() - 2
    last = is_channels_last(input, axes)

    def forward(x: Tensor) -> Tensor:
        return decomposed(x, size, *options)

    if align:
        rest = align[0], scales or [None] * axes, last
        kind = "cubic" if "cubic" in op else "linear"
        return linear(forward, lambda grad, shape: _transpose(grad, kind, shape[2:], *rest), input)
    if factors := _powers_of_two(input.shape[2:], size, scales):
        return linear(forward, lambda grad, _: _sum_blocks(grad, factors), input)
    # Rounding picks the nearest cell, and generated code may round otherwise than a kernel for its backward pass.
    size = upsample_compute_output_size(input.shape, size, scales)
    scales = scales and [float(scale) for scale in scales]
    return linear(
        lambda x: _nearest(op, x, [*x.shape[:2], *size], scales, last, False),
        lambda grad, shape: _nearest(op, grad, shape, scales, last, True),
        input,
    )


def _powers_of_two(old: Sequence[int], new: Sequence[int] | None, scales: Sequence[float] | None) -> list[int] | None:
    """The factor of each axis, if all are small powers of two. Then nothing is rounded."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # It is slow to import.

    pairs = zip([1] * len(old), scales, strict=True) if scales else zip(old, new or (), strict=True)
    factors = [next((n for n in (1, 2, 4, 8) if statically_known_true(one * n == other)), 0) for one, other in pairs]
    return factors if all(factors) else None


def _sum_blocks(grad: Tensor, factors: list[int]) -> Tensor:
    for axis, factor in reversed(list(enumerate(factors, 2))):
        grad = grad.unflatten(axis, (-1, factor))
    return grad.sum(list(range(3, grad.dim(), 2)))


def _empty(op: str, values: Tensor, shape: list[int], scales: Any, last: bool, backward: bool) -> Tensor:
    return torch.empty(shape, dtype=values.dtype, device=values.device, memory_format=memory_format(len(shape), last))


@opaque("(str op, Tensor values, SymInt[] shape, float[]? scales, bool last, bool backward) -> Tensor", _empty)
def _nearest(op: str, values: Tensor, shape: list[int], scales: Any, last: bool, backward: bool) -> Tensor:
    """Torch's own kernels, which add in a fixed order."""
    kernel = getattr(torch.ops.aten, f"{op}_backward" if backward else op).default
    result = kernel(values, *([values.shape[2:], shape] if backward else [shape[2:]]), *scales or ())
    return result.contiguous(memory_format=memory_format(len(shape), last))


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
