"""These tests run on the mock driver, and on a GPU unless they read the mock's log."""

import subprocess
import sysconfig
from pathlib import Path

import mock_cuda
import pytest
import torch
from runtime.conftest import run  # noqa: F401
from runtime.kernels.building import NVCC, nvcc

HERE = Path(__file__).parent


def pytest_runtest_setup():
    if not torch.cuda.is_available():
        pytest.skip(f"needs a GPU, or the mock driver: run {mock_cuda.HOW}")


@pytest.fixture(scope="session")
def extension(tmp_path_factory):
    """The path of `extension.so`. `large.so` lies beside it."""
    if not NVCC:
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("extension")
    options = ["-shared", "-Xcompiler=-fPIC", f"-I{sysconfig.get_path('include')}", HERE / "extension.cu"]
    options.append("-arch=sm_{}{}".format(*torch.cuda.get_device_capability()))
    if mock_cuda.ACTIVE:  # It stands in for the runtime, which nvcc would otherwise copy into the library.
        options.append("-cudart=none")
    nvcc(*options, "-DLARGE", "--no-compress", output=folder / "large.so")
    return nvcc(*options, output=folder / "extension.so")


@pytest.fixture(scope="session")
def autograd_function(extension):
    root, library = Path(torch.__file__).parent, extension.with_name("autograd_function.so")
    command = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", HERE / "autograd_function.cpp", extension]
    subprocess.run([*command, f"-L{root}/lib", "-ltorch_cpu", "-lc10", "-o", library], check=True, timeout=600)
    return library
