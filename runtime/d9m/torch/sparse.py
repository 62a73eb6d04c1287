"""Deterministic equivalents of functions in `torch.sparse`."""

from d9m._ops.torch.sparse import sparse_addmm as addmm
from d9m._ops.torch.sparse import sparse_mm as mm

__all__ = ["addmm", "mm"]
