"""Segment sums that repeat with the mode off as well.

TensorFlow's dense segment kernels add with atomics on a GPU unless the mode is on. Its sparse ones always sort and add
in a fixed order, so these use them: `SparseSegmentSum` for sorted ids, and `SparseSegmentSumGrad`, which adds rows into
any places, for unsorted ones.
"""

from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_math_ops, math_ops

from d9m._ops.tf.kernel import Function, Kernel
from d9m._ops.tf.tensors import branch, count_up, under_xla, widen


def _unsorted_sum(native: Function, data: Any, segment_ids: Any, num_segments: Any, name: str | None = None) -> Any:
    data, ids, count = map(tf.convert_to_tensor, (data, segment_ids, num_segments))
    known_count = tf.get_static_value(count)
    if (
        _stays_native(data, ids)
        or count.dtype not in (tf.int32, tf.int64)
        or not count.shape.is_compatible_with([])
        or (known_count is not None and known_count <= 0)
    ):
        return native(data, ids, count, name=name)

    # Row 0 takes the negative ids. Like the op, the lookup rejects too large an id on the CPU and drops it on a GPU.
    flat = tf.cast(tf.reshape(ids, [-1]), tf.int64)
    places = tf.gather(count_up(tf.maximum(count, 1)) + 1, tf.maximum(flat, 0)) * tf.cast(flat >= 0, tf.int64)
    rows = tf.reshape(data, tf.concat([tf.shape(flat), tf.shape(data)[tf.rank(ids) :]], 0))
    result = _in_real_parts(lambda part: _add_rows(part, places, tf.cast(count, tf.int32) + 1)[1:], rows)
    if ids.shape.rank is not None:
        result.set_shape(tf.TensorShape([known_count]).concatenate(data.shape[ids.shape.rank :]))
    return tf.identity(result, name=name)


def _sorted(native: Function, data: Any, segment_ids: Any, name: str | None, mean: bool) -> Any:
    data, ids = map(tf.convert_to_tensor, (data, segment_ids))
    if _stays_native(data, ids) or not ids.shape.is_compatible_with([None]):
        return native(data, ids, name=name)
    if not (ids.shape.is_fully_defined() and data.shape[:1].is_fully_defined()):
        message = "segment_ids should be the same size as dimension 0 of input."
        with tf.control_dependencies([tf.debugging.assert_equal(tf.shape(ids), tf.shape(data)[:1], message)]):
            ids = tf.reshape(ids, [-1])

    def reduce(part: Any) -> Any:
        total = _add_runs(part, ids)
        if not mean:
            return total
        counts = _add_runs(tf.ones_like(ids, part.dtype), ids)
        return total / tf.reshape(
            tf.maximum(counts, 1), tf.concat([tf.shape(counts), tf.ones_like(tf.shape(part)[1:])], 0)
        )

    result = _in_real_parts(reduce, data)
    result.set_shape(tf.TensorShape([None]).concatenate(data.shape[1:]))
    return tf.identity(result, name=name)


def _sum(native: Function, data: Any, segment_ids: Any, name: str | None = None) -> Any:
    return _sorted(native, data, segment_ids, name, mean=False)


def _mean(native: Function, data: Any, segment_ids: Any, name: str | None = None) -> Any:
    return _sorted(native, data, segment_ids, name, mean=True)


def _stays_native(data: Any, ids: Any) -> bool:
    """Integers add up the same in any order, XLA lacks the sparse kernels, and bad arguments get the op's own error."""
    return (
        not (data.dtype.is_floating or data.dtype.is_complex)
        or under_xla()
        or ids.dtype not in (tf.int16, tf.int32, tf.int64)
        or (ids.shape.rank is not None and not ids.shape.is_compatible_with(data.shape[: ids.shape.rank]))
    )


def _in_real_parts(function: Function, data: Any) -> Any:
    if data.dtype.is_complex:
        return tf.complex(function(tf.math.real(data)), function(tf.math.imag(data)))
    return tf.cast(function(widen(data)), data.dtype)


def _add_runs(rows: Any, ids: Any) -> Any:
    def forward(rows: Any, ids: Any) -> tuple[Any, Function]:
        total = tf.raw_ops.SparseSegmentSum(
            data=tf.stop_gradient(rows), indices=count_up(tf.size(ids)), segment_ids=ids
        )
        return total, lambda gradient: (_take_rows(gradient, ids), None)

    return tf.custom_gradient(forward)(rows, tf.cast(ids, tf.int64))


def _add_rows(rows: Any, places: Any, count: Any) -> Any:
    def forward(rows: Any, places: Any, count: Any) -> tuple[Any, Function]:
        total = branch(
            tf.equal(tf.size(places), 0),  # The kernel would leave its output uninitialised.
            lambda: tf.zeros(tf.concat([[count], tf.shape(rows)[1:]], 0), rows.dtype),
            lambda: tf.raw_ops.SparseSegmentSumGrad(
                grad=tf.stop_gradient(rows), indices=places, segment_ids=count_up(tf.size(places)), output_dim0=count
            ),
        )
        return total, lambda gradient: (_take_rows(gradient, places), None, None)

    return tf.custom_gradient(forward)(rows, places, count)


def _take_rows(rows: Any, places: Any) -> Any:
    def forward(rows: Any, places: Any) -> tuple[Any, Function]:
        def backward(gradient: Any) -> tuple[Any, None]:
            return _add_rows(tf.convert_to_tensor(gradient), places, tf.shape(rows)[0]), None

        return tf.gather(rows, places), backward

    return tf.custom_gradient(forward)(tf.convert_to_tensor(rows), places)


SUM = Kernel("segment_sum", [], _sum)
MEAN = Kernel("segment_mean", [], _mean)
UNSORTED_SUM = Kernel("unsorted_segment_sum", [gen_math_ops, math_ops], _unsorted_sum)  # Ragged ops use `math_ops`.
