import os
import shutil

import pytest

pytest.register_assert_rewrite("harness")

# Triton reads this when it is imported, which any test of torch may cause.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

# No test is about Inductor's vector code, and probing for it and compiling it is slow.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

# Threads that spin while they wait take the cores from the tests that run beside them.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
