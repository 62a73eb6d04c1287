"""Deterministic equivalents of PyTorch's ops, under the same paths.

Importing this package does not import torch. Using one of its public names does.
"""

import importlib
from typing import Any

from d9m._core.imports import submodules as _submodules

_submodule = _submodules(__name__, "Tensor", "nn", "sparse")


def __getattr__(name: str) -> Any:
    if not name.startswith("_") and name in (functions := importlib.import_module("d9m._ops.torch.functions")).__all__:
        globals().update({each: getattr(functions, each) for each in functions.__all__})
        return globals()[name]
    return _submodule(name)
