"""`median`, `nanmedian`, `histc` and `bincount`."""

import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from d9m._ops.torch import routes
from d9m._ops.torch.dropin import Op, function_and_method
from d9m._ops.torch.registry import opaque, replaces
from d9m._ops.torch.sums import count, scatter_sum

_LONG_ROW = 2**16  # Longer rows are sorted: that is shared among blocks of threads, and a selection is not.


def _empty(input: Tensor, dim: int, skip_nan: bool) -> Tensor:
    return input.new_empty((*input.shape[:dim], 1, *input.shape[dim + 1 :]), dtype=torch.int64)


@opaque("(Tensor input, int dim, bool skip_nan) -> Tensor", _empty)
def _middles(input: Tensor, dim: int, skip_nan: bool) -> Tensor:
    result, length = _empty(input, dim, skip_nan), input.shape[dim]
    if length <= _LONG_ROW and (kernels := routes.triton_kernels("statistics.median", input)):
        kernels.middles(result, input.contiguous(), dim, skip_nan)
        return result
    known = input == input
    # NaN sorts last, but on CUDA only if its sign bit is clear.
    order = (input.where(known, math.nan) if input.is_floating_point() else input).argsort(dim=dim, stable=True)
    numbers = known.sum(dim, keepdim=True)
    rank = (numbers - 1).clamp(min=0) // 2 if skip_nan else numbers.where(numbers < length, (length - 1) // 2)
    return torch.gather(order, dim, rank, out=result)


def _middle(input: Tensor, dim: Any, keepdim: bool, skip_nan: bool) -> Any:
    """Among equal values, the index is the one that a stable sort puts in the middle, as on the CPU."""
    if not isinstance(dim, Integral) or input.dtype == torch.bool or input.is_complex():
        return NotImplemented
    if not input.dim():
        return input.clone(), input.argsort(dim=dim)
    if not input.size(dim):
        raise IndexError(f"median(): Expected reduction dim {dim % input.dim()} to have non-zero size.")
    indices = _middles(input.detach(), dim % input.dim(), skip_nan)
    values = input.gather(dim, indices)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


def _median(name: str) -> tuple[Op, Op]:
    pair, skip_nan = getattr(torch.return_types, name), name == "nanmedian"

    @replaces(f"{name}.dim", f"{name}.dim_values")
    def kernel(input: Tensor, dim: int, keepdim: bool = False) -> Any:
        return _middle(input, dim, keepdim, skip_nan)

    def ours(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        result = _middle(input, dim, keepdim, skip_nan)
        return result if result is NotImplemented else pair(result)

    return function_and_method(name, ours)


@opaque("(Tensor input, int bins) -> Tensor", lambda input, bins: input.new_empty(bins), waits=True)
def _histogram_of_all(input: Tensor, bins: int) -> Tensor:
    return _histogram(input, bins, *torch.stack(input.aminmax()).tolist())


@opaque("(Tensor input, int bins, float low, float high) -> Tensor", lambda input, bins, *_: input.new_empty(bins))
def _histogram(input: Tensor, bins: int, low: float, high: float) -> Tensor:
    if low == high:
        low, high = low - 1, high + 1
    if not math.isfinite(low) or not math.isfinite(high):
        raise RuntimeError(f"torch.histc: range of [{low}, {high}] is not finite")
    if low > high:
        raise RuntimeError("torch.histc: max must be larger than min")
    values, narrow = input.flatten(), high - low < 2**-20 * abs(high)  # Such a range may vanish in float32.
    if not narrow and (kernels := routes.triton_kernels("statistics.histc", values, bins)):
        return count(kernels.bin_numbers(values.contiguous(), bins, low, high), bins).to(input.dtype)
    values = values.to(torch.float64 if narrow else routes.working_type(values))
    # The width is a tensor because CUDA would multiply by the reciprocal of a number, and move values at the edges.
    places = (values - low).mul_(bins).div_(values.new_full((), high).sub_(low)).clamp_(max=bins - 1)
    return count(places.masked_fill_(values.clamp(low, high) != values, -1).long(), bins).to(input.dtype)


@replaces("histc", "histc.out")
def _histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    if not input.is_floating_point():
        return NotImplemented
    if bins <= 0:
        raise RuntimeError(f"bins must be > 0, but got {bins}")
    if min == max and input.numel():
        return _histogram_of_all(input.detach(), bins)
    return _histogram(input.detach(), bins, float(min), float(max))


@replaces("bincount")
def _bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    if weights is None:
        return NotImplemented
    counts = torch.bincount(input, minlength=minlength)  # Without weights, torch checks the rest and finds the size.
    if not input.numel():
        return counts
    if weights.shape != input.shape:
        raise RuntimeError("weights should be 1-d and have the same length as input")
    values = weights.detach() if weights.dtype == torch.float32 else weights.detach().double()
    return scatter_sum(values[None, None], 2, input.long()[None, None], counts.shape[0])[0, 0]


median, median_method = _median("median")
nanmedian, nanmedian_method = _median("nanmedian")
histc, histc_method = function_and_method("histc", _histc)
bincount, bincount_method = function_and_method("bincount", _bincount)
