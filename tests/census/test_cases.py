"""The cases against the tables, with no framework."""

from collections import Counter

import pytest

from d9m._census import Result
from d9m._core.cases import Outcome
from d9mlint.census.claims import claims, op_rows, outgrown, rows_for
from d9mlint.census.verdicts import judge
from d9mlint.census.workers import Machine, Measurement
from d9mlint.commands.census import CASES

ALL = [case for cases in CASES.values() for case in cases]
H200 = Machine("cuda", "H200", "full", {"torch": "2.11.0+cu130"})

# Why no case reaches a row. The key is its library and its op.
WITHOUT_CASE = {
    ("lightgbm", "histogram"): "It takes an OpenCL build, and runs outside any framework that the guard covers.",
    ("xgboost", "gblinear"): "Its threads race on the CPU, outside any framework that the guard covers.",
}
OUTSIDE = "It runs outside any framework that the guard covers."
BUILT_ON_TORCH = "It calls the op of PyTorch's, which has a case."
WITHOUT_CASE |= {(name, op): OUTSIDE for name in ("jax", "flax") for op in ("convolution", "scatter")}
WITHOUT_CASE |= {
    ("gensim", "training"): OUTSIDE,
    ("optuna", "brackets"): OUTSIDE,
    ("kornia", "grid_sample"): BUILT_ON_TORCH,
}
WITHOUT_CASE |= {(name, "convolution"): BUILT_ON_TORCH for name in ("diffusers", "monai", "stable-baselines3", "timm")}
WITHOUT_CASE |= {(name, "scaled_dot_product_attention"): BUILT_ON_TORCH for name in ("diffusers", "timm", "trl")}


def rows_without(cases):
    reached = {row for case in cases for row in rows_for(case)}
    return [row for row in op_rows() if row not in reached]


def case_for(start):
    return next(case for case in ALL if case.name.startswith(start))


def findings(start, outcomes, machine=H200):
    """`outcomes` has a word for each mode, and a phase after a slash."""
    words = (word.partition("/") for word in outcomes.split())
    results = [Result(Outcome(outcome), phase) for outcome, _, phase in words]
    modes = dict(zip(["default", "strict", "guard", "no-substitute"], results, strict=True))
    return [f"{kind}: {text}" for kind, text in judge(Measurement(machine, case_for(start), modes))]


def test_each_op_row_has_a_case_or_a_reason():
    rows = rows_without(ALL)
    assert [(row.names[0], row.when) for row in rows if (row.library.library, row.op) not in WITHOUT_CASE] == []
    assert {(row.library.library, row.op) for row in rows} == set(WITHOUT_CASE)


def test_a_case_reaches_only_the_rows_whose_condition_it_meets():
    others = [case for case in ALL if "antialias" not in case.name]
    assert [row.when for row in set(rows_without(others)) - set(rows_without(ALL))] == ["antialias"]


def test_names_are_unique():
    assert [name for name, count in Counter(case.name for case in ALL).items() if count > 1] == []


def test_the_tables_agree_with_what_a_gpu_has_shown():
    recorded = [case for case in ALL if case.on_cuda]
    unguarded = dict.fromkeys(["guard", "no-substitute"], Result(Outcome.SKIPPED))
    found = []
    for case in recorded:
        results = {"default": Result(Outcome.VARIES if case.racy else Outcome.STABLE), "strict": Result(case.on_cuda)}
        found += [(case.name, each) for each in judge(Measurement(H200, case, results | unguarded))]
    assert len(recorded) > 150
    assert found == []


@pytest.mark.parametrize(("version", "claim"), [("2.0.1", "raises"), ("2.1.0a0+git1", "mends"), ("3.5.0", "mends")])
def test_the_claim_is_that_for_the_installed_version_and_device(version, claim):
    case, machine = case_for("torch.gather("), H200._replace(versions={"torch": version})
    assert {row.strict for row in claims(case, machine)} == {claim}
    assert claims(case, machine._replace(device="cpu")) == []
    assert bool(list(outgrown(machine))) == (version == "3.5.0")


@pytest.mark.parametrize(
    ("start", "outcomes"),
    [
        ("torch.mm(float", "stable stable stable stable"),
        ("torch.gather(", "varies stable stable stable"),
        ("torch.gather(", "stable stable stable stable"),
        ("torch.take(", "varies raises/backward stable raises"),
        ("torch.cumprod(", "varies varies/forward stable raises"),
        ("triton_bin_sums(float", "varies varies raises raises"),
        ("triton_bin_sums(float", "stable stable raises raises"),
        ("torchvision.ops.roi_pool(", "skipped skipped skipped skipped"),
    ],
)
def test_agreement_gives_no_finding(start, outcomes):
    assert findings(start, outcomes) == []


@pytest.mark.parametrize(
    ("start", "outcomes", "expected"),
    [
        ("torch.mm(float", "varies stable stable stable", "tables: it varies by default and strict mode fixes it"),
        (
            "torch.gather(",
            "varies raises raises raises",
            "tables: it raises in strict mode, but torch.toml says `mends`",
        ),
        ("torch.take(", "varies stable stable stable", "tables: it is stable in strict mode"),
        ("torch.take(", "varies raises/forward stable raises", "tables: it raises in the forward pass"),
        ("torch.take(", "varies raises raises raises", "tables: the guard refuses it"),
        ("torch.cumprod(", "stable stable stable raises", "unconfirmed: it was stable"),
        ("torch.cumprod(", "varies varies varies raises", "guard: the guard lets it vary silently"),
        ("torch.take(", "varies raises stable stable", "guard: the guard with `substitute=False` lets it run"),
        ("triton_bin_sums(int", "stable stable raises stable", "guard: the guard refuses it"),
        ("torch.take(", "varies raises crashed skipped", "guard: the guard breaks it"),
        ("torch.take(", "error error error error", "failed: it fails in the default mode"),
        ("torch.take(", "varies error error error", "failed: it fails in strict mode"),
    ],
)
def test_each_disagreement_is_found(start, outcomes, expected):
    assert [text[: len(expected)] for text in findings(start, outcomes)] == [expected]
