"""Deterministic equivalents for `tf.quantization`."""

from d9m._ops.tf.functions import fake_quant_with_min_max_vars, fake_quant_with_min_max_vars_per_channel

__all__ = ["fake_quant_with_min_max_vars", "fake_quant_with_min_max_vars_per_channel"]
