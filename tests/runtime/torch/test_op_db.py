"""Our ops on the sample inputs and the error inputs of torch's own test suite."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from runtime.torch.running import DEVICE, assert_same, find, our_code, outcome, substituted
from runtime.torch.table import ROWS

import d9m

pytestmark = pytest.mark.filterwarnings("ignore")

# Torch has no samples for `upsample` and `lp_pool3d`, and those of the products in `torch` itself are dense.
NAMES = sorted(
    {row.path for row in ROWS if not row.path.startswith("Tensor.")}
    - {"nn.functional.upsample", "nn.functional.lp_pool3d"}
    - {"addmm", "matmul", "mm", "mv", "spmm", "sparse.addmm", "ctc_loss", "embedding_bag"}
)


@functools.cache
def infos():
    with mock.patch.object(torch.backends, "disable_global_flags"):  # The import would lock cuDNN's settings.
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def infos_for(name):
    found = [info for info in infos() if info.name == name]
    assert found
    return found


def seeded(function):
    def run(*args, **kwargs):
        torch.manual_seed(0)  # Fractional pooling draws its windows.
        return function(*args, **kwargs)

    run.__name__ = function.__name__
    return run


@pytest.mark.parametrize("name", NAMES)
def test_sample_inputs(name):
    count = 0
    for info in infos_for(name):
        for dtype in {torch.float64, torch.complex128, torch.int64} & info.supported_dtypes(DEVICE):
            if "median" in name and (DEVICE, dtype) == ("cuda", torch.int64):
                continue  # These samples have ties, and torch's kernel returns the index of any.
            grad = info.supports_autograd and dtype in info.supported_backward_dtypes(DEVICE)
            samples = list(info.sample_inputs(DEVICE, dtype, requires_grad=grad))
            for sample in samples[:: len(samples) // 60 + 1]:
                arguments = (sample.input, *sample.args), sample.kwargs
                if any(hasattr(each, "is_sparse") and each.is_sparse and each.requires_grad for each in sample.args):
                    continue
                expected = outcome(seeded(find(torch, name)), arguments, torch.float64)
                for root, context in ((d9m.torch, our_code()), (torch, substituted())):
                    with context:
                        assert_same(outcome(seeded(find(root, name)), arguments, torch.float64), expected, 1e-7)
                count += 1
    assert count


@pytest.mark.skipif(DEVICE == "cuda", reason="some of these inputs end the CUDA context")
def test_error_inputs():
    count = 0
    for name in NAMES:
        for info in infos_for(name):
            for case in info.error_inputs(DEVICE) if info.error_inputs_func else ():
                sample = case.sample_input
                with contextlib.suppress(RuntimeError, AttributeError):
                    sample.input.requires_grad_("out" not in sample.kwargs)
                with pytest.raises(Exception) as expected:
                    find(torch, name)(sample.input, *sample.args, **sample.kwargs)
                for root, context in ((d9m.torch, our_code()), (torch, substituted())):
                    with context, pytest.raises(expected.type) as caught:
                        find(root, name)(sample.input, *sample.args, **sample.kwargs)
                    assert "deterministic" not in str(caught.value)
                count += 1
    assert count > 30
