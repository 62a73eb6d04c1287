"""A sparse matrix times a dense one, as a gather and a segment sum."""

from typing import Any

import tensorflow as tf
from tensorflow.python.framework import tensor_util
from tensorflow.python.ops import gen_sparse_ops

from d9m._ops.tf.kernel import Function, Kernel
from d9m._ops.tf.tensors import take_rows, widen

_TYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.complex128)


def _matmul(
    native: Function,
    a_indices: Any,
    a_values: Any,
    a_shape: Any,
    b: Any,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    name: str | None = None,
) -> Any:
    indices, values, shape, b = map(tf.convert_to_tensor, (a_indices, a_values, a_shape, b))
    outer, inner = (1, 0) if adjoint_a else (0, 1)
    known = tensor_util.constant_value_as_shape(shape) if shape.shape.rank == 1 else tf.TensorShape(None)
    if (
        values.dtype not in _TYPES  # Integers have no GPU kernel, and add up the same in any order.
        or values.dtype != b.dtype
        or not shape.shape.is_compatible_with([2])
        or not b.shape.is_compatible_with([None, None])
        or not tf.TensorShape([known[inner]]).is_compatible_with([b.shape[int(adjoint_b)]])
    ):
        return native(indices, values, shape, b, adjoint_a=adjoint_a, adjoint_b=adjoint_b, name=name)

    b = tf.ensure_shape(b, [None, None])
    b = tf.linalg.adjoint(b) if adjoint_b else b
    if known[inner] is None or b.shape[0] is None:
        message = "Cannot multiply A and B because inner dimension does not match"
        with tf.control_dependencies([tf.debugging.assert_equal(shape[inner], tf.shape(b, tf.int64)[0], message)]):
            b = tf.identity(b)
    products = widen(tf.math.conj(values) if adjoint_a else values)[:, None] * take_rows(widen(b), indices[:, inner])
    rows = indices[:, outer]
    rows = tf.where(rows < 0, shape[outer], rows)  # A segment sum would drop a negative row, which is an error.
    result = tf.cast(tf.math.unsorted_segment_sum(products, rows, shape[outer]), values.dtype)
    result = tf.reshape(result, tf.shape(result), name)  # This makes a forward-mode derivative dense.
    result.set_shape([known[outer], b.shape[1]])
    return result


MATMUL = Kernel("sparse_tensor_dense_mat_mul", [gen_sparse_ops], _matmul)
