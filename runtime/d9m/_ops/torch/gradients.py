"""The backward pass of pooling and resampling, in which each input cell collects its own gradient.

Torch's kernels go the other way: each output adds into the cells that it read, with atomics.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from d9m._ops.torch import routes
from d9m._ops.torch.registry import opaque
from d9m._ops.torch.sums import add_to_planes
from d9m._ops.torch.taps import AVERAGES, Axis, Taps, taps

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_KEPT_LENGTH = 2**14  # A longer axis is often of a new length each time.


def memory_format(rank: int, channels_last: bool) -> torch.memory_format:
    return _FORMATS[rank] if channels_last else torch.contiguous_format


def is_channels_last(tensor: Tensor, axes: int) -> bool:
    """Whether the strides of a batch with `axes` spatial axes are in channels-last order."""
    if axes < 2 or tensor.dim() != axes + 2:
        return False
    if torch.compiler.is_compiling():
        return not tensor.is_contiguous() and bool(tensor.is_contiguous(memory_format=_FORMATS[axes + 2]))
    return bool(torch._prims_common.suggest_memory_format(tensor) != torch.contiguous_format)


def spread(
    grad: Tensor,
    kind: str,
    sizes: Sequence[int],
    parameters: Sequence[Sequence[float]] = (),
    *,
    chosen: Tensor | None = None,
    channels_last: bool = False,
) -> Tensor:
    """The gradient of an input whose last axes have `sizes`.

    `kind` is one of those in `taps`, and each of its `parameters` has a value per axis. For a maximum, `chosen` holds
    the one cell of its window that each output took.
    """
    flat = [float(value) for values in parameters for value in values]
    return _spread(grad, chosen, kind, list(sizes), flat, channels_last)


def _empty(
    grad: Tensor, chosen: Tensor | None, kind: str, sizes: list[int], parameters: list[float], channels_last: bool
) -> Tensor:
    layout = memory_format(grad.dim(), channels_last)
    return torch.empty((*grad.shape[: -len(sizes)], *sizes), dtype=grad.dtype, device=grad.device, memory_format=layout)


@opaque("(Tensor grad, Tensor? chosen, str kind, SymInt[] sizes, float[] parameters, bool last) -> Tensor", _empty)
def _spread(
    grad: Tensor, chosen: Tensor | None, kind: str, sizes: list[int], parameters: list[float], channels_last: bool
) -> Tensor:
    result = _empty(grad, chosen, kind, sizes, parameters, channels_last)
    if not grad.numel() or not result.numel():
        return result.zero_()
    kernels = routes.triton_kernels(f"gradients.{kind}", grad, result.numel())
    if chosen is not None and not kernels:
        return result.copy_(add_to_planes(grad, chosen, sizes))

    rank, dtype, device = len(sizes), routes.working_type(grad), grad.device
    axes = tuple(Axis(size, grad.shape[i - rank], tuple(parameters[i::rank])) for i, size in enumerate(sizes))
    # Other streams could read a table before it is written. CUDA graphs, which must own their memory, use those too.
    shared = not grad.is_cuda or torch.cuda.current_stream(device) == torch.cuda.default_stream(device)
    small = sum(axis.size + axis.outputs for axis in axes) <= _KEPT_LENGTH
    build = _kept if shared and small and not routes.trial.name else _kept.__wrapped__
    if kernels:
        kernels.spread(result, grad, chosen, kind, build(kernels.tabulate, kind, axes, device), channels_last)
        return result
    tables = [build(taps, kind, axis, dtype, device) for axis in axes]
    return result.copy_(_spread_by_axis(grad.to(dtype), tables, kind in AVERAGES))


@functools.lru_cache(maxsize=256)
def _kept(build: Callable[..., Any], *arguments: Any) -> Any:
    return build(*arguments)


def _spread_by_axis(grad: Tensor, tables: list[Taps], averages: bool) -> Tensor:
    if averages:
        divisors = tables[0].weights
        for table in tables[1:]:
            divisors = divisors[..., None] * table.weights
        grad = grad / divisors
    for axis, table in enumerate(tables, -len(tables)):
        rows = grad.movedim(axis, 0)
        # `embedding_bag` sums each bag in one thread. The unused entries make one bag more.
        sums = torch.nn.functional.embedding_bag(
            table.outputs,
            rows.flatten(1).contiguous(),
            table.starts,
            mode="sum",
            per_sample_weights=None if averages else table.weights,
        )
        grad = sums[:-1].unflatten(1, rows.shape[1:]).movedim(0, axis)
    return grad
