"""Run an op and its gradients, as torch's or as ours."""

import contextlib
import functools
import importlib.util
import random
from unittest import mock

import pytest
import torch

import d9m
from d9m._adapters.torch import overrides
from d9m._ops.torch import routes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA GPU")
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is for Linux only")
each_path = pytest.mark.parametrize("triton", [False, pytest.param(True, marks=needs_triton)], ids=["plain", "triton"])


def find(root, path):
    return functools.reduce(getattr, path.split("."), root)


@contextlib.contextmanager
def our_code(triton=False):
    """Send the tensors of this machine through our code, although the CPU's kernels need no replacing."""
    with mock.patch.multiple(routes, DEVICES={DEVICE}, USE_TRITON=triton, _is_proven=lambda *_: True):
        yield


@contextlib.contextmanager
def substituted(triton=False):
    """Open a guard. Yield the list of the aten ops that our kernels have served."""
    served = []

    def spy(entry):
        def kernel(*args, **kwargs):
            result = entry.kernel(*args, **kwargs)
            if result is not NotImplemented:
                served.append(entry.op)
            return result

        return entry._replace(kernel=kernel)

    spies = [spy(entry) for entry in overrides.replacements()]
    with our_code(triton), mock.patch.object(overrides, "replacements", lambda: spies), d9m.guard():
        yield served


def draw(row, seed):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return row.draw(random.Random(seed))


def convert(value, dtype, rounding=None, arrange=None):
    """Copy an argument to the device. `rounding` is a narrower type whose values it must take."""
    if not isinstance(value, torch.Tensor):
        return value
    copy = value.detach().clone().to(DEVICE)
    if copy.is_floating_point():
        copy = copy.to(rounding or dtype).to(dtype)
        if arrange and copy.layout == torch.strided:
            copy = arrange(copy)
    return copy.requires_grad_(value.requires_grad)


def outcome(function, arguments, dtype, rounding=None, arrange=None, twice=False, spoil=None):
    """The op's results, their gradients, and with `twice` the gradients of those."""
    args = [convert(each, dtype, rounding, arrange) for each in arguments[0]]
    kwargs = {name: convert(each, dtype, rounding) for name, each in arguments[1].items()}
    leaves = [each for each in [*args, *kwargs.values()] if getattr(each, "requires_grad", False)]
    if getattr(function, "__name__", "").endswith("_"):
        args[0] = args[0].clone()
    results = function(*args, **kwargs)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    if "embedding_bag" in getattr(function, "__name__", ""):
        results = results[:1]  # The others are scratch space.

    generator = torch.Generator().manual_seed(0)

    def differentiate(outputs, inputs, create_graph):
        outputs = [each for each in outputs if each.requires_grad]
        seeds = [torch.randn(each.shape, generator=generator).to(rounding or dtype).to(each) for each in outputs]
        seeds = [arrange(each) if arrange else each for each in map(spoil or (lambda x: x), seeds)]
        seeds = [each.requires_grad_(create_graph) for each in seeds]
        if not outputs:
            return [torch.zeros_like(each) for each in inputs], seeds
        found = torch.autograd.grad(outputs, inputs, seeds, create_graph=create_graph, allow_unused=True)
        return [torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, found, strict=True)], seeds

    gradients, seeds = differentiate(results, leaves, twice)
    second = differentiate(gradients, leaves + seeds, False)[0] if twice else []
    return [each.detach() for each in [*results, *gradients, *second]]


def assert_same(ours, theirs, tolerance=1e-10):
    assert [(each.layout, each.dtype) for each in ours] == [(each.layout, each.dtype) for each in theirs]
    for mine, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine.to_dense(), other.to_dense(), rtol=tolerance, atol=tolerance, equal_nan=True)


def error(result, exact):
    """The size of the error where the exact value is finite."""
    result, exact = result.to_dense(), exact.to_dense()
    return float((result - exact)[exact.isfinite()].abs().double().norm())
