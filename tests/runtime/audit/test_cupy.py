"""CuPy's own code and compiler, over a device that is pretended from before its import."""

import os
import subprocess
import sys

from runtime.audit.building import HERE, needs_cupy, needs_no_gpu, needs_triton


@needs_cupy
@needs_triton
@needs_no_gpu
def test_launches(tmp_path):
    environment = {**os.environ, "CUPY_CACHE_DIR": str(tmp_path / "cupy")}
    command = [sys.executable, HERE / "cupy_launches.py", tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
