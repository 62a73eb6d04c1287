// A Python extension, which `ctypes` can load too. With -DLARGE it has too much GPU code to be read at once.
#include <Python.h>

#include <csignal>
#include <thread>

namespace demo {
template <typename T>
__global__ void total(T* sum) { atomicAdd(sum, T(threadIdx.x)); }
template __global__ void total(float*);
template __global__ void total(int*);
}

namespace vision::ops {
template <typename T>
__global__ void roi_pool_backward_kernel_impl(T* sum) { atomicAdd(sum, T(1)); }
template __global__ void roi_pool_backward_kernel_impl(float*);
}

#ifdef LARGE
__device__ char ballast[5 << 20] = {1};
#endif

static void* cell;
static cudaStream_t stream;
static void launch(bool floats) {
    if (!cell) cudaMalloc(&cell, 4);
    if (floats) demo::total<<<1, 32, 0, stream>>>((float*)cell);
    else demo::total<<<1, 32, 0, stream>>>((int*)cell);
}
extern "C" void use_stream(cudaStream_t wanted) { stream = wanted; }

// More launches follow the one that matters, as they would in a real op.
extern "C" void sum(int floats) { launch(floats), launch(false), launch(false); }
extern "C" void sum_in_a_thread() { std::thread(sum, 1).join(); }
extern "C" void sum_after_ctrl_c() { raise(SIGINT), sum(0); }

static PyObject* python_sum(PyObject*, PyObject* floats) {
    sum(PyObject_IsTrue(floats));
    Py_RETURN_NONE;
}
static PyMethodDef methods[] = {{"sum", python_sum, METH_O}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "extension", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_extension() { return PyModule_Create(&module); }
