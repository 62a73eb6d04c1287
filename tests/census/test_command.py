"""The command, on real workers."""

import json

import pytest
import torch
from harness import ROOT, d9mlint

from d9m._census import Job, torch_cases
from d9m._core.cases import Case, Name, floats
from d9mlint.census import workers
from d9mlint.commands import census

library = Name("torch")
TRIALS = {
    "crashing": Case(Name("signal").raise_signal(15)),
    "stable": Case(library.mm(floats(3, 4), floats(4, 2))),
    "refused": next(case for case in torch_cases.CASES if case.name.startswith("F.max_unpool2d")),
    "varying": Case(library.rand(4, generator=library.Generator())),  # No seed rewinds it between runs.
    "absent": Case(Name("no_such_library").op()),
    "wrong": Case(library.mm(floats(3, 4), floats(5, 2))),
}


@pytest.fixture(scope="module")
def measured():
    job = Job("torch", list(TRIALS.values()), "cpu", "tiny", runs=2)
    return dict(zip(TRIALS, workers.run(job), strict=True))


@pytest.fixture
def report(measured, monkeypatch):
    """Run the command on some of the trials, without measuring them again."""

    def report(names, *arguments):
        monkeypatch.setattr(workers, "run", lambda job: (measured[name] for name in names.split()))
        return d9mlint(ROOT, "census", "--framework", "torch", *arguments)

    return report


def test_each_outcome_is_measured_and_a_crash_loses_no_other_case(measured):
    assert {name: " ".join(each.outcome for each in found.results.values()) for name, found in measured.items()} == {
        "stable": "stable stable stable stable",
        "refused": "stable raises stable raises",
        "varying": "varies varies varies varies",
        "absent": "skipped skipped skipped skipped",
        "wrong": "error error error error",
        "crashing": "crashed skipped skipped skipped",
    }
    assert measured["stable"].machine.versions["torch"] == torch.__version__


@pytest.mark.parametrize(
    ("names", "status", "text"),
    [
        ("stable refused absent", 0, "Cases: 3. Skipped: 1. Failed: 0. Against the tables: 0. Against the guard: 0."),
        ("refused", 0, "stable         raises fwd     stable         raises fwd     F.max_unpool2d("),
        ("varying wrong", 1, "it varies in strict mode, but no row covers it"),
        ("varying", 1, "the guard lets it vary silently"),
        ("stable wrong", 2, "it fails in the default mode: RuntimeError: mat1 and mat2"),
        ("crashing", 2, "its process ended with"),
        ("absent", 2, "needs no_such_library (1)"),
    ],
)
def test_the_report_and_the_status(report, names, status, text):
    result = report(names)
    assert (result.status, result.err) == (status, "")
    assert text in result.out
    assert "No GPU is in use" in result.out


def test_json(report):
    document = json.loads(report("refused varying", "--output-format", "json").out)
    refused, varying = document["cases"]
    assert (document["version"], document["frameworks"]["torch"]["device"]) == (1, "cpu")
    assert refused["results"]["guard"] == {"outcome": "stable", "phase": "", "detail": ""}
    assert refused["findings"] == []
    assert [each["kind"] for each in varying["findings"]] == ["tables", "guard", "guard"]


def test_a_framework_that_does_not_start_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudart is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = d9mlint(tmp_path, "census", "--framework", "torch")
    assert (result.status, result.out) == (2, "")
    assert "cannot measure torch" in result.err and "libcudart is missing" in result.err


def test_listing_takes_the_filters():
    names = d9mlint(ROOT, "census", "--list", "--only", "bincount", "--framework", "torch").out.splitlines()
    assert names == [case.name for case in census.CASES["torch"] if "bincount" in case.name] != []


@pytest.mark.parametrize(
    "arguments", ["--runs 1", "--runs x", "--timeout 0", "--only (", "--only nothing!", "train.py"]
)
def test_wrong_usage(arguments):
    result = d9mlint(ROOT, "census", *arguments.split())
    assert (result.status, result.out) == (2, "")
    assert result.err.startswith("error: ") and result.err.count("\n") == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_nothing_varies_silently_and_nothing_stable_is_refused():
    result = d9mlint(ROOT, "census", "--framework", "torch", "--device", "cuda")
    assert result.status == 0, result.out
