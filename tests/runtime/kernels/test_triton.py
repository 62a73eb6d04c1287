"""Triton decides on import whether it compiles or interprets, so compiled kernels take a process."""

import os
import subprocess
import sys

import pytest
from runtime.kernels.building import HERE, needs_triton

import d9m

pytestmark = needs_triton


def test_launches(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    command = [sys.executable, HERE / "triton_launches.py"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter")
def test_a_preview_judges_interpreted_kernels(capsys):
    import torch
    import triton
    from runtime.kernels import triton_cases as cases

    floats, cell = torch.ones(4), torch.zeros(1)
    with d9m.guard():
        cases.total[(4,)](floats, cell)
    with d9m.guard(preview=True):
        with pytest.raises(d9m.NondeterminismError, match=r"(?s)^`total` adds floats.*cases.total\[\(4,\)\]"):
            cases.total[(4,)](floats, cell)
        cases.total[(4,)](floats.int(), count := torch.zeros(1, dtype=torch.int32))
        cases.largest[(4,)](floats, cell)
        with pytest.raises(triton.runtime.errors.InterpreterError):
            cases.total[(4,)](floats, None)
    assert cell == count == 4

    with d9m.guard(preview=True, allow=["kernel:total"]):
        cases.total[(4,)](floats, cell)
    with d9m.guard(preview=True, mode="warn"), pytest.warns(d9m.NondeterminismWarning, match="`total`"):
        cases.total[(4,)](floats, cell)
    assert cell == 12
    assert "`total`, 1 call" in capsys.readouterr().err
