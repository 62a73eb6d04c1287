"""`median`, `nanmedian`, `histc` and `bincount`."""

import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from d9m._ops.torch import routes
from d9m._ops.torch.dropin import Op, function_and_method
from d9m._ops.torch.registry import opaque, replaces
from d9m._ops.torch.sums import scatter_sum


def _middle(input: Tensor, dim: Any, keepdim: bool, skip_nan: bool) -> Any:
    """Among equal values, the index is the one that a stable sort puts in the middle, as on the CPU."""
    if not isinstance(dim, Integral) or input.dtype == torch.bool or input.is_complex():
        return NotImplemented
    keys, known = input.detach(), input == input
    if input.is_floating_point():
        keys = keys.where(known, math.nan)  # NaN sorts last, but on CUDA only if its sign bit is clear.
    order = keys.argsort(dim=dim, stable=True)
    if not input.dim():
        return input.clone(), order
    length = input.shape[dim]
    if not length:
        raise IndexError(f"median(): Expected reduction dim {dim % input.dim()} to have non-zero size.")
    numbers = known.sum(dim, keepdim=True)
    rank = (numbers - 1).clamp(min=0) // 2 if skip_nan else numbers.where(numbers < length, (length - 1) // 2)
    indices = order.gather(dim, rank)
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


@opaque("(Tensor input, int bins, float low, float high) -> Tensor", lambda input, bins, *_: input.new_empty(bins))
def _histogram(input: Tensor, bins: int, low: float, high: float) -> Tensor:
    values = input.flatten().to(routes.working_type(input))
    if low == high and len(values):
        low, high = torch.stack(values.aminmax()).tolist()
    if low == high:
        low, high = low - 1, high + 1
    if not math.isfinite(low) or not math.isfinite(high):
        raise RuntimeError(f"torch.histc: range of [{low}, {high}] is not finite")
    if low > high:
        raise RuntimeError("torch.histc: max must be larger than min")
    if high - low < 2**-20 * abs(high):  # The range may vanish in float32.
        values = values.double()
    # The bounds are tensors because CUDA would multiply by the reciprocal of a number, and move values at the edges.
    width = values.new_full((), high) - values.new_full((), low)
    places = (values - low).mul_(bins).div_(width).clamp_(max=bins - 1)
    places = places.where((values >= low) & (values <= high), bins).int()
    return torch.bincount(places, minlength=bins + 1)[:bins].to(input.dtype)


@replaces("histc", "histc.out")
def _histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    if not input.is_floating_point():
        return NotImplemented
    if bins <= 0:
        raise RuntimeError(f"bins must be > 0, but got {bins}")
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
