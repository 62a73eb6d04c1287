"""Deterministic equivalents for `keras.ops`, which Keras 3 added."""

from d9m.tf import _layers

__all__ = ["bincount"]

bincount = _layers.bincount()
