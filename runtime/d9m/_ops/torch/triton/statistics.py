"""The place of each row's median, and the bin of each value in a histogram."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from d9m._ops.torch.triton.launcher import blocks, launch

_TILE = 1024


def middles(result: Tensor, input: Tensor, dim: int, skip_nan: bool) -> None:
    length, stride = input.shape[dim], math.prod(input.shape[dim + 1 :])
    across = min(triton.next_power_of_2(length), _TILE if stride == 1 else 32)
    rows, down = result.numel(), _TILE // across
    launch(_select, blocks(rows, down), result, input, rows, length, stride, skip_nan, down, across)


def bin_numbers(values: Tensor, bins: int, low: float, high: float) -> Tensor:
    result = torch.empty_like(values, dtype=torch.int32)
    launch(_bin, blocks(len(values), _TILE), result, values, len(values), bins, low, high, _TILE)
    return result


@triton.jit
def _keys(rows: tl.tensor, live: tl.tensor, place: tl.tensor, length: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Integers in the order of the values. NaN comes last, as does all that lies beyond the row."""
    value = tl.load(rows + place * stride, live & (place < length), float("nan"))
    bits = value.to(tl.float32).to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where(size > 0x7F800000, 0x7F800001, tl.where(bits < 0, -size, size))


@triton.jit
def _count_below(
    bound: tl.tensor, rows: tl.tensor, live: tl.tensor, length: tl.tensor, stride: tl.tensor, ACROSS: tl.constexpr
) -> tl.tensor:
    counts = tl.zeros([rows.shape[0], ACROSS], tl.int32)
    for first in range(0, length, ACROSS):
        counts += (_keys(rows, live, first + tl.arange(0, ACROSS)[None, :], length, stride) < bound).to(tl.int32)
    return tl.sum(counts, 1)[:, None]


@triton.jit
def _select(
    result: tl.tensor,
    input: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    stride: tl.tensor,
    SKIP_NAN: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * DOWN + tl.arange(0, DOWN)[:, None]
    live, rows = row < count, input + row // stride * length * stride + row % stride
    numbers = _count_below(0x7F800001, rows, live, length, stride, ACROSS)
    rank = tl.maximum(numbers - 1, 0) // 2 if SKIP_NAN else tl.where(numbers < length, numbers, (length - 1) // 2)

    # Find the greatest key with at most `rank` keys below it, a bit at a time.
    key, below = tl.full([DOWN, 1], -(2**31), tl.int64), tl.zeros([DOWN, 1], tl.int32)
    leap = -key
    for _ in range(32):
        bound = tl.minimum(key + leap, 0x7F800002).to(tl.int32)
        found = _count_below(bound, rows, live, length, stride, ACROSS)
        key, below, leap = tl.where(found <= rank, key + leap, key), tl.where(found <= rank, found, below), leap >> 1

    # The answer is the number of places before the right one of the elements with that key.
    before = tl.zeros([DOWN, 1], tl.int32)
    for first in range(0, length, ACROSS):
        equal = (_keys(rows, live, first + tl.arange(0, ACROSS)[None, :], length, stride) == key).to(tl.int32)
        before += tl.sum((below + tl.cumsum(equal, 1) <= rank).to(tl.int32), 1)[:, None]
        below += tl.sum(equal, 1)[:, None]
    tl.store(result + row, before, live)


@triton.jit(do_not_specialize=["bins"])
def _bin(
    result: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    bins: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(values + at, at < count, 0.0).to(tl.float32)
    place = tl.div_rn((value - low) * bins, tl.cast(high, tl.float32) - tl.cast(low, tl.float32))
    place = tl.where((value >= low) & (value <= high), place, -1.0).to(tl.int32)
    tl.store(result + at, tl.minimum(place, bins - 1), at < count)
