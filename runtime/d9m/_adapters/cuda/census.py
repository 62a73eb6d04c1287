"""A Triton kernel that adds atomically, as a user's might."""

from typing import Any

import triton
import triton.language as tl

_BLOCK = 512


@triton.jit  # type: ignore[untyped-decorator]
def add_to_bins(values, bins, sums, length, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < length
    tl.atomic_add(sums + tl.load(bins + places, inside), tl.load(values + places, inside), inside)


def triton_bin_sums(values: Any, bins: Any, count: int) -> Any:
    sums = values.new_zeros(count)
    add_to_bins[(triton.cdiv(len(values), _BLOCK),)](values, bins, sums, len(values), _BLOCK)
    return sums
