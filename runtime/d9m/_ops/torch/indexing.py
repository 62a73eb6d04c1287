"""`take` and `put`. Where writes meet, the last one wins, as it does in one thread on the CPU."""

from typing import Any

import torch
from torch import Tensor

from d9m._ops.torch import routes
from d9m._ops.torch.dropin import equivalent, function_and_method
from d9m._ops.torch.linear import linear, tracked
from d9m._ops.torch.registry import opaque, replaces
from d9m._ops.torch.sums import is_crowded, scatter_sum


def check_range(index: Tensor, low: int, end: int, error: type[Exception], message: str) -> None:
    """Like torch's kernels, raise on the CPU, and on a GPU assert without waiting for it."""
    if not index.numel():
        return
    least, most = index.aminmax()
    if not index.is_cpu:
        torch._assert_async((least >= low) & (most < end), message.format(index="an index"))
    elif least < low or most >= end:
        raise error(message.format(index=int(least if least < low else most)))


def write_last(cells: Tensor, index: Tensor, values: Tensor) -> None:
    """`cells[index] = values`, for flat tensors and an index that is not negative."""
    if not torch.are_deterministic_algorithms_enabled():  # In that mode, `index_put_` keeps the last write itself.
        order = torch.arange(len(index), device=index.device)
        last = index.new_empty(len(cells)).scatter_reduce_(0, index, order, "amax", include_self=False)
        values = values[last[index]]
    cells.index_put_((index,), values)


def _check(input: Tensor, index: Tensor, source: Tensor) -> None:
    """Torch refuses `put_` in deterministic mode before it looks at the arguments."""
    if index.dtype != torch.int64:
        raise RuntimeError(f"put_(): Expected a long tensor for index, but got {index.dtype}")
    if input.dtype != source.dtype:
        raise RuntimeError(
            f"put_(): self and source expected to have the same dtype, not {input.dtype}, {source.dtype}"
        )
    if not input.device == index.device == source.device:
        raise RuntimeError("put_(): self, index and source expected to be in the same device")
    if index.numel() != source.numel():
        counts = f"source.numel() = {source.numel()}, index.numel() = {index.numel()}"
        raise IndexError(f"put_(): Expected source and index to have the same number of elements, but got {counts}")
    if index.numel() and not input.numel():
        raise IndexError("put_(): Tried to put elements into an empty tensor")


@replaces("put_", cpu_too=True)
def _put_(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    _check(input, index, source)
    if not index.numel():
        return input
    size = input.numel()
    work = input.contiguous()
    cells, index, values = work.view(-1), index.flatten(), source.flatten()
    name = "sums" if accumulate else "writes"
    kernels = routes.triton_kernels(name, values, size) if is_crowded(size, len(index)) else None
    if not kernels or index.is_cpu:  # On a GPU, the kernels assert this.
        message = f"out of range: tried to access {{index}} on a tensor of {size} elements"
        check_range(index, -size, size, IndexError, message)
    if kernels and accumulate:
        cells.add_(kernels.scatter_sum(values[None, None], 2, index[None, None], [1, 1, size], checked=True)[0, 0])
    elif kernels:
        kernels.write_last(cells[None], index.contiguous()[None], values.contiguous(), unpool=False)
    elif not accumulate:
        write_last(cells, index % size, values)
    elif input.device.type not in routes.DEVICES:
        cells.index_add_(0, index % size, values)  # On the CPU this is one loop.
    elif is_crowded(size, len(index)):
        cells.add_(scatter_sum(values[None, None], 2, (index % size)[None, None], size)[0, 0])
    else:
        cells.index_put_((index,), values, accumulate=True)
    return input if work is input else input.copy_(work)


@opaque(
    "(Tensor input, Tensor index, Tensor source, bool accumulate) -> Tensor",
    lambda input, *_: input.new_empty(input.shape),
)
def _put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return _put_(input.clone(memory_format=torch.contiguous_format), index, source, accumulate)


class _Put(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
        ctx.save_for_backward(index)
        ctx.accumulate, ctx.shape = accumulate, source.shape
        return _put(input, index, source, accumulate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (index,) = ctx.saved_tensors
        of_input = grad if ctx.accumulate else put(grad, index, grad.new_zeros(index.shape))
        return of_input, None, take(grad, index).reshape(ctx.shape), None


def _put_copy(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    if not isinstance(index, Tensor) or not isinstance(source, Tensor):
        return NotImplemented
    return (_Put.apply if tracked(input, source) else _put)(input, index, source, accumulate)


def _put_in_place(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    if not isinstance(index, Tensor) or not isinstance(source, Tensor):
        return NotImplemented
    if tracked(input, source) or torch.compiler.is_compiling():
        return input.copy_(_put_copy(input, index, source, accumulate))
    return _put_(input, index, source, accumulate)


def _take(input: Tensor, index: Tensor) -> Any:
    if not tracked(input) or not isinstance(index, Tensor):
        return NotImplemented
    return linear(torch.take, lambda grad, shape, at: _put(grad.new_zeros(shape), at, grad, True), input, index)


take, take_method = function_and_method("take", _take, cpu_too=True)
put, put_method = function_and_method("put", _put_copy, cpu_too=True)
put_ = equivalent(Tensor.put_, "d9m.torch.Tensor", cpu_too=True)(_put_in_place)
