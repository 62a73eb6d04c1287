"""The deterministic ops, one file per family."""

import torch

if not hasattr(getattr(torch, "library", None), "get_kernel"):
    raise ImportError(f"the ops in `d9m.torch` need PyTorch 2.9 or later, and this is {torch.__version__}")
