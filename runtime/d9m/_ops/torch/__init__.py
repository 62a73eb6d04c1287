"""The deterministic ops, one file per family."""

import torch

from d9m._adapters.torch.versions import FLOOR, is_recent

if not is_recent(torch):
    raise ImportError(f"the ops in `d9m.torch` need PyTorch {FLOOR} or later, and this is {torch.__version__}")
