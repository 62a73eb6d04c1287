"""This machine's GPUs, found without starting CUDA, NVIDIA's tools on it, and this process's libraries."""

import ctypes
import glob
import os
import re
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder

_MAJOR, _MINOR = 75, 76  # The attributes that give a device's generation.
_LAZY = 2
_EXECUTABLE = re.compile(rb" r-xp [^/\n]*(/.*)")


def toolkits() -> list[str]:
    """The folders that may hold a CUDA toolkit, or a part of one."""
    named = (os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"))
    return [*filter(None, named), "/usr/local/cuda"]


def package_folders(name: str) -> list[str]:
    """Where a package is installed, without importing it."""
    if (module := sys.modules.get(name)) is not None:
        return list(getattr(module, "__path__", ()))
    spec = PathFinder.find_spec(name)
    return list((spec and spec.submodule_search_locations) or ())


def loaded_libraries() -> list[str]:
    # `dl_iterate_phdr` would wait for the GIL while it holds the loader's lock, and an import takes them the other way.
    try:
        with open("/proc/self/maps", "rb") as file:
            maps = file.read()
    except FileNotFoundError:
        raise Unreadable("the audit can list a process's libraries only on Linux") from None
    paths = map(os.fsdecode, dict.fromkeys(_EXECUTABLE.findall(maps)))
    return [path for path in paths if not path.startswith(("/dev/", "/memfd:"))]


def run(name: str, *arguments: str, folder: str) -> str:
    """Run `cuobjdump` or `nvdisasm`. Each release knows only some GPUs, so every copy is tried."""
    problem = f"`{name}` was not found. Install Triton or the CUDA toolkit, which both have it"
    for tool in _copies(name):
        try:
            result = subprocess.run(
                [tool, *arguments],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=600,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            problem = f"`{name}` did not run ({error})"
            continue
        if result.returncode == 0:
            return result.stdout
        problem = f"`{name}` failed ({' '.join(result.stderr.split())[:200] or f'status {result.returncode}'})"
    raise Unreadable(problem)


def _copies(name: str) -> list[str]:
    folders = [os.path.join(each, "backends", "nvidia", "bin") for each in package_folders("triton")]
    folders += [found for each in package_folders("nvidia") for found in glob.glob(f"{glob.escape(each)}/*/bin")]
    folders += [os.path.join(each, "bin") for each in toolkits()]
    found = [*(shutil.which(name, path=folder) for folder in folders), shutil.which(name)]
    return list(dict.fromkeys(map(os.path.realpath, filter(None, found))))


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
