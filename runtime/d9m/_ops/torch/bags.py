"""`embedding_bag` with `mode="max"`. The forward pass is torch's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from d9m._ops.torch.dropin import equivalent
from d9m._ops.torch.linear import selected, tracked
from d9m._ops.torch.registry import replaces
from d9m._ops.torch.sums import scatter_sum

_MAX = 2


@replaces("_embedding_bag_dense_backward")
def _embedding_bag_dense_backward(
    grad: Tensor,
    indices: Tensor,
    bag_of_index: Tensor,
    bag_sizes: Tensor,
    chosen: Tensor,
    rows: int,
    scale_grad_by_freq: bool,
    mode: int,
    per_sample_weights: Tensor | None,
    padding_idx: int = -1,
) -> Any:
    return _route(grad, _filled(chosen, bag_sizes, len(grad)), rows) if mode == _MAX else NotImplemented


def _filled(chosen: Tensor, bag_sizes: Tensor, bags: int) -> Tensor:
    """The row that each bag took in each column, and -1 for an empty bag."""
    return chosen[:bags].long().where(bag_sizes[:bags, None] > 0, -1)


def _route(grad: Tensor, chosen: Tensor, rows: int) -> Tensor:
    return scatter_sum(grad[None], 1, chosen[None], rows)[0]


def _pick(weight: Tensor, chosen: Tensor) -> Tensor:
    return weight.gather(0, chosen.clamp(min=0)).where(chosen >= 0, 0)


def _maxima(weight: Tensor, indices: Tensor, offsets: Tensor, last_offset: bool, padding_idx: int | None) -> Any:
    rows = weight.shape[0]
    if padding_idx is not None and not -rows <= padding_idx < rows:
        return NotImplemented

    def select(table: Tensor) -> tuple[Tensor, Tensor]:
        padding = -1 if padding_idx is None else padding_idx % rows
        values, _, sizes, chosen = torch._embedding_bag(
            table, indices.contiguous(), offsets.contiguous(), False, _MAX, False, None, last_offset, padding
        )
        return values, _filled(chosen, sizes, values.shape[0])

    return selected(select, _pick, lambda grad, shape, chosen: _route(grad, chosen, shape[0]), weight)[0]


@equivalent(F.embedding_bag)
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    if mode != "max" or not tracked(weight) or weight.dim() != 2:
        return NotImplemented
    if scale_grad_by_freq or sparse or per_sample_weights is not None:
        return NotImplemented
    if input.dim() == 2 and offsets is None and input.shape[1]:
        offsets = torch.arange(0, input.numel(), input.shape[1], dtype=input.dtype, device=input.device)
        input, include_last_offset = input.flatten(), False
    if input.dim() != 1 or offsets is None or offsets.dim() != 1:
        return NotImplemented
    if max_norm is not None:
        torch.embedding_renorm_(weight.detach(), input, max_norm, norm_type)
    return _maxima(weight, input, offsets, include_last_offset, padding_idx)


@equivalent(torch.embedding_bag, "d9m.torch")
def raw_embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    if mode != _MAX or not tracked(weight) or sparse:
        return NotImplemented
    options = (scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset, padding_idx)
    _, *others = torch.embedding_bag(weight.detach(), indices, offsets, *options)
    return _maxima(weight, indices, offsets, include_last_offset, padding_idx), *others
