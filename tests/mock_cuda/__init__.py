"""A mock CUDA driver, on which PyTorch's CUDA build does its real dispatch with no GPU. See docs/contributing.md.

Memory is the host's, and starts as zeros. Copies are made, and kernels are only logged, so no result has a value.
"""

import contextlib
import ctypes
import dataclasses
import functools
import os

import pytest

ACTIVE = "MOCK_CUDA" in os.environ
HOW = "`python tests/mock_cuda pytest`, with a CUDA build of PyTorch"

needs_mock = pytest.mark.skipif(not ACTIVE, reason=f"reads the mock driver's log: run {HOW}")


@dataclasses.dataclass
class Activity:
    kernels: list = dataclasses.field(default_factory=list)  # The symbols of those that nvcc compiled.
    compiled: list = dataclasses.field(default_factory=list)  # The names of Triton's and NVRTC's.
    routines: list = dataclasses.field(default_factory=list)  # Those of cuDNN, cuBLAS and NVIDIA's other libraries.
    syncs: int = 0
    timings: int = 0
    replays: int = 0
    peak: int = 0  # The most of the allocated bytes that were held at once.
    allocated: int = 0

    @property
    def launches(self):
        return len(self.kernels) + len(self.compiled) + len(self.routines)


@functools.cache
def driver():
    library = ctypes.CDLL("libcuda.so.1")
    library.mock_take.restype = ctypes.c_char_p
    return library


@contextlib.contextmanager
def watched():
    """Yield an `Activity`, which is filled as the block ends. On a GPU it stays empty."""
    activity, memory = Activity(), (ctypes.c_size_t * 2)()
    if not ACTIVE:
        yield activity
        return
    driver().mock_take(memory)
    try:
        yield activity
    finally:
        events = [line.split(" ", 1) for line in driver().mock_take(memory).decode().splitlines()]
        kinds = "kernel", "jit", "library", "sync", "timing", "replay"
        found = [[name for kind, name in events if kind == each] for each in kinds]
        vars(activity).update(vars(Activity(*found[:3], *map(len, found[3:]), *memory)))


def measured(step):
    """What a second call does, when all that is cached is there."""
    step()
    with watched() as activity:
        step()
    return activity


def captured(step):
    """What a CUDA graph of `step` holds, after the warm-up that PyTorch asks for. It raises if there can be none."""
    import torch

    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        step()
    with pooled(True), torch.cuda.stream(stream), watched() as activity:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            step()
        finally:
            graph.capture_end()
    return activity


@contextlib.contextmanager
def pooled(on):
    """Turn PyTorch's pool of memory on or off. Graphs need it, and with it a new tensor may hold an old one's bytes."""
    import torch

    torch.cuda.init()
    before = torch._C._cuda_cudaCachingAllocator_is_enabled()
    torch.cuda.memory.caching_allocator_enable(on or not ACTIVE)
    try:
        yield
    finally:
        torch.cuda.memory.caching_allocator_enable(before)


def pass_proofs():
    """No kernel has a value on the mock, so none could pass its proof. Child processes find these verdicts too."""
    import torch

    from d9m._ops.torch import proofs

    for name in proofs.NAMES:
        proofs.record(name, torch.device("cuda", 0))
