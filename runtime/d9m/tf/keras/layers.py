"""Deterministic equivalents for `keras.layers`."""

from d9m._ops.tf import layers

__all__ = layers.NAMES
__getattr__ = layers.layer
