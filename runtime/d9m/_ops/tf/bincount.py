"""`bincount`, as a segment sum."""

from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_math_ops

from d9m._ops.tf.kernel import Function, Kernel
from d9m._ops.tf.tensors import branch, count_up


def _dense_bincount(
    native: Function, input: Any, size: Any, weights: Any, binary_output: bool = False, name: str | None = None
) -> Any:
    values, weights = tf.convert_to_tensor(input), tf.convert_to_tensor(weights)
    size = tf.convert_to_tensor(size, dtype_hint=values.dtype)
    known_size = tf.get_static_value(size)
    may_be_unweighted = weights.shape.num_elements() in (0, None)
    if (
        values.dtype not in (tf.int32, tf.int64)
        or weights.dtype not in (tf.int32, tf.int64, tf.float32, tf.float64)
        or (values.shape.rank or 0) > 2
        or not size.shape.is_compatible_with([])
        or (known_size is not None and known_size < 0)
        or not (may_be_unweighted or weights.shape.is_compatible_with(values.shape))
    ):
        return native(values, size, weights, binary_output=binary_output, name=name)  # It raises.

    with tf.control_dependencies([tf.debugging.assert_non_negative(values, message="Input arr must be non-negative!")]):
        bins = tf.cast(tf.identity(values), tf.int64)
    size = tf.cast(size, tf.int64)
    rows_shape = tf.shape(values, tf.int64)[:-1]
    rows = tf.reduce_prod(rows_shape)
    starts = tf.reshape(count_up(rows) * size, tf.concat([rows_shape, [1]], 0))
    counted = (bins >= 0) & (bins < size)  # XLA drops the assertion.
    cells = tf.reshape(tf.where(counted, bins + starts, tf.constant(-1, tf.int64)), [-1])
    amounts = branch(
        binary_output or tf.equal(tf.size(weights), 0),
        lambda: tf.ones_like(cells, weights.dtype),
        lambda: tf.reshape(weights, [-1]),
    )
    counts = tf.math.unsorted_segment_sum(amounts, cells, rows * size)
    counts = tf.reshape(tf.minimum(counts, 1) if binary_output else counts, tf.concat([rows_shape, [size]], 0), name)
    counts.set_shape(values.shape[:-1].concatenate([known_size]))
    return counts


def _bincount(native: Function, arr: Any, size: Any, weights: Any, name: str | None = None) -> Any:
    """The op that older versions use for a flat count."""
    weights = tf.reshape(weights, [-1])
    return _dense_bincount(
        lambda *inputs, binary_output, name: native(*inputs, name=name), tf.reshape(arr, [-1]), size, weights, name=name
    )


KERNELS = [Kernel("dense_bincount", [gen_math_ops], _dense_bincount), Kernel("bincount", [gen_math_ops], _bincount)]
