"""The singular value decomposition of a matrix with one column, in closed form. Other shapes are deterministic."""

from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.ops import gen_linalg_ops

from d9m._ops.tf.kernel import Function, Kernel
from d9m._ops.tf.tensors import branch


class Svd(NamedTuple):
    s: Any
    u: Any
    v: Any


def _svd(
    native: Function, input: Any, compute_uv: bool = True, full_matrices: bool = False, name: str | None = None
) -> Any:
    matrix = tf.convert_to_tensor(input)

    def general() -> Svd:
        return Svd(*native(matrix, compute_uv=compute_uv, full_matrices=full_matrices, name=name))

    if matrix.dtype not in (tf.float32, tf.float64) or matrix.shape.rank in (0, 1):  # Only these have a GPU kernel.
        return general()
    columns = matrix.shape[-1]
    is_column = tf.equal(tf.shape(matrix)[-1], 1) if columns is None else columns == 1
    result = branch(is_column, lambda: _of_column(matrix, compute_uv, full_matrices), general)
    if columns == 1 and matrix.shape[-2]:
        batch, rows = matrix.shape[:-2], matrix.shape[-2]
        result.s.set_shape([*batch, 1])
        if compute_uv:
            result.u.set_shape([*batch, rows, rows if full_matrices else 1])
            result.v.set_shape([*batch, 1, 1])
    return result


def _of_column(column: Any, compute_uv: bool, full_matrices: bool) -> Svd:
    rows = tf.shape(column)[-2]
    rank = tf.minimum(rows, 1)
    first_axis = tf.eye(rows, 1, dtype=column.dtype)

    # Scaling keeps the squares in range. A zero column points along the first axis.
    largest = tf.stop_gradient(tf.reduce_max(tf.abs(column), -2, keepdims=True))
    is_zero = tf.equal(largest, 0)
    scaled = tf.where(is_zero, first_axis, column / tf.where(is_zero, tf.ones_like(largest), largest))
    length = tf.sqrt(tf.reduce_sum(tf.square(scaled), -2, keepdims=True))
    direction = scaled / length
    s = tf.where(is_zero, tf.reduce_sum(first_axis * column, -2, keepdims=True), largest * length)[..., 0, :rank]
    if not compute_uv:
        nothing = tf.zeros([0], column.dtype)
        return Svd(s, nothing, nothing)

    v = 1 + 0 * length  # NaN if the column is not finite.
    if not full_matrices:
        return Svd(s, direction[..., :rank], v[..., :rank])
    # The other columns come from the Householder reflection that swaps the first axis and the column's line.
    head = direction[..., :1, :]
    normal = direction + tf.where(head < 0, -first_axis, first_axis)
    reflection = tf.eye(rows, dtype=column.dtype) - normal * tf.linalg.matrix_transpose(normal) / (1 + tf.abs(head))
    return Svd(s, tf.concat([direction[..., :rank], reflection[..., 1:]], -1), v)


SVD = Kernel("svd", [gen_linalg_ops], _svd)
