"""Triton kernels for the tests to launch."""

import triton
import triton.language as tl


@triton.jit
def add_to(cell, value):
    tl.atomic_add(cell, value, sem="relaxed")


@triton.jit
def total(values, cell):
    add_to(cell, tl.load(values + tl.program_id(0)))


@triton.jit
def largest(values, cell):
    tl.atomic_max(cell, tl.load(values + tl.program_id(0)) + 1)


@triton.jit
def locked(values, lock):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(values, tl.load(values) + 1)
    tl.atomic_xchg(lock, 0)


@triton.jit
def swapped(values, cell):
    seen = tl.load(cell)
    expected = ~seen
    while seen != expected:
        expected = seen
        added = expected.to(tl.float32, bitcast=True) + tl.load(values)
        seen = tl.atomic_cas(cell, expected, added.to(tl.int32, bitcast=True))


@triton.jit
def tiled(values, cells):
    tile = tl.make_tensor_descriptor(cells, [16, 16], [16, 1], [16, 16])
    tile.atomic_add([0, 0], tl.load(values + tl.zeros((16, 16), tl.int32)))
