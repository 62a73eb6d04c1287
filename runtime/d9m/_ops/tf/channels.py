"""Gradients that add up everything but the channel: `bias_add`, and batch normalization with fixed statistics."""

from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_nn_ops

from d9m._ops.tf.kernel import Call, Gradient
from d9m._ops.tf.tensors import like, widen


def _other_axes(call: Call, tensor: Any) -> Any:
    rank = tf.rank(tensor)
    if call.attribute("data_format").startswith("NC"):
        return tf.concat([[0], tf.range(2, rank)], 0)
    return tf.range(rank - 1)


def _bias_backward(call: Call, gradient: Any) -> list[Any]:
    return [gradient, tf.cast(tf.reduce_sum(widen(gradient), _other_axes(call, gradient)), gradient.dtype)]


def _batch_norm_backward(call: Call, gradient: Any) -> list[Any]:
    x, scale, _, mean, variance = call.inputs
    layout = call.attribute("data_format")
    per_channel = [-1] + [1] * (len(layout) - 1 - layout.index("C"))
    axes = [axis for axis, letter in enumerate(layout) if letter != "C"]
    gradient = tf.cast(gradient, scale.dtype)
    inverse_deviation = tf.math.rsqrt(variance + call.attribute("epsilon"))
    centred = tf.cast(x, scale.dtype) - tf.reshape(mean, per_channel)
    return [
        like(gradient * tf.reshape(scale * inverse_deviation, per_channel), x),
        tf.reduce_sum(gradient * centred, axes) * inverse_deviation,
        tf.reduce_sum(gradient, axes),
        None,
        None,
    ]


def _is_frozen(call: Call) -> bool:
    return not call.attribute("is_training")


BIAS_ADD = Gradient("BiasAdd", "bias_add", [gen_nn_ops], _bias_backward)
BATCH_NORM = Gradient("FusedBatchNormV3", "fused_batch_norm_v3", [gen_nn_ops], _batch_norm_backward, _is_frozen)

# Graphs that older versions saved hold these.
OLDER_BATCH_NORMS = [
    Gradient("FusedBatchNorm", "_fused_batch_norm", [gen_nn_ops], _batch_norm_backward, _is_frozen),
    Gradient("FusedBatchNormV2", "fused_batch_norm_v2", [gen_nn_ops], _batch_norm_backward, _is_frozen),
]
