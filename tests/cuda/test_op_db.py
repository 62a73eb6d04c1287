"""The sample inputs of every op in PyTorch's own test suite, on the CUDA path."""

import contextlib
import functools
import itertools
import re
from unittest import SkipTest, mock

import mock_cuda
import pytest
import torch
from mock_cuda import promises
from mock_cuda.promises import Budget
from torch.utils._pytree import tree_map

import d9m

pytestmark = [mock_cuda.needs_mock, pytest.mark.filterwarnings("ignore", "error:d9m")]

SAMPLES = 8  # For each op and layout, spread over all that it has.
SHARES = 8
LAYOUTS = torch.sparse_coo, torch.sparse_csr
BUDGET = Budget(launches=5, more_launches=24)  # The samples are so small that PyTorch often takes a short cut.
BUDGETS = {
    "median": Budget(more_launches=40),  # With a `dim`, its gradient takes strict mode's scatter.
    "nanmedian": Budget(more_launches=40),
    "grid_sampler_3d": Budget(memory=3.2, more_launches=24),  # It sums in 64-bit integers.
    "stft": Budget(memory=3),
    "nn.functional.ctc_loss": Budget(memory=4, more_launches=56),  # It takes a second forward pass, on reversed input.
}
# NVRTC compiles each of these anew, and they work element by element.
LEFT_OUT = re.compile(r"jiterator_|special\.")


@functools.cache
def infos():
    with mock.patch.object(torch.backends, "disable_global_flags"):  # The import would lock cuDNN's settings.
        from torch.testing._internal.common_methods_invocations import op_db
    return [info for info in op_db if not LEFT_OUT.match(info.name)]


def samples(info):
    """They are made on the CPU, since indices need values."""
    dtypes = [each for each in (torch.float32, torch.bfloat16, torch.int64) if each in info.supported_dtypes("cuda")]
    for dtype in dtypes[:1]:
        grad = info.supports_autograd and dtype in info.supported_backward_dtypes("cuda")
        makers = [functools.partial(info.sample_inputs, "cpu", dtype, requires_grad=grad)]
        makers += [
            functools.partial(info.sample_inputs_sparse, each, "cpu", dtype)
            for each in LAYOUTS
            if info.supports_sparse_layout(each)
        ]
        for make in makers:
            with contextlib.suppress(NotImplementedError, SkipTest):  # It has no samples in that layout.
                found = list(itertools.islice(make(), 200))
                yield from found[:: len(found) // SAMPLES + 1]


def to_device(value):
    if not isinstance(value, torch.Tensor):
        return "cuda" if isinstance(value, str) and value == "cpu" else value
    packed = value.detach().contiguous() if value.layout == torch.strided else value.detach()  # Strides take a kernel.
    return packed.cuda().requires_grad_(value.requires_grad)


def steps(info):
    for sample in samples(info):
        args, kwargs = tree_map(to_device, ([sample.input, *sample.args], sample.kwargs))
        yield promises.with_gradients(lambda args=args, kwargs=kwargs: info.op(*args, **kwargs), [args, kwargs])


@pytest.mark.parametrize("share", range(SHARES))
def test_the_guard_keeps_its_promises(share):
    """One guard serves many samples, since it is slow to open."""
    tried = [(info.full_name, step) for info in infos()[share::SHARES] for step in steps(info)]
    ran, guarded, failed = [], [], []
    for name, step in tried:
        with contextlib.suppress(RuntimeError, ValueError):  # It cannot run on the mock, even with no guard.
            ran.append((name, step, *promises.original(step)))
    with promises.training():
        for name, step, native, needs_values in ran:
            try:
                ours = promises.outcome(step, None, needs_values)
                guarded.append((name, (step, native, ours, BUDGETS.get(name, BUDGET), needs_values)))
            except IndexError:
                failed.append(step)
    assert not "\n".join(sorted({f"{name}: {fault}" for name, found in guarded for fault in promises.faults(*found)}))
    assert len(guarded) > 0.95 * len(tried)
    assert any(promises.unordered(native.eager) for _, _, native, _ in ran)
    for step in failed:  # PyTorch's own deterministic kernels cannot scatter into a scalar, if they get so far.
        with pytest.raises((IndexError, RuntimeError), match=r"tensor of dimension 0|does not have a deterministic"):
            promises.outcome(step, promises.strict())


def sparse(layout, *shape):
    blocks = {"blocksize": (16, 16)} if layout in (torch.sparse_bsr, torch.sparse_bsc) else {}
    return torch.ones(shape).to_sparse(layout=layout, **blocks).cuda()


PRODUCTS = {
    "mm": torch.mm,
    "flipped": lambda a, b: b @ a,
    "mv": lambda a, b: a @ b[0],
    "linear": lambda a, b: torch.nn.functional.linear(b, a),
    "addmm": lambda a, b: torch.addmm(b, a, b),
    "addmm into out": lambda a, b: torch.addmm(b.detach(), a, b.detach(), out=torch.empty_like(b)),
    "addmv": lambda a, b: torch.addmv(b[0], a, b[0]),
    "hspmm": torch.hspmm,
    "hspmm into out": lambda a, b: torch.hspmm(a, b.detach(), out=a.clone()),
    "smm": torch.smm,
    "sampled_addmm": lambda a, b: torch.sparse.sampled_addmm(a, b, b).values(),
    "bmm": lambda a, b: torch.bmm(sparse(a.layout, 2, 32, 32), b.expand(2, -1, -1)),
    "baddbmm": lambda a, b: torch.baddbmm(*[b.expand(2, -1, -1), sparse(a.layout, 2, 32, 32), b.expand(2, -1, -1)]),
}


@pytest.mark.parametrize("substitute", [True, False])
def test_no_sparse_product_reaches_cusparse_unnoticed(substitute):
    """PyTorch's samples lack most of these."""
    unnoticed, reaching = [], 0
    dense = torch.ones(32, 32).cuda().requires_grad_()
    for (name, product), layout in itertools.product(PRODUCTS.items(), (*LAYOUTS, torch.sparse_csc, torch.sparse_bsr)):
        matrix = sparse(layout, 32, 32)
        step = promises.with_gradients(lambda: product(matrix, dense), dense)  # noqa: B023
        with mock_cuda.watched() as native, contextlib.suppress(RuntimeError):
            step()
        reaching += bool(promises.unordered(native))
        with promises.training(substitute=substitute), mock_cuda.watched() as ours:
            try:
                step()
            except d9m.NondeterminismError as error:
                promises.assert_names_line(error, __file__)
                continue
            except RuntimeError:  # PyTorch lacks many of these products, and some of their gradients.
                pass
        unnoticed += [(name, layout, each) for each in promises.unordered(ours)]
    assert not unnoticed, unnoticed
    assert reaching > 20
