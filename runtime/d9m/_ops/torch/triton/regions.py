"""Each tile of the input's gradient walks the boxes that touch it, in order. So nothing is added with atomics."""

import triton
import triton.language as tl
from torch import Tensor

from d9m._ops.torch.regions import NEAR_SAMPLES, Bins
from d9m._ops.torch.triton.launcher import blocks, launch

_SIDE = 8
_CHANNELS = 32
_BOXES = 128


def spread_bins(result: Tensor, grad: Tensor, rois: Tensor, bins: Bins, chosen: Tensor | None = None) -> None:
    """For a maximum, `chosen` holds the one cell that each bin took."""
    (batch, channels, height, width), depth = result.shape, grad.shape[1]
    block = min(triton.next_power_of_2(depth), _CHANNELS)
    launch(
        _collect,
        batch * channels // depth * blocks(depth, block) * blocks(height, _SIDE) * blocks(width, _SIDE),
        result,
        grad,
        rois,
        chosen,
        *grad.shape,
        height,
        width,
        bins.scale,
        RATIO=max(bins.ratio, 0),
        SAMPLES=bins.ratio if bins.ratio > 0 else NEAR_SAMPLES,
        ALIGNED=bins.aligned,
        WHOLE=bins.whole,
        SENSITIVE=channels != depth,
        SIDE=_SIDE,
        CHANNELS=block,
        BOXES=_BOXES,
    )


@triton.jit
def _as_in(rois: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Round as the forward pass does, which computes in the type of the boxes."""
    return value.to(rois.dtype.element_ty).to(tl.float32)


@triton.jit
def _end(at: tl.tensor, live: tl.tensor, scale: tl.tensor, ALIGNED: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    end = _as_in(at, tl.load(at, live, 0.0).to(tl.float32) * scale)
    if WHOLE:
        below = tl.floor(tl.abs(end))
        end = (below + tl.where(tl.abs(end) - below >= 0.5, 1.0, 0.0)) * tl.where(end < 0, -1.0, 1.0)
    return _as_in(at, end - 0.5) if ALIGNED else end


@triton.jit
def _axis(
    at: tl.tensor,
    live: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    corner: tl.tensor,
    extra: tl.tensor,
    ALIGNED: tl.constexpr,
    WHOLE: tl.constexpr,
    SIDE: tl.constexpr,
) -> tl.tuple:
    """A box's start, the length of its bins, and those from `first` to `end` that may touch the tile at `corner`."""
    start = _end(at, live, scale, ALIGNED, WHOLE)
    length = _as_in(at, _end(at + 2, live, scale, ALIGNED, WHOLE) - start + extra)
    length = _as_in(at, tl.div_rn(length if ALIGNED else tl.maximum(length, 1.0), tl.cast(count, tl.float32)))
    # A bin reaches one cell beyond its ends. A box may be inside out, or have no length.
    divisor = tl.where(length == 0, 1e-20, length)
    near, far = (corner - 1.5 - start) / divisor, (corner + SIDE + 0.5 - start) / divisor
    low = tl.minimum(tl.maximum(tl.floor(tl.minimum(near, far)), first), end)
    high = tl.minimum(tl.maximum(tl.floor(tl.maximum(near, far)) + 1, first), end)
    known = (near == near) & (far == far)
    return start, length, tl.where(known, low, 0).to(tl.int32), tl.where(known, high, 0).to(tl.int32)


@triton.jit
def _weight(
    rois: tl.tensor,
    cell: tl.tensor,
    size: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    bin: tl.tensor,
    RATIO: tl.constexpr,
    SAMPLES: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """Along one axis, the weight of each cell in a bin."""
    if WHOLE:
        first = tl.maximum(tl.floor(_as_in(rois, bin * length)) + start, 0.0)
        end = tl.minimum(tl.ceil(_as_in(rois, (bin + 1) * length)) + start, size)
        return tl.where((cell >= first) & (cell < end), tl.div_rn(1.0, tl.maximum(end - first, 1.0)), 0.0)
    else:
        samples = tl.cast(RATIO, tl.float32) if RATIO else tl.ceil(length)
        divisor = tl.maximum(samples, 1.0)
        start, step = start + bin * length, tl.div_rn(length, divisor)
        weight = tl.zeros(cell.shape, tl.float32)
        sample = weight
        if not RATIO:
            sample = tl.maximum(tl.minimum(tl.floor((cell - 1 - start) / step - 0.5), samples - 1), 0.0)
        for later in range(SAMPLES):
            position = start + tl.div_rn((sample + later + 0.5) * length, divisor)
            inside = (sample + later < samples) & (position >= -1) & (position <= size)
            distance = tl.abs(tl.minimum(tl.maximum(position, 0.0), size - 1.0) - cell)
            weight += tl.where(inside & (distance < 1), 1 - distance, 0.0)
        return tl.div_rn(weight, divisor)


@triton.jit(do_not_specialize=["boxes", "height", "width"])
def _collect(
    result: tl.tensor,
    grad: tl.tensor,
    rois: tl.tensor,
    chosen: tl.tensor,
    boxes: tl.tensor,
    depth: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    RATIO: tl.constexpr,
    SAMPLES: tl.constexpr,
    ALIGNED: tl.constexpr,
    WHOLE: tl.constexpr,
    SENSITIVE: tl.constexpr,
    SIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BOXES: tl.constexpr,
) -> None:
    tiles_x, tiles_y, parts = tl.cdiv(width, SIDE), tl.cdiv(height, SIDE), tl.cdiv(depth, CHANNELS)
    groups = rows * columns if SENSITIVE else 1
    tile, rest = tl.program_id(0) % (tiles_x * tiles_y), tl.program_id(0) // (tiles_x * tiles_y)
    top, left = tile // tiles_x * SIDE, tile % tiles_x * SIDE
    group, image = rest // parts % groups, rest // parts // groups
    channel = rest % parts * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    y, x = top + tl.arange(0, SIDE * SIDE)[None, :] // SIDE, left + tl.arange(0, SIDE * SIDE)[None, :] % SIDE
    row, column = group // columns, group % columns
    extra = 0.0 if chosen is None else 1.0  # The box of a maximum includes its last cell.
    down = (rows, row, row + 1 if SENSITIVE else rows, top, extra)
    across = (columns, column, column + 1 if SENSITIVE else columns, left, extra)

    total = tl.zeros([CHANNELS, SIDE * SIDE], tl.float32)
    for first in range(0, boxes, BOXES):
        some = first + tl.arange(0, BOXES)
        at, live = rois + some * 5, some < boxes
        _, _, lows_y, highs_y = _axis(at + 2, live, scale, *down, ALIGNED, WHOLE, SIDE)
        _, _, lows_x, highs_x = _axis(at + 1, live, scale, *across, ALIGNED, WHOLE, SIDE)
        touch = live & (tl.load(at, live, 0.0).to(tl.int32) == image) & (lows_y < highs_y) & (lows_x < highs_x)
        box = tl.min(tl.where(touch, some, boxes))
        while box < boxes:
            start_y, length_y, low_y, high_y = _axis(rois + box * 5 + 2, box >= 0, scale, *down, ALIGNED, WHOLE, SIDE)
            start_x, length_x, low_x, high_x = _axis(rois + box * 5 + 1, box >= 0, scale, *across, ALIGNED, WHOLE, SIDE)
            bins = (box * depth + channel) * rows * columns
            for i in range(low_y, high_y):
                if chosen is None:
                    weight_y = _weight(rois, y, height, start_y, length_y, i, RATIO, SAMPLES, WHOLE)
                for j in range(low_x, high_x):
                    value = tl.load(grad + bins + i * columns + j, channel < depth, 0.0).to(tl.float32)
                    if chosen is None:
                        weight = weight_y * _weight(rois, x, width, start_x, length_x, j, RATIO, SAMPLES, WHOLE)
                        total = tl.where(weight != 0, total + value * weight, total)
                    else:
                        mine = tl.load(chosen + bins + i * columns + j, channel < depth, -1) == y * width + x
                        total = tl.where(mine, total + value, total)
            box = tl.min(tl.where(touch & (some > box), some, boxes))
    plane = (image * depth + channel) * groups + group
    tl.store(result + (plane * height + y) * width + x, total, (channel < depth) & (y < height) & (x < width))
