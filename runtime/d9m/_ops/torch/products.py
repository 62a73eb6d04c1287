"""Products of rows that share an index."""

from typing import Any

import torch
from torch import Tensor

from d9m._ops.torch.linear import tracked
from d9m._ops.torch.registry import opaque
from d9m._ops.torch.sums import add_rows, take_rows


def multiply_rows(rows: Tensor, index: Tensor, size: int) -> Tensor:
    """Row `i` of the result is the product of the `rows` whose `index` is `i`."""
    return (_Product.apply if tracked(rows) else _product)(rows, index, size)


@opaque("(Tensor rows, Tensor index, SymInt size) -> Tensor", lambda rows, _, size: rows.new_empty(size, rows.shape[1]))
def _product(rows: Tensor, index: Tensor, size: int) -> Tensor:
    keys, order = index.sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(size + 1, device=index.device))
    rows = rows[order]
    if rows.is_floating_point():
        return torch.segment_reduce(rows, "prod", offsets=starts, unsafe=True, initial=1)
    # `segment_reduce` takes no other types. Each round doubles the run of rows that a row has taken in.
    reach = 1
    while reach < len(rows):
        same = (keys[reach:] == keys[:-reach])[:, None]
        rows[reach:] = torch.where(same, rows[reach:] * rows[:-reach], rows[reach:])
        reach *= 2
    return rows[starts[1:] - 1].masked_fill((starts[1:] == starts[:-1])[:, None], 1)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, size: int) -> Tensor:
        ctx.save_for_backward(rows, index)
        return _product(rows, index, size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, index = ctx.saved_tensors
        size, zero = grad.shape[0], rows == 0
        factors = rows.masked_fill(zero, 1)
        others = take_rows(grad * multiply_rows(factors, index, size).conj(), index) / factors.conj()
        other_zeros = take_rows(add_rows(zero.float(), index, size), index) > zero
        return others.masked_fill(other_zeros, 0), None, None
