import os
import shutil

import pytest

pytest.register_assert_rewrite("harness")

# Triton reads this when it is imported, which any test of torch may cause.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")
