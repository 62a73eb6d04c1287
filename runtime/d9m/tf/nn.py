"""Deterministic equivalents for `tf.nn`."""

from d9m._ops.tf.functions import bias_add, dilation2d, erosion2d, max_pool_with_argmax

__all__ = ["bias_add", "dilation2d", "erosion2d", "max_pool_with_argmax"]
