"""Compile the tests' CUDA sources, which takes no GPU."""

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from d9m._kernels import machine

HERE = Path(__file__).parent
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=os.pathsep.join(f"{each}/bin" for each in machine.toolkits()))

needs_nvcc = pytest.mark.skipif(not NVCC, reason="needs nvcc")
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is for Linux only")
needs_cupy = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")
needs_gpu = pytest.mark.skipif(not machine.has_nvidia_gpu(), reason="needs a CUDA GPU")
needs_no_gpu = pytest.mark.skipif(machine.has_nvidia_gpu(), reason="shows what happens with no GPU")


def nvcc(*arguments, output):
    command = [NVCC, "-std=c++17", *map(str, arguments), "-o", output]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return output
