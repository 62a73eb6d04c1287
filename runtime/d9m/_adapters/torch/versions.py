"""The oldest PyTorch for which ops can be replaced. Before it, a replacement cannot call the kernel it replaced."""

from types import ModuleType

FLOOR = "2.9"


def is_recent(torch: ModuleType) -> bool:
    return hasattr(getattr(torch, "library", None), "get_kernel")
