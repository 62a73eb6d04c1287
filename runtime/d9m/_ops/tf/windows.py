"""Gradients of a maximum over sliding windows. As in TensorFlow, the first of equal values takes the gradient."""

import functools
import math
from contextlib import ExitStack
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import control_flow_util, gen_nn_ops

from d9m._ops.tf.kernel import Call, Gradient, replace_gradient
from d9m._ops.tf.tensors import count_up, like, sizes, under_xla, widen


def _argmax_backward(call: Call, gradient: Any) -> list[Any]:
    images = call.inputs[0]
    batch, height, width, channels = sizes(images, 4)
    cells = tf.cast(call.outputs[1], tf.int64)
    if not call.attribute("include_batch_in_index"):
        starts = count_up(batch)[:, None, None, None] * (height * width * channels)
        cells = tf.where(cells < 0, cells, cells + starts)  # A window with no maximum may have the index -1.
    return [like(tf.math.unsorted_segment_sum(widen(gradient), cells, batch * height * width * channels), images)]


def _dilation_backward(call: Call, gradient: Any) -> list[Any]:
    images, filters = call.inputs
    batch, height, width, channels = sizes(images, 4)
    filter_height, filter_width, _ = sizes(filters, 3)
    _, new_height, new_width, _ = sizes(gradient, 4)
    (_, *strides, _), (_, *rates, _) = call.attribute("strides"), call.attribute("rates")

    def pair(rows: Any, columns: Any) -> Any:
        return tf.stack([tf.cast(rows, tf.int64), tf.cast(columns, tf.int64)])

    extent = (pair(new_height, new_width) - 1) * strides + 1
    margin = tf.maximum(extent + (pair(filter_height, filter_width) - 1) * rates - pair(height, width), 0)
    before = margin // 2
    margins = tf.pad(tf.stack([before, margin - before], 1), [[1, 1], [0, 0]])
    padded = tf.pad(tf.stop_gradient(images), margins, constant_values=-math.inf)
    taps = tf.reshape(tf.stop_gradient(filters), [filter_height * filter_width, channels])
    tap_count = tf.shape(taps)[0]

    # The loop counts in int32, which keeps its counter and the slices' bounds in host memory.
    rows_read, columns_read = tf.unstack(tf.cast(extent, tf.int32))
    taps_per_row = tf.shape(filters)[1]

    def try_tap(tap: Any, best: Any, winner: Any) -> tuple[Any, Any, Any]:
        top, left = tap // taps_per_row * rates[0], tap % taps_per_row * rates[1]
        value = padded[:, top : top + rows_read : strides[0], left : left + columns_read : strides[1]] + taps[tap]
        better = value > best
        return tap + 1, tf.where(better, value, best), tf.where(better, tf.cast(tap, tf.int64), winner)

    shape = tf.shape(gradient)
    start = (
        tf.constant(0),
        tf.fill(shape, tf.constant(images.dtype.min, images.dtype)),
        tf.fill(shape, -pair(1, 1)[0]),
    )
    any_size = tf.TensorShape([None] * 4)
    _, _, winner = tf.while_loop(
        lambda tap, *_: tap < tap_count, try_tap, start, (tf.TensorShape([]), any_size, any_size), parallel_iterations=1
    )
    winner = tf.maximum(winner, 0)  # Where nothing won, the first tap and the window's first pixel take the gradient.

    tap_row = winner // filter_width
    tap_column = winner - tap_row * filter_width
    row = count_up(new_height)[:, None, None] * strides[0] - before[0] + tap_row * rates[0]
    column = count_up(new_width)[:, None] * strides[1] - before[1] + tap_column * rates[1]
    pixel = (count_up(batch)[:, None, None, None] * height + tf.maximum(row, 0)) * width + tf.maximum(column, 0)

    def collect(places: Any, target: Any) -> Any:
        cells = places * channels + count_up(channels)
        return like(tf.math.unsorted_segment_sum(widen(gradient), cells, tf.size(target, tf.int64)), target)

    return [
        None if 0 in call.unwanted else collect(pixel, images),
        None if 1 in call.unwanted else collect(winner, filters),
    ]


def pool_backward(call: Call, gradient: Any) -> list[Any]:
    """Pool one axis at a time, with slices and padding only, which XLA fuses."""
    images = call.inputs[0]
    windows, strides, padding = call.attribute("ksize"), call.attribute("strides"), call.attribute("padding")
    rank = len(windows)

    def pad(tensor: Any, axis: int, before: Any, after: Any, value: float = 0, rank: int = rank) -> Any:
        margins = [[before, after] if other == axis else [0, 0] for other in range(rank)]
        return tf.pad(tensor, margins, constant_values=value)

    def route(values: Any, axes: list[int]) -> Any:
        if not axes:
            return widen(gradient)
        *outer, axis = axes
        window, stride = windows[axis], strides[axis]
        size, count = tf.shape(values)[axis], tf.shape(gradient)[axis]
        spread = count * stride
        margin = spread + window - 1 - size
        before = tf.maximum(margin - stride + 1, 0) // 2 if padding == "SAME" else 0

        def cut(tensor: Any, start: Any, length: Any, step: int = 1) -> Any:
            return tensor[(*[slice(None)] * axis, slice(start, start + length, step))]

        padded = pad(values, axis, before, margin - before, -math.inf)
        real = pad(tf.ones_like(values), axis, before, margin - before) > 0
        shifts = [cut(padded, tap, spread, stride) for tap in range(window)]
        pooled = functools.reduce(tf.maximum, shifts)
        remaining = route(pooled, outer)
        wide = tf.concat([tf.shape(pooled)[:axis], [spread], tf.shape(pooled)[axis + 1 :]], 0)
        parts = []
        for tap, shift in enumerate(shifts):
            wins = cut(real, tap, spread, stride) & (tf.equal(shift, pooled) | tf.math.is_nan(shift))
            nothing = tf.zeros_like(remaining)
            part, remaining = tf.where(wins, remaining, nothing), tf.where(wins, nothing, remaining)
            spaced = pad(tf.expand_dims(part, axis + 1), axis + 1, 0, stride - 1, rank=rank + 1)
            parts.append(pad(tf.reshape(spaced, wide), axis, tap, window - 1 - tap))
        return cut(tf.add_n(parts), before, size)

    pooled_axes = [axis for axis in range(rank) if (windows[axis], strides[axis]) != (1, 1)]
    return [like(route(tf.stop_gradient(images), pooled_axes), images)]


def is_compiled(call: Call) -> bool:
    """A tape outside a compiled function has the backward pass traced later, where only the op tells of XLA."""
    return under_xla() or (isinstance(call.op, tf.Operation) and control_flow_util.IsInXLAContext(call.op))


def substitute_xla_pooling(undo: ExitStack) -> None:
    """Outside XLA, the mode has a deterministic gradient of its own for max pooling."""
    for op in ("MaxPool", "MaxPool3D"):
        replace_gradient(op, pool_backward, is_compiled, undo)


DILATION = Gradient("Dilation2D", "dilation2d", [gen_nn_ops], _dilation_backward)
MAX_POOL_WITH_ARGMAX = Gradient("MaxPoolWithArgmax", "max_pool_with_argmax", [gen_nn_ops], _argmax_backward)
