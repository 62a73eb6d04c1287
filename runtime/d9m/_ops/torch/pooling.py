"""Average and maximum pooling. The forward pass is torch's own."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from d9m._ops.torch.dropin import Op, equivalent, per_axis
from d9m._ops.torch.gradients import is_channels_last, spread
from d9m._ops.torch.linear import linear, selected, tracked
from d9m._ops.torch.registry import replaces

Parameters = Sequence[Sequence[float]]


@replaces("_adaptive_avg_pool2d_backward")
def _adaptive_avg_pool2d_backward(grad: Tensor, input: Tensor) -> Tensor:
    return spread(grad, "adaptive", input.shape[-2:], channels_last=is_channels_last(input, 2))


@replaces("_adaptive_avg_pool3d_backward")
def _adaptive_avg_pool3d_backward(grad: Tensor, input: Tensor) -> Tensor:
    return spread(grad, "adaptive", input.shape[-3:])


@replaces("avg_pool3d_backward")
def _avg_pool3d_backward(grad: Tensor, input: Tensor, *options: Any) -> Tensor:
    return spread(grad, "average", input.shape[-3:], _average_parameters(*options))


@replaces("adaptive_max_pool2d_backward")
def _adaptive_max_pool2d_backward(grad: Tensor, input: Tensor, indices: Tensor) -> Tensor:
    return spread(grad, "adaptive", input.shape[-2:], chosen=indices, channels_last=is_channels_last(input, 2))


@replaces("adaptive_max_pool3d_backward")
def _adaptive_max_pool3d_backward(grad: Tensor, input: Tensor, indices: Tensor) -> Tensor:
    return spread(grad, "adaptive", input.shape[-3:], chosen=indices)


@replaces("max_pool3d_with_indices_backward")
def _max_pool3d_backward(
    grad: Tensor, input: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, indices: Tensor
) -> Tensor:
    parameters, last = _window(kernel, stride, padding, dilation), is_channels_last(input, 3)
    return spread(grad, "dilated", input.shape[-3:], parameters, chosen=indices, channels_last=last)


@replaces("fractional_max_pool2d_backward", "fractional_max_pool3d_backward")
def _fractional_max_pool_backward(grad: Tensor, input: Tensor, kernel: Any, size: Any, indices: Tensor) -> Tensor:
    return spread(grad, "fractional", input.shape[-len(size) :], [kernel], chosen=indices)


def _window(kernel: Any, stride: Any, *others: Any) -> list[list[float]]:
    strides = [] if stride is None else per_axis(stride, 3)
    return [per_axis(kernel, 3), strides or per_axis(kernel, 3), *[per_axis(each, 3) for each in others]]


def _average_parameters(
    kernel: Any, stride: Any, padding: Any, ceil_mode: bool, count_include_pad: bool, divisor: int | None
) -> Parameters:
    return [*_window(kernel, stride, padding, count_include_pad), [divisor, 1, 1] if divisor else [0, 0, 0]]


def _average(pool: Op, input: Tensor, axes: int, kind: str, parameters: Parameters = ()) -> Tensor:
    last = is_channels_last(input, axes)
    return linear(pool, lambda grad, shape: spread(grad, kind, shape[-axes:], parameters, channels_last=last), input)


def _maximum(pool: Op, input: Tensor, axes: int, kind: str, parameters: Parameters, return_indices: bool) -> Any:
    if not tracked(input):
        return NotImplemented
    last = is_channels_last(input, axes)
    result = selected(
        pool,
        lambda cells, indices: pick(cells, indices, axes),
        lambda grad, shape, at: spread(grad, kind, shape[-axes:], parameters, chosen=at, channels_last=last),
        input,
    )
    return result if return_indices else result[0]


def pick(cells: Tensor, indices: Tensor, axes: int) -> Tensor:
    """The cells that a pooling op's `indices` name."""
    return cells.flatten(-axes).gather(-1, indices.flatten(-axes)).view(indices.shape)


def _adaptive_avg_pool(original: Op, axes: int) -> Op:
    def ours(input: Tensor, output_size: Any) -> Any:
        if all(size == 1 for size in per_axis(output_size, axes)):
            return NotImplemented  # Torch takes a mean.
        return _average(lambda x: original(x, output_size), input, axes, "adaptive")

    return equivalent(original)(ours)


def _adaptive_max_pool(original: Op, axes: int) -> Op:
    def ours(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        return _maximum(lambda x: original(x, output_size, True), input, axes, "adaptive", (), return_indices)

    return equivalent(original)(ours)


def _fractional_max_pool(original: Op, axes: int) -> Op:
    def ours(
        input: Tensor,
        kernel_size: Any,
        output_size: Any = None,
        output_ratio: Any = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> Any:
        def pool(x: Tensor) -> Any:
            return original(x, kernel_size, output_size, output_ratio, True, _random_samples)

        return _maximum(pool, input, axes, "fractional", [per_axis(kernel_size, axes)], return_indices)

    return equivalent(original)(ours)


adaptive_avg_pool1d = _adaptive_avg_pool(F.adaptive_avg_pool1d, 1)
adaptive_avg_pool2d = _adaptive_avg_pool(F.adaptive_avg_pool2d, 2)
adaptive_avg_pool3d = _adaptive_avg_pool(F.adaptive_avg_pool3d, 3)
adaptive_max_pool1d = _adaptive_max_pool(F.adaptive_max_pool1d, 1)
adaptive_max_pool2d = _adaptive_max_pool(F.adaptive_max_pool2d, 2)
adaptive_max_pool3d = _adaptive_max_pool(F.adaptive_max_pool3d, 3)
fractional_max_pool2d = _fractional_max_pool(F.fractional_max_pool2d, 2)
fractional_max_pool3d = _fractional_max_pool(F.fractional_max_pool3d, 3)


@equivalent(F.avg_pool3d)
def avg_pool3d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    options = (kernel_size, [] if stride is None else stride, padding, ceil_mode, count_include_pad, divisor_override)
    return _average(lambda x: F.avg_pool3d(x, *options), input, 3, "average", _average_parameters(*options))


@equivalent(F.max_pool3d)
def max_pool3d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    def pool(x: Tensor) -> Any:
        # In deterministic mode, the public function takes a slow detour.
        steps = [] if stride is None else stride
        return torch._C._nn.max_pool3d_with_indices(x, kernel_size, steps, padding, dilation, ceil_mode)

    return _maximum(pool, input, 3, "dilated", _window(kernel_size, stride, padding, dilation), return_indices)


@equivalent(F.lp_pool3d)
def lp_pool3d(input: Tensor, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False) -> Any:
    if not tracked(input) or norm_type == 0:
        return NotImplemented
    if abs(norm_type) == float("inf"):
        sign = 1 if norm_type > 0 else -1
        return sign * max_pool3d(sign * input.abs(), kernel_size, stride, ceil_mode=ceil_mode)
    depth, height, width = per_axis(kernel_size, 3)
    mean = avg_pool3d(input.pow(norm_type), kernel_size, stride, 0, ceil_mode)
    # This changes no value. It stops the infinite slope of the root at zero from reaching the input.
    mean = mean.sign() * mean.abs().relu()
    return (mean * (depth * height * width)).pow(1 / norm_type)


@equivalent(F.local_response_norm)
def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Any:
    if not tracked(input) or input.dim() < 4 or not input.numel():
        return NotImplemented
    squares = (input * input).reshape(input.shape[0], 1, input.shape[1], input.shape[2], -1)
    mean = avg_pool3d(F.pad(squares, (0, 0, 0, 0, size // 2, (size - 1) // 2)), (size, 1, 1), 1)
    return input / (mean.view(input.shape) * alpha + k).pow(beta)
