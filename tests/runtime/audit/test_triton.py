"""Triton decides on import whether it compiles or interprets, so each takes a process."""

import os
import subprocess
import sys

import pytest
from runtime.audit.building import HERE, needs_triton


@needs_triton
@pytest.mark.parametrize("how", ["compiled", "interpreted"])
def test_launches(how, tmp_path):
    variables = {"TRITON_INTERPRET": str(int(how == "interpreted")), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    command = [sys.executable, HERE / "triton_launches.py", how]
    result = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
