"""On the CPU, `preview=True, substitute=False` raises for exactly the cases that the tables say go wrong on CUDA."""

import functools
from importlib import metadata

import pytest

import d9m
from d9m._census import measure, tf_cases, torch_cases
from d9m._core.cases import Outcome
from d9mlint.census.claims import claims
from d9mlint.census.workers import Machine

LIBRARIES = "torch torchvision transformers torch_geometric tensorflow keras"


def each_of(cases):
    """All but those that need a GPU, or a compiler, which takes ten seconds for each."""
    eager = [case for case in cases if not case.gpu_only and not case.through]
    return pytest.mark.parametrize("case", eager, ids=lambda case: case.name)


@functools.cache
def gpu():
    providers = metadata.packages_distributions()
    versions = {name: metadata.version(providers[name][0]) for name in LIBRARIES.split() if name in providers}
    return Machine("cuda", "any", "tiny", versions)


def assert_agrees(case, backend):
    result = measure(case, backend, d9m.guard(0, preview=True, substitute=False), 1, "tiny")
    if result.outcome is Outcome.SKIPPED and not case.call.name.startswith("torch."):
        pytest.skip(result.detail)
    if faulty := [row for row in claims(case, gpu()) if row.strict != "mends"]:
        assert result.outcome is Outcome.RAISES, result
        assert result.phase in {row.phase for row in faulty}
    else:
        assert result == (Outcome.STABLE, "", "")


@each_of(torch_cases.CASES)
def test_torch(case, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # The backend would leave it set.
    assert_agrees(case, pytest.importorskip("d9m._adapters.torch.census").Backend("cpu"))


@each_of(tf_cases.CASES)
def test_tensorflow(case):
    assert_agrees(case, pytest.importorskip("d9m._adapters.tf.census").Backend(None))
