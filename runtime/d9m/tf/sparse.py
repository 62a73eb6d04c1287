"""Deterministic equivalents for `tf.sparse`."""

from d9m.tf._functions import sparse_dense_matmul

__all__ = ["sparse_dense_matmul"]
