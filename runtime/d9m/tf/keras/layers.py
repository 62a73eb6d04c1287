"""Deterministic equivalents for `keras.layers`."""

from d9m.tf import _layers

__all__ = _layers.NAMES
__getattr__ = _layers.layer
