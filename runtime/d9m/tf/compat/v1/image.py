"""Deterministic equivalents for `tf.compat.v1.image`."""

from d9m._ops.tf.functions import resize_nearest_neighbor

__all__ = ["resize_nearest_neighbor"]
