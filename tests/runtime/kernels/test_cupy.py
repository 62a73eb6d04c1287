"""CuPy's own code and compiler, over a device that is pretended from before its import."""

import os
import subprocess
import sys

from runtime.kernels.building import HERE, needs_cupy, needs_gpu, needs_no_gpu, needs_triton


@needs_cupy
@needs_triton
@needs_no_gpu
def test_launches(tmp_path):
    environment = {**os.environ, "CUPY_CACHE_DIR": str(tmp_path / "cupy")}
    command = [sys.executable, HERE / "cupy_launches.py", tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


@needs_gpu
def test_a_real_launch(run):
    run("""
        import cupy, pytest, d9m

        SOURCE = 'extern "C" __global__ void total(T* all, T* cell) { atomicAdd(cell, all[blockIdx.x]); }'

        def total(values, kind):
            cell = cupy.zeros(1, values.dtype)
            cupy.RawKernel(f"typedef {kind} T; {SOURCE}", "total")((len(values),), (1,), (values, cell))
            return cell[0]

        floats = cupy.random.randn(1 << 16, dtype="f")
        integers = (floats * 100).astype("i")
        assert len({float(total(floats, "float")) for _ in range(30)}) > 1
        with d9m.guard():
            with pytest.raises(d9m.NondeterminismError, match="`total` adds floats atomically"):
                total(floats, "float")
            assert total(integers, "int") == integers.sum()
    """)
