"""Find and run NVIDIA's tools."""

import glob
import os
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder

from d9m._kernels.machine import Unreadable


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
