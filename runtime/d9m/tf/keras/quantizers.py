"""Deterministic equivalents for `keras.quantizers`, which Keras 3 added."""

from d9m._ops.tf import layers

__all__ = ["fake_quant_with_min_max_vars"]

fake_quant_with_min_max_vars = layers.fake_quant()
