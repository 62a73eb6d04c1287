"""Deterministic equivalents for `tf.compat.v1`."""

from d9m._core.imports import submodules

__getattr__ = submodules(__name__, "image", "nn")
