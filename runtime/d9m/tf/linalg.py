"""Deterministic equivalents for `tf.linalg`."""

from d9m.tf._functions import svd

__all__ = ["svd"]
