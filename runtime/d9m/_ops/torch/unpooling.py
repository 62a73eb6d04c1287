"""`max_unpool`. Where indices repeat, the last value wins."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from d9m._ops.torch import routes
from d9m._ops.torch.dropin import Op, equivalent, per_axis
from d9m._ops.torch.gradients import is_channels_last
from d9m._ops.torch.indexing import check_range, write_last
from d9m._ops.torch.linear import linear, tracked
from d9m._ops.torch.pooling import pick
from d9m._ops.torch.registry import opaque, replaces
from d9m._ops.torch.sums import add_to_planes


@replaces("max_unpool2d", "max_unpool2d.out", cpu_too=True)
def _max_unpool2d(input: Tensor, indices: Tensor, size: list[int]) -> Tensor:
    _check(input, indices, size, 2)
    return _keep_format(_unpool(input, indices, size), input, 2)


@replaces("max_unpool3d", "max_unpool3d.out", cpu_too=True)
def _max_unpool3d(input: Tensor, indices: Tensor, size: list[int], stride: list[int], padding: list[int]) -> Tensor:
    _check(input, indices, size, 3, stride)
    return _unpool(input, indices, size)


def _check(input: Tensor, indices: Tensor, size: list[int], axes: int, stride: Any = ()) -> None:
    """Torch refuses the op in deterministic mode before it looks at the arguments."""
    if indices.dtype != torch.int64:
        raise RuntimeError(f"elements in indices should be type int64 but got: {indices.dtype}")
    if len(size) != axes or any(length < 0 for length in size):
        raise RuntimeError(f"output_size must contain exactly {axes} non-negative elements, but got {size}")
    if not axes < input.dim() <= axes + 2:
        raise RuntimeError(f"Input to max_unpool should have {axes + 1} or {axes + 2} dimensions, not {input.dim()}")
    if input.shape != indices.shape:
        raise RuntimeError(f"Expected shape of indices to be {list(input.shape)}, but got {list(indices.shape)}")
    if any(length == 0 for length in input.shape[1:]):
        raise RuntimeError(f"Expected input to have non-zero size for non-batch dimensions, not {list(input.shape)}")
    if any(step <= 0 for step in stride):
        raise RuntimeError(f"strides should be greater than zero, but got stride: {stride}")


def _keep_format(result: Tensor, input: Tensor, axes: int) -> Tensor:
    """Of torch's kernels, only the CPU's for two axes keeps the memory format."""
    last = input.is_cpu and axes == 2 and is_channels_last(input, 2)
    return result.contiguous(memory_format=torch.channels_last) if last else result


def _empty(input: Tensor, indices: Tensor, size: list[int]) -> Tensor:
    return input.new_empty((*input.shape[: -len(size)], *size))


@opaque("(Tensor input, Tensor indices, SymInt[] size) -> Tensor", _empty)
def _unpool(input: Tensor, indices: Tensor, size: list[int]) -> Tensor:
    result, area = _empty(input, indices, size), math.prod(size)
    if not result.numel() or not input.numel():
        return result.zero_()
    cells, values = result.view(-1, area), input.flatten().contiguous()
    kernels = routes.triton_kernels("writes", input, result.numel())
    if not kernels or indices.is_cpu:  # On a GPU, the kernel asserts this.
        check_range(indices, 0, area, RuntimeError, f"Found an invalid max index: {{index}} (output size is {size})")
    indices = indices.contiguous().view(len(cells), -1)
    if kernels:
        kernels.write_last(cells, indices, values, unpool=True)
    else:
        planes = torch.arange(0, result.numel(), area, device=input.device)
        write_last(cells.zero_().view(-1), (indices + planes[:, None]).flatten(), values)
    return result


class _Unpool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, indices: Tensor, size: list[int]) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.axes = len(size)
        return _unpool(input, indices, size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        axes = ctx.axes
        gradient = linear(
            lambda cells, indices: pick(cells, indices, axes),
            lambda values, shape, indices: add_to_planes(values, indices, shape[-axes:]),
            grad,
            *ctx.saved_tensors,
        )
        return gradient, None, None


def _output_size(
    input: Tensor, axes: int, kernel: list[int], steps: list[int], padding: list[int], asked: Any
) -> list[int] | None:
    """The size that was asked for, or else the usual one. `None` if torch would reject the arguments."""
    if input.dim() < axes or not len(kernel) == len(steps) == len(padding) == axes:
        return None
    usual = [(input.shape[i - axes] - 1) * steps[i] + kernel[i] - 2 * padding[i] for i in range(axes)]
    size = usual if asked is None else list(asked[2:] if len(asked) == axes + 2 else asked)
    if len(size) != axes or any(size[i] < 0 or abs(size[i] - usual[i]) >= steps[i] for i in range(axes)):
        return None
    return size


def _max_unpool(original: Op, axes: int) -> Op:
    def ours(
        input: Tensor, indices: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, output_size: Any = None
    ) -> Any:
        kernel = per_axis(kernel_size, axes)
        steps = kernel if stride is None else per_axis(stride, axes)
        size = _output_size(input, axes, kernel, steps, per_axis(padding, axes), output_size)
        if size is None:
            return NotImplemented
        _check(input, indices, size, axes, steps if axes == 3 else ())
        if input.is_cpu and input.dtype in (torch.float16, torch.bfloat16) and torch.is_autocast_enabled("cpu"):
            input = input.float()
        return _keep_format((_Unpool.apply if tracked(input) else _unpool)(input, indices, size), input, axes)

    return equivalent(original, cpu_too=True)(ours)


max_unpool1d = _max_unpool(F.max_unpool1d, 1)
max_unpool2d = _max_unpool(F.max_unpool2d, 2)
max_unpool3d = _max_unpool(F.max_unpool3d, 3)
