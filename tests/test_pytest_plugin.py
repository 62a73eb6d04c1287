"""The plugin, as pytest loads it through its entry point. One run of a small suite serves most of these tests."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from harness import write

SUITE = """
# file: test_suite.py
import multiprocessing, random, unittest, warnings
import numpy as np, pytest, d9m
from d9m._core import scopes as _scopes

deterministic = pytest.mark.deterministic
seen = []

def policy():
    return _scopes.current() and _scopes.current().policy

def entropy():
    return np.random.default_rng().random()

@pytest.fixture(scope="module")
def wide():
    return policy()

@pytest.fixture
def narrow():
    yield random.random()
    seen.append(policy())

@pytest.fixture
def bad_start():
    entropy()

@pytest.fixture
def bad_end():
    yield
    entropy()

@deterministic(3)
def test_fixtures(narrow, wide):
    assert narrow == random.Random(3).random() and wide is None

def test_unmarked():
    entropy()
    assert policy() is None and seen[0] is not None

@deterministic
def test_unseeded():
    np.random.rand()
    random.random()

@deterministic
def test_unseeded_again():
    np.random.rand()

@deterministic
def test_setup(bad_start): pass

@deterministic
def test_teardown(bad_end): pass

@deterministic
def test_failing_anyway():
    entropy()
    assert 1 == 2

@deterministic
@pytest.mark.filterwarnings("ignore")
def test_blanket_filter():
    entropy()

@deterministic
@pytest.mark.filterwarnings("ignore::d9m.NondeterminismWarning")
def test_class_filter():
    entropy()

@deterministic
@pytest.mark.filterwarnings("ignore:this line makes")
def test_text_filter():
    entropy()

@deterministic
def test_expected():
    warnings.warn("of another kind")
    with pytest.warns(d9m.NondeterminismWarning):
        entropy()

@deterministic
@pytest.mark.xfail(strict=True)
def test_xfail():
    entropy()

@deterministic
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_fork():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(entropy)

@deterministic
def test_refusal():
    raise RuntimeError(
        "put_ does not have a deterministic implementation, but you set 'torch.use_deterministic_algorithms(True)'."
    )

@deterministic(1, mode="warn", allow=["kernel:far"])
class TestNearest:
    @deterministic(2, allow=["kernel:near"], substitute=False)
    def test_nearest(self):
        assert random.random() == random.Random(2).random()
        assert policy() == ("warn", ("kernel:far", "kernel:near"), False, False)

@deterministic
class Case(unittest.TestCase):
    def test_unittest(self):
        entropy()

@deterministic(sead=1)
def test_bad_keyword(): pass

@deterministic(-1)
def test_bad_seed(): pass

@deterministic(allow="put_")
def test_bad_allow(narrow): pass

def test_nothing_is_left():
    assert policy() is None
"""


def run_pytest(folder, *arguments):
    """Each test's name, with its outcomes other than passing and their texts."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "--strict-markers", "--junitxml=out.xml", "-p", "d9m", *arguments]
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The others are slow to start.
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    cases = ElementTree.parse(folder / "out.xml").iter("testcase") if (folder / "out.xml").exists() else []
    return done, {case.get("name"): {each.tag: each.text for each in case} for case in cases}


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    write(folder, SUITE)
    return run_pytest(folder)


@pytest.mark.parametrize(
    "name", ["fixtures", "unmarked", "class_filter", "text_filter", "expected", "nearest", "nothing_is_left"]
)
def test_what_passes(suite, name):
    assert suite[1][f"test_{name}"] == {}


@pytest.mark.parametrize(
    ("name", "outcome", "texts"),
    [
        ("unseeded", "failure", ["NumPy's global stream", "np.random.rand()", "Python's global stream"]),
        ("unseeded_again", "failure", ["NumPy's global stream"]),
        ("setup", "failure", ["generator from entropy"]),
        ("teardown", "error", ["generator from entropy"]),
        ("failing_anyway", "failure", ["assert 1 == 2"]),
        ("blanket_filter", "failure", ["generator from entropy"]),
        ("xfail", "skipped", []),
        pytest.param(
            *("fork", "failure", ["generator from entropy"]),
            marks=pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
        ),
        ("refusal", "failure", ["d9m.NondeterminismError: `put_`"]),
        ("unittest", "failure", ["generator from entropy"]),
        ("bad_keyword", "failure", ["takes one seed and the keywords mode"]),
        ("bad_seed", "failure", ["the seed must be from 0"]),
        ("bad_allow", "error", ["takes a list of names"]),
    ],
)
def test_what_does_not_pass(suite, name, outcome, texts):
    found = suite[1][f"test_{name}"]
    assert list(found) == [outcome]
    assert [text for text in texts if text not in found[outcome]] == []


def test_no_warning_is_lost(suite):
    assert "UserWarning: of another kind" in suite[0].stdout
    assert "Captured d9m call" in suite[0].stdout


def test_flags_reach_every_test_and_its_own_guards(tmp_path):
    write(
        tmp_path,
        """
        # file: test_flags.py
        import random, pytest, d9m
        from d9m._core import scopes as _scopes

        @pytest.mark.parametrize("turn", [1, 2])
        def test_all(turn):
            assert random.random() == random.Random(5).random()
            with d9m.guard():
                assert _scopes.current().policy == ("warn", ("put_", "kernel:a", "kernel:b"), False, True)

        @pytest.mark.deterministic(enabled=False)
        def test_left_out():
            assert not _scopes.OPEN

        @pytest.mark.deterministic(None)
        def test_no_seed():
            random.random()
        """,
    )
    flags = "--d9m-seed 5 --d9m-mode warn --d9m-allow put_,kernel:a --d9m-allow kernel:b --d9m-no-substitute"
    _, cases = run_pytest(tmp_path, "--d9m", "--d9m-preview", *flags.split())
    assert {name: list(found) for name, found in cases.items()} == {
        "test_all[1]": [],
        "test_all[2]": [],
        "test_left_out": [],
        "test_no_seed": ["failure"],
    }


def test_a_bad_flag_is_a_usage_error(tmp_path):
    done, _ = run_pytest(tmp_path, "--d9m", "--d9m-allow", "putt_")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "Did you mean 'put_'?" in done.stderr


def test_unasked_it_imports_nothing(tmp_path):
    write(
        tmp_path,
        """
        # file: test_plain.py
        import sys

        def test_plain(tmp_path):
            assert "d9mlint.pytest_plugin" in sys.modules
            assert {"d9m", "libcst", "numpy", "tensorflow", "torch"}.isdisjoint(sys.modules)
        """,
    )
    assert run_pytest(tmp_path)[1] == {"test_plain": {}}
