"""`ctc_loss`. Torch's forward kernel is deterministic and gives alpha. On reversed frames and labels, it gives beta."""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from d9m._core.uncompiled import uncompiled
from d9m._ops.torch import routes
from d9m._ops.torch.dropin import equivalent
from d9m._ops.torch.linear import tracked
from d9m._ops.torch.registry import replaces

_REDUCTIONS = ("none", "mean", "sum")
_STATES = 4096  # The most that a Triton program keeps in its registers.


def _integers(lengths: Any) -> list[int]:
    return list(lengths.flatten().tolist() if isinstance(lengths, Tensor) else lengths)


@replaces("_ctc_loss_backward", "_ctc_loss_backward.Tensor")
@uncompiled
def _ctc_loss_backward(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    losses: Tensor,
    alpha: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor:
    (steps, batch, classes), device = log_probs.shape, log_probs.device
    frame_counts, label_counts = _integers(input_lengths), _integers(target_lengths)
    width = max(label_counts)
    targets = targets.to(device, torch.int64, non_blocking=True).contiguous()
    lengths = label_counts if targets.dim() == 1 else [targets.shape[1]] * batch
    samples = torch.tensor([frame_counts, label_counts, [0, *itertools.accumulate(lengths[:-1])]], device="cpu")
    samples = samples.to(device, non_blocking=True)
    if alpha.shape[2] <= _STATES and (
        kernels := routes.triton_kernels("ctc", log_probs, alpha.numel(), targets.numel())
    ):
        tensors = (each.contiguous() for each in (samples, losses, alpha))
        return kernels.gradient(grad.contiguous(), log_probs, targets, *tensors, blank, zero_infinity)

    frames, labels, starts = samples[:, :, None]
    time, place = torch.arange(steps, device=device), torch.arange(width, device=device)
    sample = torch.arange(batch, device=device)[:, None]

    # Column 0 is the blank, and then come the labels. The padding differs from column to column, to share the work.
    real = place < labels
    if targets.dim() == 1:
        targets = targets[(starts + place).where(real, 0)]
    columns = F.pad(targets[:, :width].where(real, place % classes), (1, 0), value=blank)
    emitted = log_probs.gather(2, columns.expand(steps, -1, -1))

    # The reversed problem has the columns for its classes. Equal neighbours share one, as no path may skip between.
    back_time, back_place = (frames - 1 - time).clamp_(min=0), (labels - 1 - place).clamp_(min=0)
    fresh = (columns[:, 1:] != columns[:, :-1]) | (place == 0)
    renamed = (fresh * (place + 1)).cummax(1).values.gather(1, back_place)
    beta = torch._ctc_loss(emitted[back_time.T, sample.T], renamed, frame_counts, label_counts)[1]

    # The probability that a path is in each state at each frame. States alternate between blanks and labels.
    state = torch.arange(2 * width + 1, device=device)
    share = beta[sample[:, :, None], back_time[:, :, None], (2 * labels - state).clamp_(min=0)[:, None]]
    del beta
    share.add_(alpha[:, :, : len(state)]).add_(losses[:, None, None])
    share[:, :, 0::2] -= emitted[:, :, :1].transpose(0, 1)
    share[:, :, 1::2] -= emitted[:, :, 1:].transpose(0, 1)
    share.exp_().masked_fill_((state > 2 * labels)[:, None], 0)
    shares = torch.cat([share[:, :, 0::2].sum(2, keepdim=True), share[:, :, 1::2]], 2).neg_()
    del share, emitted

    result = torch.exp(log_probs, out=log_probs.new_empty(log_probs.shape))
    cells = (sample * classes + columns).flatten()
    torch.ops.aten.index_put_(result.view(steps, -1), [None, cells], shares.transpose(0, 1).flatten(1), True)
    impossible = losses == math.inf
    result.mul_(grad.masked_fill(impossible, math.nan)[:, None])
    if zero_infinity:
        frames = frames.masked_fill(impossible[:, None], 0)
    if zero_infinity or min(frame_counts) < steps:
        result.masked_fill_((time >= frames).T[:, :, None], 0)
    return result


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, targets: Tensor, *options: Any) -> Tensor:
        losses, alpha = torch._ctc_loss(log_probs, targets, *options)
        ctx.save_for_backward(log_probs, targets, losses, alpha)
        ctx.options = options
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        log_probs, targets, losses, alpha = ctx.saved_tensors
        frames, labels, blank, zero_infinity = ctx.options
        result = _Gradient.apply(grad, log_probs, targets, frames, labels, losses, alpha, blank, zero_infinity)
        return result, None, None, None, None, None


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        return _ctc_loss_backward(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError("derivative for aten::_ctc_loss_backward is not implemented")


def _is_lengths(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
    return isinstance(value, list | tuple)


@equivalent(F.ctc_loss)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    if not tracked(log_probs) or reduction not in _REDUCTIONS or log_probs.dim() not in (2, 3):
        return NotImplemented
    if not _is_lengths(input_lengths) or not _is_lengths(target_lengths):
        return NotImplemented
    if log_probs.dtype in (torch.float16, torch.bfloat16) and torch.is_autocast_enabled(log_probs.device.type):
        log_probs = log_probs.float()
    batched = log_probs.dim() == 3
    frames, labels = _integers(input_lengths), _integers(target_lengths)
    targets = targets.to(log_probs.device, torch.int64)
    losses = _Losses.apply(log_probs if batched else log_probs[:, None], targets, frames, labels, blank, zero_infinity)
    losses = losses.masked_fill(losses == math.inf, 0) if zero_infinity else losses
    if reduction == "mean":
        return (losses / losses.new_tensor(labels).clamp_(min=1)).mean()
    if reduction == "sum":
        return losses.sum()
    return losses if batched else losses[0]


@equivalent(torch.ctc_loss, "d9m.torch")
def raw_ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> Any:
    if reduction not in (0, 1, 2):
        return NotImplemented
    return ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, _REDUCTIONS[reduction], zero_infinity)
