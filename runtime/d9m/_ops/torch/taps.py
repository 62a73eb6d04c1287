"""For an op that works on each axis by itself: which outputs each input position feeds, and with what weight."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Axis(NamedTuple):
    size: int
    outputs: int
    parameters: tuple[float, ...]


class Taps(NamedTuple):
    """Input position `i` feeds `outputs[starts[i]:starts[i + 1]]`. Entries from `starts[-1]` on are unused."""

    starts: Tensor
    outputs: Tensor
    weights: Tensor


# Each kind of op is a function of (a column of output positions, input size, *parameters). It returns a row of input
# positions for each output, and their weights. A position outside the input is dropped.
_Reads = tuple[Tensor, Tensor]


def _window(first: Tensor, end: Tensor, width: int, dilation: int = 1) -> Tensor:
    inputs = first + dilation * torch.arange(width, device=first.device)
    return inputs.where(inputs < end, -1)


def _adaptive(at: Tensor, size: int) -> _Reads:
    count = len(at)
    first, end = at.long() * size // count, ((at.long() + 1) * size + count - 1) // count
    return _window(first, end, size // count + 2), end - first


def _average(at: Tensor, size: int, kernel: float, stride: float, pad: float, count_pad: float, fixed: float) -> _Reads:
    first = at * stride - pad
    end = (first + kernel).clamp(max=size + pad)
    divisor = end - first if count_pad else end.clamp(max=size) - first.clamp(min=0)
    return _window(first, end, int(kernel)), torch.full_like(at, fixed) if fixed else divisor


def _dilated(at: Tensor, size: int, kernel: float, stride: float, pad: float, dilation: float) -> _Reads:
    first = at * stride - pad
    return _window(first, first + kernel * dilation, int(kernel), int(dilation)), torch.ones_like(at)


def _fractional(at: Tensor, size: int, kernel: float) -> _Reads:
    """Every position that the window can cover. A random shift, computed in float32, moves it by less than one."""
    start = at * ((size - kernel) / (len(at) - 1)) if len(at) > 1 else at + (size - kernel)
    slack = 0.01 + size * 2**-20
    width = int(kernel + 2 * slack) + 3
    return _window((start - slack).floor(), (start + slack).ceil() + kernel, width), torch.ones_like(at)


def _reflect(at: Tensor, size: int, before: float) -> _Reads:
    return size - 1 - (size - 1 - (at - before).abs()).abs(), torch.ones_like(at)


def _replicate(at: Tensor, size: int, before: float) -> _Reads:
    return (at - before).clamp(0, size - 1), torch.ones_like(at)


def step(size: int, count: int, align_corners: float, scale: float) -> float:
    if align_corners:
        return (size - 1) / (count - 1) if count > 1 else 0.0
    return 1 / scale if scale > 0 else size / count


def _source(at: Tensor, size: int, align_corners: float, scale: float) -> Tensor:
    stride = step(size, len(at), align_corners, scale)
    return at * stride if align_corners else (at + 0.5) * stride - 0.5


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def cubic(distance: Tensor, a: float = -0.75) -> Tensor:
    """Keys's convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return near.where(distance <= 1, far.where(distance < 2, 0))


def _linear(at: Tensor, size: int, align_corners: float, scale: float) -> _Reads:
    source = _source(at, size, align_corners, scale).clamp(min=0)
    inputs = source.floor() + torch.arange(2, device=at.device)
    return inputs.clamp(max=size - 1), _triangle((inputs - source).abs())


def _cubic(at: Tensor, size: int, align_corners: float, scale: float) -> _Reads:
    source = _source(at, size, align_corners, scale)
    inputs = source.floor() + torch.arange(-1, 3, device=at.device)
    return inputs.clamp(0, size - 1), cubic((inputs - source).abs())


def _smooth(
    kernel: Callable[[Tensor], Tensor], radius: int, at: Tensor, size: int, align_corners: float, scale: float
) -> _Reads:
    stride = step(size, len(at), align_corners, scale)
    stretch = max(stride, 1.0)
    centre, reach = (at + 0.5) * stride, radius * stretch
    first, end = (centre - reach + 0.5).floor().clamp(min=0), (centre + reach + 0.5).floor().clamp(max=size)
    inputs = _window(first, end, 2 * math.ceil(reach) + 1)
    weights = kernel((inputs + 0.5 - centre).abs() / stretch).where(inputs >= 0, 0)
    total = weights.sum(1, keepdim=True)
    return inputs, weights / total.where(total != 0, 1)


_KINDS: dict[str, Callable[..., _Reads]] = {
    "adaptive": _adaptive,
    "average": _average,
    "dilated": _dilated,
    "fractional": _fractional,
    "reflect": _reflect,
    "replicate": _replicate,
    "linear": _linear,
    "cubic": _cubic,
    "smooth linear": functools.partial(_smooth, _triangle, 1),
    "smooth cubic": functools.partial(_smooth, functools.partial(cubic, a=-0.5), 2),
}

# The weights of these kinds are divisors, one per output. One division rounds less than three reciprocals do.
AVERAGES = frozenset({"adaptive", "average"})


def taps(kind: str, axis: Axis, dtype: torch.dtype, device: torch.device) -> Taps:
    """The table for an axis. It is built on the device, with no wait."""
    size, count, parameters = axis
    at = torch.arange(count, dtype=torch.float64, device=device)[:, None]
    inputs, weights = _KINDS[kind](at, size, *parameters)
    keys, order = inputs.where(inputs >= 0, size).int().flatten().sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(size + 1, dtype=torch.int32, device=device), out_int32=True)
    weights = weights.flatten() if kind in AVERAGES else weights.expand(inputs.shape).flatten()[order]
    return Taps(starts, (order // inputs.shape[1]).int(), weights.to(dtype))
