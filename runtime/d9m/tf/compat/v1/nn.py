"""Deterministic equivalents for `tf.compat.v1.nn`."""

from d9m._ops.tf.functions import fused_batch_norm

__all__ = ["fused_batch_norm"]
