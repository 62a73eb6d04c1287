"""Whether this machine has a GPU, found without starting CUDA."""

import os
import sys


class Unreadable(Exception):
    """The audit cannot do its work. The message says why, and follows a colon."""


def has_nvidia_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if sys.platform == "win32":
        return os.path.exists(os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "nvcuda.dll"))
    return any(
        map(os.path.exists, ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1", "/dev/nvgpu", "/dev/nvhost-gpu"))
    )


def has_amd_gpu() -> bool:
    return os.path.exists("/dev/kfd")
