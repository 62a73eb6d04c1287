"""Deterministic equivalents of torchvision's ops, under the same paths. Using `ops` imports torchvision."""

from d9m._core.imports import submodules as _submodules

__getattr__ = _submodules(__name__, "ops")
