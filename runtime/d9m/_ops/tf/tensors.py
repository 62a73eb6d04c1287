"""Building blocks that the kernels share.

Index arithmetic is in int64 throughout: TensorFlow computes on int32 tensors in host memory, even on a GPU.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import control_flow_util


def sizes(tensor: Any, rank: int) -> list[Any]:
    """Each dimension, as a Python integer where it is known while tracing."""
    known = tensor.shape.with_rank(rank)
    if known.is_fully_defined():
        return list(known)
    return [
        actual if size is None else size
        for size, actual in zip(known, tf.unstack(tf.shape(tensor, tf.int64), rank), strict=True)
    ]


def count_up(limit: Any) -> Any:
    return tf.range(tf.cast(limit, tf.int64), dtype=tf.int64)


def widen(tensor: Any) -> Any:
    """Sums of 16-bit floats are taken in float32."""
    return tf.cast(tensor, tf.float32) if tensor.dtype in (tf.float16, tf.bfloat16) else tensor


def like(tensor: Any, model: Any) -> Any:
    """`tensor` in the shape and type of `model`."""
    result = tf.cast(tf.reshape(tensor, tf.shape(model, tf.int64)), model.dtype)
    result.set_shape(model.shape)
    return result


def take_rows(matrix: Any, rows: Any) -> Any:
    """`tf.gather`, but with a dense gradient: on axis 0 it would be an `IndexedSlices`."""
    return tf.squeeze(tf.gather(tf.expand_dims(matrix, 0), rows, axis=1), 0)


def branch(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`tf.cond`, with only one side traced if the condition is known."""
    known = tf.get_static_value(condition)
    if known is None:
        return tf.cond(condition, then, otherwise)
    return then() if known else otherwise()


def under_xla() -> bool:
    return not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())
