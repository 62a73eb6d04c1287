"""Hear of the GPU code that the process loads and launches, through NVIDIA's profiling interface."""

import ctypes
import functools
import glob
import os
from collections.abc import Callable

from d9m._kernels import machine
from d9m._kernels.machine import Unreadable

DRIVER_API, RESOURCE = 1, 3
MODULE_LOADED = 6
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


class Call(ctypes.Structure):
    """The start of `CUpti_CallbackData`."""

    _fields_ = (
        ("callbackSite", ctypes.c_int),
        ("functionName", ctypes.c_char_p),
        ("functionParams", ctypes.c_void_p),
        ("functionReturnValue", ctypes.c_void_p),
        ("symbolName", ctypes.c_char_p),
    )


class _Module(ctypes.Structure):
    """`CUpti_ModuleResourceData`."""

    _fields_ = (("moduleId", ctypes.c_uint32), ("cubinSize", ctypes.c_size_t), ("pCubin", ctypes.c_void_p))


class _Resource(ctypes.Structure):
    """`CUpti_ResourceData`."""

    _fields_ = (("context", ctypes.c_void_p), ("stream", ctypes.c_void_p), ("module", ctypes.POINTER(_Module)))


def loaded_cubin(address: int) -> bytes:
    module = _Resource.from_address(address).module.contents
    return ctypes.string_at(module.pCubin, module.cubinSize)


Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.c_void_p)


class Subscription:
    """CUPTI calls `callback(None, domain, id, address)` in the thread at work, for a launch both before and after.

    It leaves it to the caller to keep the calls of `listen` apart.
    """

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

    def listen(self, launches: bool, modules: bool = False) -> int:
        """Return the status for `cuLaunchKernel`. An older CUPTI does not know all of the others."""
        enable = self._library.cuptiEnableCallback
        statuses = [enable(int(launches), self._handle, DRIVER_API, each) for each in LAUNCHES.values()]
        enable(int(modules), self._handle, RESOURCE, MODULE_LOADED)
        return int(statuses[0])

    def close(self) -> None:
        if self._process == os.getpid():  # A forked child can use neither CUDA nor CUPTI's locks.
            self._library.cuptiUnsubscribe(self._handle)


@functools.cache  # Never freed: another thread may be inside it when the subscription ends.
def _pointer(callback: Callable[..., object]) -> object:
    return Callback(callback)


def _library() -> ctypes.CDLL:
    """Prefer the copy that the framework has loaded, since two copies cannot share the driver."""
    if hasattr(process := ctypes.CDLL(None), "cuptiSubscribe"):
        return process
    paths = [path for path in machine.loaded_libraries() if os.path.basename(path).startswith("libcupti")]
    places = [(folder, "*/lib") for folder in machine.package_folders("nvidia")]
    places += [(folder, inner) for folder in machine.toolkits() for inner in ("extras/CUPTI/lib64", "lib64", "lib")]
    places += [(folder, "backends/nvidia/lib/cupti") for folder in machine.package_folders("triton")]
    for folder, inner in places:
        paths += sorted(glob.glob(f"{glob.escape(folder)}/{inner}/libcupti.so*"))
    for path in [*paths, "libcupti.so"]:
        try:
            return ctypes.CDLL(path)
        except OSError:
            continue
    raise Unreadable("CUPTI was not found. It comes with PyTorch's CUDA wheels, and with the CUDA toolkit")
