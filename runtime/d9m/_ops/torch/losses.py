"""`cross_entropy` and `nll_loss`. Above two dimensions, torch adds up the loss with atomics. We call `sum`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import _reduction

from d9m._ops.torch import routes
from d9m._ops.torch.dropin import equivalent
from d9m._ops.torch.registry import replaces

_NONE, _MEAN = 0, 1


@replaces("nll_loss2d_forward")
def _nll_loss2d_forward(input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> Any:
    if reduction == _NONE:
        return NotImplemented
    losses = torch.ops.aten.nll_loss2d_forward(input, target, weight, _NONE, ignore_index)[0]
    count = _total_weight(target, weight, ignore_index)
    return _reduce(losses, count if reduction == _MEAN else None), count.to(input.dtype)


@replaces("nll_loss2d_backward")
def _nll_loss2d_backward(
    grad: Tensor, input: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, count: Tensor
) -> Any:
    """In float16, the count of a large image is infinite, and torch's kernel would give zeros."""
    if reduction != _MEAN or input.dtype != torch.float16:
        return NotImplemented
    share = (grad.float() / _total_weight(target, weight, ignore_index)).half().expand(target.shape)
    return torch.ops.aten.nll_loss2d_backward(share, input, target, weight, _NONE, ignore_index, count)


def _total_weight(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    labels = target.long()
    counted = labels != ignore_index
    if weight is None:
        return counted.sum()
    return weight[labels.where(counted, 0)].where(counted, 0).sum(dtype=routes.working_type(weight))


def _reduction_to_replace(input: Tensor, target: Tensor, size_average: Any, reduce: Any, reduction: str) -> str | None:
    if input.dim() < 3 or target.is_floating_point() or not input.numel():
        return None
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce)
    return {"mean": "mean", "elementwise_mean": "mean", "sum": "sum"}.get(reduction)


def _reduce(losses: Tensor, count: Tensor | None) -> Tensor:
    """The sum, or with a `count` the mean."""
    total = losses.sum(dtype=routes.working_type(losses))
    return (total if count is None else total / count).to(losses.dtype)


@equivalent(F.cross_entropy)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    how = _reduction_to_replace(input, target, size_average, reduce, reduction)
    if how is None:
        return NotImplemented
    losses = F.cross_entropy(input, target, weight, None, ignore_index, None, "none", label_smoothing)
    return _reduce(losses, _total_weight(target, weight, ignore_index) if how == "mean" else None)


@equivalent(F.nll_loss)
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Any:
    how = _reduction_to_replace(input, target, size_average, reduce, reduction)
    if how is None:
        return NotImplemented
    losses = F.nll_loss(input, target, weight, None, ignore_index, None, "none")
    return _reduce(losses, _total_weight(target, weight, ignore_index) if how == "mean" else None)
