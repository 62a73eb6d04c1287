"""Deterministic equivalents for `keras.quantizers`, which Keras 3 added."""

from d9m.tf import _layers

__all__ = ["fake_quant_with_min_max_vars"]

fake_quant_with_min_max_vars = _layers.fake_quant()
