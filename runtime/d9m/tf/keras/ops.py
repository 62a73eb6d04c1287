"""Deterministic equivalents for `keras.ops`, which Keras 3 added."""

from d9m._ops.tf import layers

__all__ = ["bincount"]

bincount = layers.bincount()
