"""Derivatives of any order for ops that are linear in their input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Map = Callable[..., Tensor]


def tracked(*tensors: Tensor) -> bool:
    """Whether autograd records an op on these tensors."""
    return bool(torch.is_grad_enabled()) and any(tensor.requires_grad for tensor in tensors)


def linear(apply: Map, transpose: Map, input: Tensor, *constants: Tensor) -> Tensor:
    """`apply(input, *constants)`, whose gradient is `transpose(grad, input.shape, *constants)`.

    The shape is passed because the compiler fails on a closure over a size that only the backward pass uses.
    """
    if tracked(input):
        return _Linear.apply(apply, transpose, input, *constants)
    return apply(input, *constants)


def selected(select: Map, pick: Map, transpose: Map, input: Tensor, *constants: Tensor) -> tuple[Tensor, Tensor]:
    """`select(input, *constants)`, which returns indices and the values of the linear map `pick`.

    The indices come first among the constants of `pick` and `transpose`.
    """
    values, indices = _Selected.apply(select, pick, transpose, input, *constants)
    return values, indices


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, apply: Map, transpose: Map, input: Tensor, *constants: Tensor) -> Tensor:
        ctx.maps, ctx.shape = (apply, transpose), input.shape
        ctx.count = len(constants)  # Under checkpointing, saved tensors can be read only once.
        ctx.save_for_backward(*constants)
        return own(apply(input, *constants))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, _gradient(ctx, grad), *[None] * ctx.count


class _Selected(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, select: Map, pick: Map, transpose: Map, input: Tensor, *constants: Tensor) -> Any:
        values, indices = select(input, *constants)
        ctx.maps, ctx.shape = (pick, transpose), input.shape
        ctx.count = len(constants)
        ctx.save_for_backward(indices, *constants)
        ctx.mark_non_differentiable(indices)
        ctx.set_materialize_grads(False)  # Otherwise each backward pass fills a gradient for the indices.
        return own(values), indices

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        return None, None, None, None if grad is None else _gradient(ctx, grad), *[None] * ctx.count


def _gradient(ctx: Any, grad: Tensor) -> Tensor:
    apply, transpose = ctx.maps
    shape = ctx.shape
    return linear(
        lambda each, *constants: transpose(each, shape, *constants),
        lambda each, _, *constants: apply(each, *constants),
        grad,
        *ctx.saved_tensors,
    )


def own(result: Tensor) -> Tensor:
    """Autograd forbids in-place changes to a view that a custom function returns."""
    return result if torch.compiler.is_compiling() else result.detach()
