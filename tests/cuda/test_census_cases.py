"""The census's cases on the CUDA path, eager and compiled."""

import re

import mock_cuda
import pytest
import torch
from mock_cuda import promises
from mock_cuda.promises import Budget
from mock_cuda.values import computed

import d9m
from d9m._adapters.torch.census import Backend
from d9m._census import Builder, torch_cases
from d9m._core.cases import Outcome

pytestmark = [mock_cuda.needs_mock, pytest.mark.filterwarnings("ignore", "error:d9m")]

# CI installs neither of the first three, and the mock lacks cuDNN's attention.
ABSENT = re.compile("transducer_loss|cupy_|torch_geometric|CUDNN_ATTENTION")
REFUSED = re.compile(r"triton_bin_sums\(float")
BUDGETS = {
    # A product sorts its factors. Torch's own backward formula takes two, and sorts again for its sums.
    r"_reduce\(.*'prod'": Budget(launches=4),
    "reduce='multiply'": Budget(more_launches=18, memory=6),
    r"index_reduce\(.*'mean'": Budget(memory=2.5),
}
# In deterministic mode the compiler sorts for each scatter, where it would add with atomics. Strict mode gives no
# measure for these families, as it refuses some of their ops. A long scan also takes several launches in place of one.
COMPILED_BUDGETS = {
    "pooling": Budget(launches=3.2, memory=3),
    "indexing": Budget(launches=7),
    "statistics": Budget(launches=3.3),
}
BREAKS = re.compile("bincount|ctc_loss")  # They end a graph, and the calls after them would run uncompiled.

CASES = [case for case in torch_cases.CASES if not ABSENT.search(case.name)]
each_case = pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])


def parts(case):
    with computed():
        make, args, kwargs = Builder(Backend("cuda"), "small").parts(case)
        function = make()
    return (lambda: function(*args, **kwargs)), [args, kwargs, list(getattr(function, "parameters", list)())]


def budget(name):
    return next((each for pattern, each in BUDGETS.items() if re.search(pattern, name)), Budget())


@each_case
def test_the_guard_keeps_its_promises(case):
    step = promises.with_gradients(*parts(case))
    if REFUSED.search(case.name):
        with pytest.raises(d9m.NondeterminismError), d9m.guard():
            step()
    else:
        assert not "; ".join(promises.broken(step, budget(case.name)))


@each_case
def test_with_no_substitute_what_would_vary_is_refused_at_the_users_line(case):
    step = promises.with_gradients(*parts(case))
    try:
        try:
            activity = promises.outcome(step, promises.training(substitute=False)).eager
        except d9m.NondeterminismError:
            raise
        except RuntimeError:
            activity = promises.outcome(step, promises.training(substitute=False), needs_values=True).eager
    except d9m.NondeterminismError as error:
        promises.assert_names_line(error, __file__)
        assert case.on_cuda is not Outcome.STABLE
    else:
        assert not promises.unordered(activity)
        assert case.on_cuda in (Outcome.STABLE, None)


@pytest.mark.parametrize("family", torch_cases.FAMILIES[:6], ids=lambda family: family.__name__)
def test_compiled_code_keeps_the_promises(family):
    """One graph holds each call of the family that may vary, since compiling is slow."""
    calls = {}
    for case in family():
        words = [each for each in (*case.call.args, *case.call.kwargs.values()) if isinstance(each, str | bool)]
        if (case.racy or case.on_cuda is not Outcome.STABLE) and not ABSENT.search(case.name):
            calls.setdefault((case.call.name.rpartition(".")[2], *words), case)
    built = [
        parts(case) for case in calls.values() if isinstance(case.call.callee, str) and not BREAKS.search(case.name)
    ]
    built = [each for each in built if not promises.original(promises.with_gradients(*each))[1]]
    torch.compiler.reset()
    allowed = COMPILED_BUDGETS.get(family.__name__, Budget())
    functions = [function for function, _ in built]
    compiled = torch.compile(lambda: [function() for function in functions], fullgraph=True)
    assert promises.broken(promises.with_gradients(compiled, [leaves for _, leaves in built]), allowed) == []
