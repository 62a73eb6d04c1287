"""Deterministic equivalents for Keras on TensorFlow."""

from d9m._core.imports import submodules

__getattr__ = submodules(__name__, "layers", "ops", "quantizers")
