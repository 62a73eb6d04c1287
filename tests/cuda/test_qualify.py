"""The command that qualifies a GPU."""

import contextlib
import json
import subprocess
import sys

import pytest
import torch
import torch_speed
from harness import ROOT
from mock_cuda import needs_mock


@needs_mock
def test_every_stage_runs_and_the_mock_is_not_qualified(tmp_path, monkeypatch):
    monkeypatch.setenv("D9M_CACHE_DIR", str(tmp_path))  # The proofs fail, and the other tests need them passed.
    words = [f"--only={word}" for word in ("U-Net", "regions", "torch.nn.AvgPool3d")]
    command = [sys.executable, ROOT / "benchmarks/qualify.py", tmp_path / "gpu.json", "--small", "--seconds=1200"]
    done = subprocess.run([*command, *words], capture_output=True, text=True, timeout=1300)
    report = json.loads((tmp_path / "gpu.json").read_text())
    faults = {name: [row["fault"] for row in stage["rows"]] for name, stage in report["stages"].items()}
    assert {stage["status"] for stage in report["stages"].values()} == {"done"}, done.stderr
    assert (done.returncode, report["qualified"]) == (1, False)
    assert "no GPU" in report["stages"]["machine"]["rows"][0]["name"]
    assert all(faults.values())
    assert faults["values"] == ["its result is wrong"] * 2
    assert faults["proofs"] == ["its result differs from that of `_roi_pool_backward`"]
    assert faults["audit"] == [""] * 5


@pytest.mark.parametrize("weight", ["1", "nan"])
def test_runs_that_end_in_nan_do_not_count_as_repeating(weight, monkeypatch):
    model = torch.nn.ParameterList([torch.tensor(float(weight))])
    monkeypatch.setattr(torch_speed, "trainer", lambda *_: (model, lambda: None))
    result = torch_speed.measure_model("any", contextlib.nullcontext, torch_speed.Options([], True, False, 1, 2))
    assert result.repeats == (weight == "1")
