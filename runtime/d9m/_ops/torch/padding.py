"""Reflect and replicate padding, and `stft`, which pads. The forward pass is torch's own."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from d9m._ops.torch import routes
from d9m._ops.torch.dropin import PLAIN, Op, equivalent, function_and_method
from d9m._ops.torch.gradients import spread
from d9m._ops.torch.linear import linear, tracked
from d9m._ops.torch.registry import opaque, replaces


# Torch has a deterministic kernel for two axes, but it is wrong where a pad is negative or two pads overlap.
@replaces("reflection_pad1d_backward", "reflection_pad2d_backward", "reflection_pad3d_backward")
def _reflection_pad_backward(grad: Tensor, input: Tensor, padding: list[int]) -> Tensor:
    return _unpad(grad, padding, True)


@replaces("replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward")
def _replication_pad_backward(grad: Tensor, input: Tensor, padding: list[int]) -> Tensor:
    return _unpad(grad, padding, False)


def _input_sizes(grad: Tensor, padding: Sequence[int]) -> list[int]:
    axes = range(len(padding) // 2 - 1, -1, -1)
    return [grad.shape[-1 - axis] - padding[2 * axis] - padding[2 * axis + 1] for axis in axes]


def _empty(grad: Tensor, padding: list[int], reflect: bool) -> Tensor:
    return grad.new_empty((*grad.shape[: -(len(padding) // 2)], *_input_sizes(grad, padding)))


@opaque("(Tensor grad, SymInt[] padding, bool reflect) -> Tensor", _empty)
def _unpad(grad: Tensor, padding: list[int], reflect: bool) -> Tensor:
    kind = "reflect" if reflect else "replicate"
    if routes.triton_kernels(f"gradients.{kind}", grad):
        return spread(grad, kind, _input_sizes(grad, padding), [padding[-2::-2]])
    total = grad.to(routes.working_type(grad)) if len(padding) > 2 else grad
    for axis in range(len(padding) // 2):
        total = _fold(total, -1 - axis, padding[2 * axis], padding[2 * axis + 1], reflect)
    return total.to(grad.dtype)


def _fold(grad: Tensor, dim: int, before: int, after: int, reflect: bool) -> Tensor:
    if before < 0 or after < 0:  # Torch crops what it has padded.
        grad = F.pad(grad, (*[0, 0] * (-1 - dim), max(-before, 0), max(-after, 0)))
        before, after = max(before, 0), max(after, 0)
    size = grad.shape[dim] - before - after
    head, body, tail = grad.split([before, size, after], dim)
    total = body.clone(memory_format=torch.contiguous_format)
    for border, edge, mirror in ((head, 0, 1), (tail, size - 1, size - 1 - after)):
        if not border.shape[dim]:
            continue
        if reflect:
            total.narrow(dim, mirror, border.shape[dim]).add_(border.flip(dim))
        else:
            total.narrow(dim, edge, 1).add_(border.sum(dim, keepdim=True, dtype=routes.working_type(grad)))
    return total


def replicate(input: Tensor, padding: Sequence[int]) -> Tensor:
    """The kernel that `F.pad` avoids in deterministic mode."""
    if type(input) in PLAIN:
        return torch._C._nn.pad(input, padding, "replicate", None)
    return _pad(input, padding, "replicate", None)  # The compiler would decompose the kernel's backward pass.


@equivalent(F.pad)
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    if mode not in ("reflect", "replicate") or not tracked(input):
        return NotImplemented
    return _pad(input, pad, mode, value)


def _pad(input: Tensor, pad: Sequence[int], mode: str, value: float | None) -> Tensor:
    padding, reflect = list(pad), mode == "reflect"
    return linear(
        lambda x: torch._C._nn.pad(x, pad, mode, value), lambda grad, _: _unpad(grad, padding, reflect), input
    )


@opaque("(Tensor frames, SymInt[] shape, SymInt hop) -> Tensor", lambda frames, shape, hop: frames.new_empty(shape))
def _overlap(frames: Tensor, shape: list[int], hop: int) -> Tensor:
    return torch.ops.aten.unfold_backward(frames, shape, len(shape) - 1, frames.shape[-1], hop)


def framed_stft(
    transform: Op, signal: Tensor, n_fft: int, hop_length: int | None, win_length: int | None, *more: Any
) -> Any:
    """`torch._VF.stft`, which is `transform`, of a signal that is already centred."""
    *options, align_to_window = more
    hop = n_fft // 4 if hop_length is None else hop_length
    if align_to_window and win_length:
        signal = F.pad(signal, ((n_fft - win_length) // 2,) * 2)
    if not tracked(signal) or signal.dim() not in (1, 2) or not 0 < hop < n_fft <= signal.shape[-1]:
        return NotImplemented
    # Torch cuts overlapping frames with `as_strided`, whose gradient is an `index_add_`. That of `unfold` is a gather.
    frames = linear(
        lambda x: x.unfold(-1, n_fft, hop).contiguous(), lambda grad, shape: _overlap(grad, shape, hop), signal
    )
    return transform(frames.flatten(-2), n_fft, n_fft, win_length, *options)


def _stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if not tracked(input) or input.dim() not in (1, 2) or (center and align_to_window is not None):
        return NotImplemented
    signal = pad(input[None], (n_fft // 2, n_fft // 2), pad_mode)[0] if center else input

    def transform(x: Tensor, size: int, hop: int | None, length: int | None, align: Any = None) -> Tensor:
        return torch.stft(x, size, hop, length, window, False, pad_mode, normalized, onesided, return_complex, align)

    result = framed_stft(transform, signal, n_fft, hop_length, win_length, align_to_window)
    return transform(signal, n_fft, hop_length, win_length, align_to_window) if result is NotImplemented else result


stft, stft_method = function_and_method("stft", _stft)
