"""`scatter`, `scatter_reduce` and `index_reduce`."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from d9m._ops.torch import routes
from d9m._ops.torch.dropin import function_and_method, in_place
from d9m._ops.torch.indexing import put
from d9m._ops.torch.products import multiply_rows
from d9m._ops.torch.registry import replaces
from d9m._ops.torch.sums import add_rows, count

_OLD_NAMES = {"add": "sum", "multiply": "prod"}


def _combine(cells: Tensor, index: Tensor, rows: Tensor, reduce: str, include_self: bool) -> Tensor:
    """Reduce `rows` into the rows of `cells` that `index` names."""
    size, dtype = cells.shape[0], routes.working_type(cells)
    result = (multiply_rows if reduce == "prod" else add_rows)(rows.to(dtype), index, size)
    if include_self:
        result = result * cells if reduce == "prod" else result + cells
    if reduce == "mean" or not include_self:
        counts = count(index, size)[:, None]
        if reduce == "mean":
            divisor = counts + 1 if include_self else counts.clamp(min=1)
            result = result / divisor if dtype.is_floating_point or dtype.is_complex else result // divisor
        if not include_self:
            result = torch.where(counts > 0, result, cells)
    return result.to(cells.dtype)


def _fits(input: Tensor, dim: Any, index: Any, source: Any) -> bool:
    """The checks that all these ops share. An empty index leaves nothing to reduce."""
    if not isinstance(dim, Integral) or not isinstance(index, Tensor) or not isinstance(source, Tensor):
        return False
    rank = max(input.dim(), 1)
    return bool(
        -rank <= int(dim) < rank
        and index.dtype in (torch.int32, torch.int64)
        and source.dtype == input.dtype
        and index.device == source.device == input.device
        and max(source.dim(), 1) == rank
        and index.numel()
        and input.numel()
    )


def _flatten(input: Tensor, dim: Any, index: Any, src: Any) -> tuple[Tensor, Tensor] | None:
    """The flat position and the value of each write of a scatter, unless torch would reject it."""
    if not _fits(input, dim, index, src) or max(index.dim(), 1) != max(input.dim(), 1):
        return None
    input, index, src = torch.atleast_1d(input, index, src)
    for axis, length in enumerate(index.shape):
        if length > src.shape[axis] or (axis != dim % input.dim() and length > input.shape[axis]):
            return None
        src = src.narrow(axis, 0, length)
    positions = torch.arange(input.numel(), device=input.device).view(input.shape).gather(dim, index)
    return positions.flatten(), src.flatten()


def _scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce not in ("sum", "prod", "mean") or (writes := _flatten(input, dim, index, src)) is None:
        return NotImplemented
    return _combine(input.reshape(-1, 1), writes[0], writes[1][:, None], reduce, include_self).view(input.shape)


def _scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Any:
    if reduce is None:
        writes = _flatten(input, dim, index, src) if getattr(src, "ndim", 0) else None
        return NotImplemented if writes is None else put(input, *writes)
    src = value if src is None else src
    if isinstance(src, int | float | complex) and isinstance(index, Tensor):
        src = input.new_full(index.shape, src)
    return _scatter_reduce(input, dim, index, src, _OLD_NAMES.get(reduce, ""))


@replaces("index_reduce", "index_reduce_", "index_reduce.out")
def _index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    if reduce not in ("prod", "mean", "amax", "amin") or not isinstance(index, Tensor) or index.dim() > 1:
        return NotImplemented
    if not _fits(input, dim, index, source):
        empty = isinstance(source, Tensor) and not source.numel() and source.dtype == input.dtype
        return input.clone() if empty and (not index.numel() or not input.numel()) else NotImplemented
    cells, rows = (each.movedim(dim, 0) for each in torch.atleast_1d(input, source))
    if rows.shape != (index.numel(), *cells.shape[1:]):
        return NotImplemented
    flat, rows, index = cells.reshape(cells.shape[0], -1), rows.reshape(rows.shape[0], -1), index.flatten().long()
    if reduce in ("amax", "amin"):  # Any order gives the same extreme, and torch lets `scatter_reduce` find it.
        result = flat.scatter_reduce(0, index[:, None].expand_as(rows), rows, reduce, include_self=include_self)
    else:
        index = torch.arange(flat.shape[0], device=index.device).index_select(0, index)  # This checks the range.
        result = _combine(flat, index, rows, reduce, include_self)
    return result.reshape(cells.shape).movedim(0, dim).reshape(input.shape).contiguous()


@replaces("scatter_reduce.two", "scatter_reduce_.two", "scatter_reduce.two_out")
def _scatter_product(input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, **options: bool) -> Any:
    return _scatter_reduce(input, dim, index, src, reduce, **options) if reduce == "prod" else NotImplemented


@replaces("scatter.reduce", "scatter_.reduce", "scatter.reduce_out")
def _scatter_multiply(input: Tensor, dim: int, index: Tensor, src: Tensor, *, reduce: str) -> Any:
    return _scatter(input, dim, index, src, reduce=reduce) if reduce == "multiply" else NotImplemented


scatter, scatter_method = function_and_method("scatter", _scatter)
scatter_reduce, scatter_reduce_method = function_and_method("scatter_reduce", _scatter_reduce)
index_reduce, index_reduce_method = function_and_method("index_reduce", _index_reduce)
scatter_ = in_place("scatter_", _scatter)
scatter_reduce_ = in_place("scatter_reduce_", _scatter_reduce)
index_reduce_ = in_place("index_reduce_", _index_reduce)
