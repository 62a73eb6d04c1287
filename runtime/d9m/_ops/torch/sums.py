"""Sums of values that share an index."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from d9m._ops.torch import routes
from d9m._ops.torch.linear import linear
from d9m._ops.torch.registry import opaque

_SMALL = 2**20


def is_crowded(cells: int, values: int) -> bool:
    """Whether scratch space for every cell costs less than sorting the values does."""
    return cells <= max(4 * values, _SMALL)


def _shape(values: Tensor, dim: int, size: int) -> list[int]:
    return [size if axis == dim else length for axis, length in enumerate(values.shape)]


@opaque(
    "(Tensor values, int dim, Tensor index, SymInt size) -> Tensor",
    lambda values, dim, index, size: values.new_empty(_shape(values, dim, size)),
)
def scatter_sum(values: Tensor, dim: int, index: Tensor, size: int) -> Tensor:
    """`scatter_add` of 3-d `values` into zeros that have `size` along `dim`.

    `index` broadcasts to `values`, and a value with a negative index is left out.
    """
    shape = _shape(values, dim, size)
    cells = math.prod(shape)
    if not cells or not values.numel():
        return values.new_zeros(shape)
    if is_crowded(cells, values.numel()) and (kernels := routes.triton_kernels("sums", values, cells)):
        return kernels.scatter_sum(values, dim, index, shape)

    # What is left out becomes a zero, and the zeros go to different cells: each cell is summed by one warp.
    kept, inner = index >= 0, math.prod(shape[dim + 1 :])

    def along(axis: int, step: int) -> Tensor:
        steps = torch.arange(0, values.shape[axis] * step, step, device=values.device)
        return steps.view(-1, *[1] * (2 - axis))

    places = index.long().where(kept, along(dim, 1) % size) * inner
    for axis in range(3):  # Torch checks each tensor of indices with several launches, so it gets only one.
        if axis != dim and shape[axis] > 1:
            places = places + along(axis, math.prod(shape[axis + 1 :]))
    places, values = places.expand(values.shape).flatten(), values.masked_fill(~kept, 0).flatten()
    return accumulate([cells], (places,), values).to(values.dtype).view(shape)


def accumulate(shape: list[int], places: tuple[Tensor, ...], values: Tensor) -> Tensor:
    """`index_put_` into zeros, which on CUDA sorts the indices. On the CPU it races for float32 alone."""
    dtype = routes.working_type(values)
    if values.is_cpu and dtype == torch.float32:
        dtype = torch.float64
    return values.new_zeros(shape, dtype=dtype).index_put_(places, values.to(dtype), accumulate=True)


def add_to_planes(values: Tensor, indices: Tensor, sizes: Sequence[int]) -> Tensor:
    """Sum `values` into planes whose axes have `sizes`, at the flat `indices` that a pooling op gives."""
    axes = len(sizes)
    shape = (1, math.prod(values.shape[:-axes]), math.prod(values.shape[-axes:]))
    total = scatter_sum(values.reshape(shape), 2, indices.reshape(shape), math.prod(sizes))
    return total.view(*values.shape[:-axes], *sizes)


def _gather(rows: Tensor, index: Tensor) -> Tensor:
    return rows.index_select(0, index)


def _add(rows: Tensor, index: Tensor, size: int) -> Tensor:
    return scatter_sum(rows[None], 1, index[None, :, None], size)[0]


def add_rows(rows: Tensor, index: Tensor, size: int) -> Tensor:
    """Row `i` of the result is the sum of the `rows` whose `index` is `i`."""
    return linear(lambda each, at: _add(each, at, size), lambda grad, _, at: _gather(grad, at), rows, index)


def take_rows(rows: Tensor, index: Tensor) -> Tensor:
    return linear(_gather, lambda grad, shape, at: _add(grad, at, shape[0]), rows, index)


@opaque("(Tensor index, SymInt size) -> Tensor", lambda index, size: index.new_empty(size))
def count(index: Tensor, size: int) -> Tensor:
    """How often each number below `size` occurs, with -1 left out. On CUDA `bincount` waits, and `index_add_` sorts."""
    if not index.numel():
        return index.new_zeros(size)
    if index.is_cpu:
        return torch.bincount(index + 1, minlength=size + 1)[1:].to(index.dtype, copy=True)
    return torch.histc(index, size, 0, size)
