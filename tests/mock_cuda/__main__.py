"""Run a command on the mock driver, such as `python tests/mock_cuda pytest`."""

import os
import sys
from pathlib import Path

from building import built

if len(sys.argv) < 2:
    sys.exit(__doc__)

# What is compiled or proved on the mock stays apart from the caches of a real GPU.
cache = Path(os.environ.get("MOCK_CUDA_CACHE") or Path(__file__).parents[2] / "build/mock-cuda").resolve()
cache.mkdir(parents=True, exist_ok=True)
folder = built(cache)
variables = {
    "MOCK_CUDA": folder,
    "LD_PRELOAD": folder / "libcuda.so.1",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(Path(__file__).parents[1].resolve()), os.environ.get("PYTHONPATH")])
    ),
    "TRITON_LIBCUDA_PATH": folder,
    "TRITON_INTERPRET": 0,
    "TRITON_CACHE_DIR": cache / "triton",
    "TORCHINDUCTOR_CACHE_DIR": cache / "inductor",
    "TORCHINDUCTOR_COMPILE_THREADS": 1,
    "PYTORCH_KERNEL_CACHE_PATH": cache,
    "D9M_CACHE_DIR": cache / "d9m",
    # The mock lacks cuDNN's graph interface.
    "TORCH_CUDNN_V8_API_DISABLED": 1,
    "TORCH_CUDNN_SDPA_DEPRIORITIZED": 1,
}
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | {name: str(value) for name, value in variables.items()})
