"""On the CPU, `preview=True, substitute=False` raises for exactly the cases that the tables say go wrong on CUDA."""

import functools
from importlib import metadata

import pytest

import d9m
from d9m._census.measuring import measure
from d9m._census.model import Outcome
from d9m._census.torch_backend import Backend
from d9m._census.torch_cases import CASES
from d9mlint.census.claims import claims
from d9mlint.census.running import Machine

# Compiling a case would take ten seconds.
EAGER = [case for case in CASES if not case.gpu_only and not case.through]


@functools.cache
def gpu():
    installed = metadata.packages_distributions()
    names = (name for name in ("torch", "torchvision", "transformers", "torch_geometric") if name in installed)
    return Machine("cuda", "any", "tiny", {name: metadata.version(name) for name in names})


@pytest.mark.parametrize("case", EAGER, ids=lambda case: case.name)
def test_the_preview_agrees_with_the_tables(case, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # The backend would leave it set.
    result = measure(case, Backend("cpu"), d9m.guard(0, preview=True, substitute=False), 1, "tiny")
    if result.outcome is Outcome.SKIPPED and not case.call.name.startswith("torch."):
        pytest.skip(result.detail)
    faulty = [row for row in claims(case, gpu()) if row.strict != "mends"]
    if faulty:
        assert result.outcome is Outcome.RAISES, result
        assert result.phase in {row.phase for row in faulty}
    else:
        assert result == (Outcome.STABLE, "", "")
