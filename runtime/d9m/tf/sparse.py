"""Deterministic equivalents for `tf.sparse`."""

from d9m._ops.tf.functions import sparse_dense_matmul

__all__ = ["sparse_dense_matmul"]
