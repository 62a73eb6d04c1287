"""`cumsum`, `cumprod` and `logcumsumexp`.

Over a single row, torch's blocks of threads take their carry from whichever earlier blocks have finished. Over several
rows, each has a block to itself. So we cut a single row into several.
"""

import math
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from d9m._ops.torch import routes
from d9m._ops.torch.dropin import Op, function_and_method
from d9m._ops.torch.registry import opaque, replaces

_ROW = 1024
_SCANS = {
    "cumsum": (torch.cumsum, torch.add, 0.0),
    "cumprod": (torch.cumprod, torch.mul, 1.0),
    "logcumsumexp": (torch.logcumsumexp, torch.logaddexp, -math.inf),
}


def _scan_flat(name: str, values: Tensor) -> Tensor:
    scan, combine, identity = _SCANS[name]
    length = len(values)
    if length <= _ROW:
        return scan(values.expand(2, -1), 1)[0]
    if length % _ROW:
        values = F.pad(values, (0, -length % _ROW), value=1.0)
    rows = scan(values.reshape(-1, _ROW), 1)
    carry = F.pad(_scan_flat(name, rows[:-1, -1]), (1, 0), value=identity)
    return combine(rows, carry[:, None]).flatten()[:length]


def _is_scan(input: Tensor, dim: Any) -> bool:
    return isinstance(dim, Integral) and -input.dim() <= int(dim) < input.dim() and input.shape[dim] > 1


def _scan_single_row(name: str, input: Tensor, dim: int, dtype: torch.dtype | None) -> Any:
    if not _is_scan(input, dim) or input.numel() != input.shape[dim]:
        return NotImplemented
    dtype = dtype or input.dtype
    if not dtype.is_floating_point and not dtype.is_complex:
        return NotImplemented
    values = input.to(dtype).flatten()
    wide = routes.working_type(values)
    if name == "cumprod" and wide == dtype:  # Each factor's rounding error stays in all later products.
        wide = torch.promote_types(wide, torch.float64)
    return _scan_flat(name, values.to(wide)).to(dtype).view(input.shape)


@replaces("cumprod", "cumprod_", "cumprod.out")
def _cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    return _scan_single_row("cumprod", input, dim, dtype)


@replaces("_logcumsumexp", "_logcumsumexp.out")
def _logcumsumexp(input: Tensor, dim: int) -> Any:
    return _scan_single_row("logcumsumexp", input, dim, None)


@opaque("(str name, Tensor input, int dim) -> Tensor", lambda name, input, dim: input.new_empty(input.shape))
def opaque_scan(name: str, input: Tensor, dim: int) -> Tensor:
    result = _scan_single_row(name, input, dim, None)
    return (_SCANS[name][0](input, dim) if result is NotImplemented else result).to(input.dtype).contiguous()


class _CompiledScan(torch.autograd.Function):
    """The compiler splits long scans of any shape in the way that varies, in the backward pass too."""

    @staticmethod
    def forward(ctx: Any, name: str, input: Tensor, dim: int) -> Tensor:
        result = opaque_scan(name, input, dim)
        ctx.name, ctx.dim = name, dim
        if name != "cumsum":
            ctx.save_for_backward(input, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        name, dim = ctx.name, ctx.dim

        def from_the_end(scan: str, values: Tensor) -> Tensor:
            return opaque_scan(scan, values.flip(dim), dim).flip(dim)

        if name == "cumsum":
            return None, from_the_end(name, grad), None
        input, result = ctx.saved_tensors
        if name == "logcumsumexp":
            gain = from_the_end(name, (grad.log() - result).masked_fill(grad <= 0, -math.inf))
            loss = from_the_end(name, ((-grad).log() - result).masked_fill(grad >= 0, -math.inf))
            return None, (gain + input).exp() - (loss + input).exp(), None
        # Before the first zero, divide the factor out. At it, multiply again without it. After it, nothing has effect.
        zeros = (input == 0).cumsum(dim)
        first = (input == 0) & (zeros == 1)
        without = from_the_end("cumsum", grad * opaque_scan(name, input.masked_fill(first, 1), dim))
        return (
            None,
            torch.where(zeros == 0, from_the_end("cumsum", grad * result) / input, without.where(first, 0)),
            None,
        )


def _equivalents(name: str) -> tuple[Op, Op]:
    original = _SCANS[name][0]

    def ours(input: Tensor, dim: int, **options: Any) -> Any:
        if not _is_scan(input, dim):
            return NotImplemented
        # On an empty slice, the original checks the options and says what autocast makes of the type.
        dtype = original(input.detach().narrow(dim, 0, 0), dim, **options).dtype
        if torch.compiler.is_compiling() and dtype.is_floating_point:
            return _CompiledScan.apply(name, input.to(dtype), dim)
        return _scan_single_row(name, input, dim, dtype)

    return function_and_method(name, ours)


cumsum, cumsum_method = _equivalents("cumsum")
cumprod, cumprod_method = _equivalents("cumprod")
logcumsumexp, logcumsumexp_method = _equivalents("logcumsumexp")
