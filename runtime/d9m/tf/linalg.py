"""Deterministic equivalents for `tf.linalg`."""

from d9m._ops.tf.functions import svd

__all__ = ["svd"]
