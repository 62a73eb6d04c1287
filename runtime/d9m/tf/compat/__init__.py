"""Deterministic equivalents for `tf.compat`."""

from d9m._core.lazy import submodules

__getattr__ = submodules(__name__, "v1")
