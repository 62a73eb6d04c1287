"""The Triton kernels' sums and proofs, and what happens without them."""

import itertools
import math
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from runtime.torch.running import DEVICE, assert_same, needs_triton, our_code, outcome
from torch.utils._python_dispatch import TorchDispatchMode

import d9m
import d9m.torch.nn.functional as D
from d9m._ops.torch import proofs, routes


@needs_triton
def test_a_large_grid_sample_is_summed_in_parts(monkeypatch):
    monkeypatch.setattr("d9m._ops.torch.triton.grid._SCRATCH", 1)
    x, grid = torch.randn(2, 5, 4, 4, requires_grad=True), torch.randn(2, 20, 20, 2, requires_grad=True)
    arguments = (x, grid), {"align_corners": False}
    with our_code(triton=True):
        ours = outcome(D.grid_sample, arguments, torch.float32)
    assert_same(ours, outcome(F.grid_sample, arguments, torch.float32), 1e-4)


@needs_triton
def test_a_fixed_point_sum_is_the_same_in_any_order_where_a_float_sum_is_not():
    generator = torch.Generator().manual_seed(0)
    x, grid = torch.zeros(1, 1, 2, 2, requires_grad=True), torch.rand(1, 1, 600, 2, generator=generator)
    seeds = torch.randn(1, 1, 1, 600, generator=generator)

    def gradients(function):
        for _ in range(4):
            order = torch.randperm(600, generator=generator)
            arguments = (x, grid[:, :, order]), {"align_corners": True}
            spoil = lambda grad, order=order: seeds[..., order].to(grad)  # noqa: E731
            yield tuple(outcome(function, arguments, torch.float32, spoil=spoil)[1].flatten().tolist())

    assert len(set(gradients(F.grid_sample))) > 1
    with our_code(triton=True):
        assert len(set(gradients(D.grid_sample))) == 1


@needs_triton
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample_keeps_small_gradients_beside_large_ones(mode):
    """Each row of the image is sampled with gradients of its own size, from 2**100 down to 2**-80."""
    x = torch.zeros(1, 1, 40, 6, requires_grad=True)
    generator = torch.Generator().manual_seed(0)
    grid = torch.rand(1, 10, 30, 2, generator=generator) * 2 - 1
    grid[..., 1] = grid[..., 1] / 100 + torch.linspace(-0.9, 0.9, 10)[:, None]
    seeds = torch.rand(1, 1, 10, 30, generator=generator) * 2.0 ** torch.arange(100, -100, -20)[:, None]

    def gradient(function, dtype):
        arguments = (x, grid), {"mode": mode, "align_corners": False}
        return outcome(function, arguments, dtype, spoil=seeds.to)[1].double().view(10, -1)

    exact = gradient(F.grid_sample, torch.float64)
    theirs = (gradient(F.grid_sample, torch.float32) - exact).norm(dim=1)
    with our_code(triton=True):
        ours = (gradient(D.grid_sample, torch.float32) - exact).norm(dim=1)
    assert (theirs < 1e-4 * exact.norm(dim=1)).all()
    assert (ours / exact.norm(dim=1)).mean() <= 2 * (theirs / exact.norm(dim=1)).mean()


@needs_triton
@pytest.mark.parametrize(("name", "dim"), [("median", 0), ("nanmedian", 1)])
def test_a_median_of_long_rows_with_ties_and_special_values(name, dim):
    values = torch.tensor([0.0, -0.0, 1e-45, -1, 2, math.inf, -math.inf, 3e38])
    x = values[torch.randint(8, (3, 1100), generator=torch.Generator().manual_seed(0))]
    x[1, 900::7], x[2] = -math.nan, math.nan
    x = x if dim else x.T[:70]
    expected = getattr(torch, name)(x, dim)
    with our_code(triton=True):
        ours = getattr(d9m.torch, name)(x.to(DEVICE), dim)
    torch.testing.assert_close(ours.values.cpu(), expected.values, equal_nan=True)
    assert ours.indices[:2].tolist() == expected.indices[:2].tolist()


@pytest.fixture
def unproven(monkeypatch, tmp_path):
    """A function that sums with a kernel, as a new process would."""
    monkeypatch.setenv("D9M_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(routes, "DEVICES", {DEVICE})
    index, weights = torch.tensor([0, 1, 0], device=DEVICE), torch.tensor([1.0, 2, 4], device=DEVICE)

    def start():
        monkeypatch.setattr(routes, "_trusted", {})
        with warnings.catch_warnings(record=True) as found:
            warnings.simplefilter("always", UserWarning)
            assert [d9m.torch.bincount(index, weights).tolist() for _ in range(2)] == [[5, 2]] * 2
        return [str(each.message) for each in found if each.category is UserWarning]

    return start


def spoil_sums(monkeypatch, change):
    """Return the list of the kernel's calls."""
    from d9m._ops.torch.triton import sums

    calls, kernel = [], sums.scatter_sum
    monkeypatch.setattr(sums, "scatter_sum", lambda *args: calls.append(args) or change(kernel(*args)))
    return calls


@needs_triton
def test_every_kernel_passes_its_proof(unproven, monkeypatch):
    monkeypatch.setattr(proofs, "_REPEATS", 3 if DEVICE == "cuda" else 1)  # The interpreter is slow, and cannot race.
    with d9m.guard(substitute=False, preview=True):  # It refuses the originals on the CPU.
        faults = proofs.prove_all(torch.zeros(0, device=DEVICE).device)
    assert set(faults.values()) == {""}


@needs_triton
def test_a_kernel_is_proved_once_for_a_set_of_versions(unproven, monkeypatch):
    calls = spoil_sums(monkeypatch, lambda result: result)
    assert (unproven(), len(calls)) == ([], 3 + 2)
    assert (unproven(), len(calls)) == ([], 5 + 2)
    monkeypatch.setattr("triton.__version__", "99.0")
    assert (unproven(), len(calls)) == ([], 7 + 3 + 2)


@needs_triton
@pytest.mark.parametrize("fault", ["differs", "varies"])
def test_a_kernel_that_fails_gives_way_with_a_warning_in_every_run(unproven, monkeypatch, fault):
    noise = itertools.repeat(1) if fault == "differs" else itertools.count(0, 1e-5)
    calls = spoil_sums(monkeypatch, lambda result: result + next(noise))
    for _ in range(2):
        (warning,) = unproven()
        assert "`sums`" in warning and fault in warning
    assert len(calls) == 3


@needs_triton
def test_an_error_in_a_proof_is_no_lasting_verdict(unproven, monkeypatch):
    def out_of_memory(result):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        spoil_sums(patch, lambda result: 1 / 0)
        assert "ZeroDivisionError" in unproven()[0]
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        spoil_sums(patch, out_of_memory)
        unproven()
    assert unproven() == []


@needs_triton
def test_the_program_sees_nothing_of_a_proof(unproven):
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ops.append(op)
            return op(*args, **kwargs or {})

    ops, states = [], (torch.get_rng_state().tolist(), random.getstate())
    with Log(), torch.autocast(DEVICE), torch.device("meta"), torch.inference_mode():
        assert proofs.prove("sparse", torch.device(DEVICE)) == ""
    assert (ops, torch.get_rng_state().tolist(), random.getstate()) == ([], *states)


def test_without_triton_the_ops_warn_once_and_take_the_portable_path(run):
    result = run(
        """
        import sys, torch, d9m
        sys.modules["triton"] = None
        from d9m._ops.torch import routes as routing
        routing.DEVICES.add("cpu")
        x = torch.ones(1, 1, 2, requires_grad=True)
        d9m.torch.nn.functional.adaptive_avg_pool1d(x, 4).sum().backward()
        print(x.grad.tolist(), d9m.torch.bincount(torch.tensor([0, 0]), torch.ones(2)).tolist())
        """
    )
    assert result.stdout == "[[[2.0, 2.0]]] [2.0]\n"
    assert result.stderr.count("cannot use Triton") == 1
