"""What this machine has of GPUs, found without starting CUDA."""

import ctypes
import os
import sys

_MAJOR, _MINOR = 75, 76  # The attributes that give a device's generation.
_LAZY = 2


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


def generations() -> list[int]:
    """Those of the visible GPUs, such as 90 for sm_90. Until CUDA has started there are none."""
    found = {(_ask("cuDeviceGetAttribute", _MAJOR, n), _ask("cuDeviceGetAttribute", _MINOR, n)) for n in _devices()}
    return sorted(10 * major + (minor or 0) for major, minor in found if major)


def loads_lazily() -> bool:
    """Whether the driver loads a library's GPU code at its first use, rather than with the library."""
    return _ask("cuModuleGetLoadingMode") == _LAZY


def is_in_use() -> bool:
    """Whether the driver may have loaded any GPU code in this process."""
    for device in _devices():
        flags, active = ctypes.c_uint(), ctypes.c_int()
        if (
            ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(device, *map(ctypes.byref, (flags, active)))
            or active
        ):
            return True
    return False


def _devices() -> range:
    return range(_ask("cuDeviceGetCount") or 0)


def _ask(function: str, *arguments: int) -> int | None:
    """Call a function of the driver's that answers with one number, if the program has loaded and started it."""
    answer = ctypes.c_int()
    try:
        call = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)[function]
    except (OSError, AttributeError):
        return None
    return None if call(ctypes.byref(answer), *arguments) else answer.value
