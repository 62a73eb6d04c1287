"""Launch kernels through CuPy's own code and compiler. Only the device is pretended. `test_cupy.py` runs this."""

import ctypes
import importlib
import itertools
import sys
import warnings
from ctypes import c_char_p, c_int, c_size_t, c_ssize_t, c_void_p, py_object
from importlib.machinery import ExtensionFileLoader
from pathlib import Path

import numpy as np
import pytest

import d9m
from d9m._kernels import machine

SOURCE = """
__device__ int state;
template <typename T> __global__ void total(T* cell) { atomicAdd(cell, T(threadIdx.x)); }
extern "C" __global__ void floats(float* cell) { atomicAdd(cell, float(threadIdx.x)); }
extern "C" __global__ void integers(int* cell) { atomicAdd(cell, threadIdx.x); }
"""

handles = itertools.count(1 << 20, 1 << 20)
functions = {}  # By handle, the module's handle and the name.
launched = []


def get_function(module, name):
    handle = module + sum(map(ord, name))
    functions[handle] = module, name
    return handle


# By the module that exports it to CuPy's others, each C function's result, leading parameters and stand-in.
DEVICE = {
    "runtime": {
        "_ensure_context": (py_object, [], lambda: None),
        "getDevice": (c_int, [], lambda: 0),
        "getDeviceCount": (c_int, [], lambda: 1),
        "setDevice": (py_object, [], lambda: None),
        "deviceGetAttribute": (c_int, [c_int], lambda which: {75: 8, 76: 0}.get(which, 1024)),  # It is an sm_80.
        "malloc": (c_ssize_t, [c_size_t], lambda size: next(handles)),
        "free": (py_object, [], lambda: None),
    },
    "driver": {
        "moduleLoad": (c_ssize_t, [], lambda: next(handles)),
        "moduleLoadData": (c_ssize_t, [], lambda: next(handles)),
        "moduleUnload": (py_object, [], lambda: None),
        "moduleGetFunction": (c_ssize_t, [c_ssize_t, py_object], get_function),
        "moduleGetGlobal": (c_ssize_t, [c_ssize_t], lambda module: module),
        "launchKernel": (py_object, [c_ssize_t], lambda function: launched.append(functions[function])),
    },
}


def import_cupy():
    """Cython's modules call each other through tables of capsules, which they read on import."""
    name_of = ctypes.PYFUNCTYPE(c_void_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_void_p, c_char_p)(("PyCapsule_New", ctypes.pythonapi))
    execute = ExtensionFileLoader.exec_module

    def pretend(loader, module):
        execute(loader, module)
        stand_ins = DEVICE.get(module.__name__.removeprefix("cupy_backends.cuda.api."), {})
        for name, (result, parameters, function) in stand_ins.items():
            pointer = ctypes.PYFUNCTYPE(result, *parameters)(function)
            ctypes.pythonapi.Py_IncRef(py_object(pointer))
            module.__pyx_capi__[name] = capsule(pointer, name_of(module.__pyx_capi__[name]), None)
            setattr(module, name, function)

    ExtensionFileLoader.exec_module = pretend
    cupy = importlib.import_module("cupy")
    ExtensionFileLoader.exec_module = execute
    return cupy


def refuses(launch, name):
    launched.clear()
    with pytest.raises(d9m.NondeterminismError, match=f"^`{name}` adds floats atomically") as error:
        launch()
    assert not launched
    return str(error.value)


def passes(launch):
    launched.clear()
    launch()
    (only,) = launched
    return only


def raw(kernel):
    return lambda: kernel((1,), (32,), (np.int64(0),))


def raw_kernels():
    early = cupy.RawKernel(SOURCE, "floats")
    before = passes(raw(early))
    with d9m.guard():
        assert "cupy_launches.py:" in refuses(raw(early), "floats")
        refuses(raw(cupy.RawKernel(SOURCE + "// Another.", "floats")), "floats")
        passes(raw(cupy.RawKernel(SOURCE, "integers")))
        with d9m.guard(allow=["kernel:floats"]):
            assert passes(raw(early)) == before  # The same module, so its global variables are kept.
    with d9m.guard(mode="warn"), pytest.warns(d9m.NondeterminismWarning, match="`floats`") as record:
        for _ in range(2):
            passes(raw(early))
    assert len(record) == 1
    assert passes(raw(early)) == before


def raw_modules(folder):
    early = cupy.RawModule(code=SOURCE, name_expressions=["total<float>", "total<int>"])
    state = early.get_global("state").ptr
    path = folder / "kernels.cubin"
    path.write_bytes(cupy.cuda.compiler.compile_using_nvrtc(SOURCE)[0])
    with d9m.guard():
        refuses(raw(early.get_function("total<float>")), "total")
        passes(raw(early.get_function("total<int>")))
        assert early.get_global("state").ptr == state
        refuses(raw(cupy.RawModule(path=str(path)).get_function("floats")), "floats")


def cupys_own():
    floats, integers = cupy.empty(8, "f"), cupy.empty(8, "i")
    early = cupy.ElementwiseKernel("T x", "raw T cell", "atomicAdd(&cell[0], x)", "early")
    passes(lambda: early(floats, floats))
    with d9m.guard():
        refuses(lambda: early(floats, floats), "early")
        passes(lambda: early(integers, integers))
        refuses(lambda: cupy.add.at(floats, integers, floats), "cupy_scatter_add")
        passes(lambda: floats + floats)
    passes(lambda: early(floats, floats))


if __name__ == "__main__":
    warnings.simplefilter("error", d9m.NondeterminismWarning)
    machine.has_nvidia_gpu = lambda: True
    cupy = import_cupy()
    start = cupy.cuda.compiler.function, cupy._core.raw._get_raw_module
    raw_kernels()
    raw_modules(Path(sys.argv[1]))
    cupys_own()
    assert (cupy.cuda.compiler.function, cupy._core.raw._get_raw_module) == start
