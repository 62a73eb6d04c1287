"""Hear of every kernel launch in the process, through NVIDIA's profiling interface."""

import ctypes
import functools
import glob
import os
from collections.abc import Callable

from d9m._adapters.cuda import libraries
from d9m._core.locks import ForkSafeLock
from d9m._kernels import tools
from d9m._kernels.machine import Unreadable

DRIVER_API = 1
ENTER = 0
TAKEN = 39
# The runtime API launches through these too. `_ptsz` marks the variants for per-thread default streams.
LAUNCHES = {
    "cuLaunchKernel": 307,
    "cuLaunchKernel_ptsz": 442,
    "cuLaunchCooperativeKernel": 477,
    "cuLaunchCooperativeKernel_ptsz": 478,
    "cuLaunchKernelEx": 652,
    "cuLaunchKernelEx_ptsz": 653,
}

_enabling = ForkSafeLock()  # CUPTI leaves it to us to keep these calls apart.


class Call(ctypes.Structure):
    """The start of `CUpti_CallbackData`."""

    _fields_ = (
        ("callbackSite", ctypes.c_int),
        ("functionName", ctypes.c_char_p),
        ("functionParams", ctypes.c_void_p),
        ("functionReturnValue", ctypes.c_void_p),
        ("symbolName", ctypes.c_char_p),
    )


Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.c_void_p)


class Subscription:
    """CUPTI calls `callback(None, domain, id, address of a Call)` in the launching thread, before and after."""

    def __init__(self, callback: Callable[..., object]) -> None:
        self._library = _library()
        self._handle = ctypes.c_void_p()
        self._process = os.getpid()
        status = self._library.cuptiSubscribe(ctypes.byref(self._handle), _pointer(callback), None)
        if status == TAKEN:
            raise Unreadable("a profiler or a debugger holds CUPTI, which takes one subscriber")
        if status:
            raise Unreadable(f"CUPTI refused to subscribe, with status {status}")
        if status := self.listen(True):
            self.close()
            raise Unreadable(f"CUPTI refused to report launches, with status {status}")

    def listen(self, on: bool) -> int:
        """Return the status for `cuLaunchKernel`. An older CUPTI does not know all of the others."""
        enable = self._library.cuptiEnableCallback
        with _enabling:
            statuses = [enable(int(on), self._handle, DRIVER_API, each) for each in LAUNCHES.values()]
        return int(statuses[0])

    def close(self) -> None:
        if self._process == os.getpid():  # A forked child can use neither CUDA nor CUPTI's locks.
            self._library.cuptiUnsubscribe(self._handle)


@functools.cache  # Never freed: another thread may be inside it when the subscription ends.
def _pointer(callback: Callable[..., object]) -> object:
    return Callback(callback)


def _library() -> ctypes.CDLL:
    """Prefer the copy that the framework has loaded, since two copies cannot share the driver."""
    paths = [path for path in libraries.loaded() if os.path.basename(path).startswith("libcupti")]
    places = [(folder, "*/lib") for folder in tools.package_folders("nvidia")]
    places += [(folder, inner) for folder in tools.toolkits() for inner in ("extras/CUPTI/lib64", "lib64", "lib")]
    places += [(folder, "backends/nvidia/lib/cupti") for folder in tools.package_folders("triton")]
    for folder, inner in places:
        paths += sorted(glob.glob(f"{glob.escape(folder)}/{inner}/libcupti.so*"))
    for path in [*paths, "libcupti.so"]:
        try:
            return ctypes.CDLL(path)
        except OSError:
            continue
    raise Unreadable("CUPTI was not found. It comes with PyTorch's CUDA wheels, and with the CUDA toolkit")
