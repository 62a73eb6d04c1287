"""Deterministic equivalents for `tf.compat`."""

from d9m._lazy import submodules

__getattr__ = submodules(__name__, "v1")
