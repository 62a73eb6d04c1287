"""Deterministic equivalents of PyTorch's ops, under the same paths, and the guard's adapter for PyTorch.

Importing this package does not import torch. Using one of its public names does.
"""

import importlib
from typing import Any

_MODULES = ("Tensor", "nn", "sparse")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if not name.startswith("_") and name in (functions := importlib.import_module(f"{__name__}._functions")).__all__:
        globals().update({each: getattr(functions, each) for each in functions.__all__})
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
