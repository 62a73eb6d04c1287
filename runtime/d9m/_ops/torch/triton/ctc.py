"""The gradient of `ctc_loss`. A column of `samples` holds a sample's frames, its labels, and where these start."""

import triton
import triton.language as tl
from torch import Tensor

from d9m._ops.torch.triton.launcher import blocks, launch

_FRAMES = 16
_CLASSES = 64


def gradient(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    samples: Tensor,
    losses: Tensor,
    alpha: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    (steps, batch, classes), states = log_probs.shape, alpha.shape[2]
    result, shares = log_probs.new_empty(log_probs.shape), alpha.new_empty(batch, states // 2 + 1, steps)
    common = shares, log_probs, log_probs.stride(), targets, samples, losses, steps, batch, states, blank
    launch(_share, batch, *common, alpha, max(triton.next_power_of_2(states), 128))
    programs = batch * blocks(steps, _FRAMES) * blocks(classes, _CLASSES)
    launch(_subtract, programs, *common, result, grad, classes, zero_infinity, _FRAMES, _CLASSES)
    return result


@triton.jit(do_not_specialize=["steps", "batch", "states"])
def _share(
    shares: tl.tensor,
    log_probs: tl.tensor,
    strides: tl.tuple,
    targets: tl.tensor,
    samples: tl.tensor,
    losses: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    states: tl.tensor,
    blank: tl.tensor,
    alpha: tl.tensor,
    STATES: tl.constexpr,
) -> None:
    """The probability that a path is at a blank, and at each label, in each frame. States alternate between them."""
    sample, state = tl.program_id(0), tl.arange(0, STATES)
    frames, last = tl.load(samples + sample).to(tl.int32), 2 * tl.load(samples + batch + sample).to(tl.int32)
    labels, real = targets + tl.load(samples + 2 * batch + sample) + state // 2, (state % 2 == 1) & (state < last)
    label = tl.where(real, tl.load(labels, real, 0), blank)
    may_skip = real & (state + 2 < last) & (tl.load(labels + 1, real & (state + 2 < last), 0) != label)
    loss, rows = tl.load(losses + sample), shares + sample * (states // 2 + 1) * steps
    # The log probability of the rest of the path, after this frame.
    beta = tl.where((state == last) | (state == last - 1), 0.0, float("-inf"))
    for back in range(frames):
        frame = frames - 1 - back
        before = tl.load(alpha + (sample * steps + frame) * states + state, state <= last, float("-inf"))
        share = tl.exp(before + beta + loss)
        tl.store(rows + frame, tl.sum(tl.where(real | (state > last), 0.0, share)))
        tl.store(rows + (state // 2 + 1) * steps + frame, share, real)

        at = log_probs + frame.to(tl.int64) * strides[0] + sample.to(tl.int64) * strides[1] + label * strides[2]
        stay = beta + tl.load(at, state <= last, float("-inf"))
        step = tl.where(state < last, tl.gather(stay, (state + 1) % STATES, 0), float("-inf"))
        skip = tl.where(may_skip, tl.gather(stay, (state + 2) % STATES, 0), float("-inf"))
        most = tl.maximum(tl.maximum(stay, step), skip)
        most = tl.where(most == float("-inf"), 0.0, most)
        beta = tl.log(tl.exp(stay - most) + tl.exp(step - most) + tl.exp(skip - most)) + most


@triton.jit(do_not_specialize=["steps", "batch", "states"])
def _subtract(
    shares: tl.tensor,
    log_probs: tl.tensor,
    strides: tl.tuple,
    targets: tl.tensor,
    samples: tl.tensor,
    losses: tl.tensor,
    steps: tl.tensor,
    batch: tl.tensor,
    states: tl.tensor,
    blank: tl.tensor,
    result: tl.tensor,
    grad: tl.tensor,
    classes: tl.tensor,
    ZERO_INFINITY: tl.constexpr,
    FRAMES: tl.constexpr,
    CLASSES: tl.constexpr,
) -> None:
    """Each tile takes the shares of its classes from their probabilities, in the order of the labels."""
    sample, tile = tl.program_id(0) % batch, tl.program_id(0) // batch
    first = tile % tl.cdiv(classes, CLASSES) * CLASSES
    frame = tile // tl.cdiv(classes, CLASSES) * FRAMES + tl.arange(0, FRAMES)[:, None]
    own, live = first + tl.arange(0, CLASSES)[None, :], frame < tl.load(samples + sample)
    rows, labels = shares + sample * (states // 2 + 1) * steps + frame, targets + tl.load(samples + 2 * batch + sample)
    total = tl.where(own == blank, tl.load(rows, live, 0.0), 0.0)
    for place in range(tl.load(samples + batch + sample).to(tl.int32)):
        label = tl.load(labels + place)
        if label // CLASSES * CLASSES == first:
            total += tl.where(own == label, tl.load(rows + (place + 1) * steps, live, 0.0), 0.0)
    at = frame.to(tl.int64) * strides[0] + sample.to(tl.int64) * strides[1] + own.to(tl.int64) * strides[2]
    value = (tl.exp(tl.load(log_probs + at, live & (own < classes), 0.0)) - total) * tl.load(grad + sample)
    value = tl.where(tl.load(losses + sample) == float("inf"), 0.0 if ZERO_INFINITY else float("nan"), value)
    inside = (frame < steps) & (own < classes)
    tl.store(result + (frame * batch + sample) * classes + own, tl.where(live, value, 0.0), inside)
