"""Deterministic equivalents for `tf.compat`."""

from d9m._core.imports import submodules

__getattr__ = submodules(__name__, "v1")
