import os
import shutil

import mock_cuda
import pytest

pytest.register_assert_rewrite("harness")

# Triton reads this when it is imported, which any test of torch may cause.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

# No test is about Inductor's vector code, and probing for it and compiling it is slow.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

# Threads that spin while they wait take the cores from the tests that run beside them.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


# On the mock CUDA driver, only the tests that are marked for it run, and none of them may skip.


def pytest_ignore_collect(collection_path):
    if mock_cuda.ACTIVE and collection_path.match("test_*.py") and collection_path.parent.name != "cuda":
        return "mark.on_mock" not in collection_path.read_text(encoding="utf-8") or None
    return None


def is_for_mock(item):
    return item.path.parent.name == "cuda" or item.get_closest_marker("on_mock")


def pytest_collection_modifyitems(config, items):
    if mock_cuda.ACTIVE:
        others = {each for each in items if each.get_closest_marker("off_mock") or not is_for_mock(each)}
        config.hook.pytest_deselected(items=list(others))
        items[:] = [each for each in items if each not in others]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if mock_cuda.ACTIVE and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"No test may skip on the mock. {report.longrepr[-1]}"
    return report


pytest_make_collect_report = pytest_runtest_makereport


@pytest.fixture(autouse=mock_cuda.ACTIVE)
def zeroed_memory():
    with mock_cuda.pooled(False):
        yield


@pytest.fixture(scope="session", autouse=mock_cuda.ACTIVE)
def passed_proofs():
    mock_cuda.pass_proofs()
