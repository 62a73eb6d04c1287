import multiprocessing
import os
import pickle
import re
import time

import pytest
import torch
import torch.nn.functional as F

import d9m

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def strict():
    return d9m.guard(substitute=False)


def put():
    torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))


class PutsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sum()

    @staticmethod
    def backward(ctx, gradient):
        put()


def test_the_mode_is_strict_and_the_users_settings_come_back():
    torch.set_deterministic_debug_mode("warn")
    torch.backends.cudnn.benchmark = True
    try:
        with d9m.guard():
            assert torch.get_deterministic_debug_mode() == 2
            assert torch.backends.cudnn.deterministic
            assert not torch.backends.cudnn.benchmark
        assert torch.get_deterministic_debug_mode() == 1
        assert not torch.backends.cudnn.deterministic
        assert torch.backends.cudnn.benchmark
    finally:
        torch.set_deterministic_debug_mode("default")
        torch.backends.cudnn.benchmark = False


@pytest.mark.parametrize(("before", "inside"), [(None, ":4096:8"), (":0:0", ":4096:8"), (":16:8", ":16:8")])
def test_the_cublas_workspace(monkeypatch, before, inside):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    if before:
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", before)
    with d9m.guard():
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == inside
    assert os.environ.get("CUBLAS_WORKSPACE_CONFIG") == before


def test_an_indexing_gradient_varies_until_it_is_guarded(request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(2)
    generator = torch.Generator().manual_seed(0)
    index = torch.randint(8, (1_000_000,), generator=generator)
    weights = torch.randn(len(index), generator=generator)

    def gradient():
        x = torch.zeros(8, requires_grad=True)
        x[index].backward(weights)
        return x.grad.numpy().tobytes()

    # The threads race only when they get to run at once, which on a busy machine takes some tries.
    first, deadline = gradient(), time.monotonic() + 20
    while gradient() == first:
        if time.monotonic() > deadline:
            pytest.skip("the two threads never raced on this machine")
    with d9m.guard():
        assert len({gradient() for _ in range(20)}) == 1


def test_a_refusal_names_the_op_the_line_and_the_remedy():
    unpool = torch.nn.MaxUnpool2d(2)
    indices = torch.zeros(1, 1, 1, 1, dtype=torch.long)
    with pytest.raises(d9m.NondeterminismError) as caught, strict():
        unpool(torch.ones(1, 1, 1, 1), indices)
    assert re.fullmatch(
        r"`max_unpool(2d)?` has no deterministic implementation\n\n"
        r"  \S*test_guard.py:\d+, in test_a_refusal_names_the_op_the_line_and_the_remedy \(module `MaxUnpool2d`\)\n"
        r"    unpool\(torch.ones\(1, 1, 1, 1\), indices\)\n\n"
        r"  why:  .+(\n {8}.+)*\n  help: .+(\n {8}.+)*",
        str(caught.value),
    )
    assert type(caught.value.__cause__) is RuntimeError
    unpool(torch.ones(1, 1, 1, 1), indices)


def test_nested_guards_translate_once_and_the_error_pickles():
    with pytest.raises(d9m.NondeterminismError, match=r"put_` has no") as caught, strict(), strict():
        put()
    assert type(caught.value.__cause__) is RuntimeError
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (d9m.NondeterminismError, str(caught.value))
    assert isinstance(copy, RuntimeError)


@pytest.mark.parametrize(
    "differentiate", [lambda y, x: y.backward(), lambda y, x: torch.autograd.grad(y, x)], ids=["backward", "grad"]
)
def test_a_refusal_in_the_backward_pass_can_be_caught_inside_the_guard(differentiate):
    x = torch.ones(3, requires_grad=True)
    with strict(), pytest.raises(d9m.NondeterminismError, match=r"(?s)^`put_`.*, in put "):
        differentiate(PutsInBackward.apply(x), x)


def test_an_op_that_no_table_knows_gets_general_advice():
    with strict(), pytest.raises(RuntimeError) as refusal:
        put()
    expected = r"(?s)^`new_backward_cuda` has no deterministic backward pass on CUDA.*help: Compute it from other ops"
    with pytest.raises(d9m.NondeterminismError, match=expected), strict():
        raise RuntimeError(str(refusal.value.__cause__).replace("put_", "new_backward_cuda"))


def test_another_error_in_the_backward_pass_is_untouched():
    y = torch.ones(3, requires_grad=True).exp().sum()
    y.backward()
    with pytest.raises(RuntimeError, match="a second time") as caught, strict():
        y.backward()
    assert type(caught.value) is RuntimeError


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_refusal_in_a_loader_worker_names_the_workers_line():
    loader = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: put(), multiprocessing_context="fork")
    with pytest.raises(d9m.NondeterminismError, match=", in put\n"), strict():
        list(loader)


@pytest.mark.skipif(torch.cuda.is_available(), reason="another test may have started CUDA")
def test_a_seed_that_waits_for_cuda_to_start_is_put_back():
    torch.manual_seed(1)
    queued = torch.cuda._lazy_seed_tracker.get_calls()
    with d9m.guard(2):
        assert torch.cuda._lazy_seed_tracker.get_calls() != queued
    assert torch.cuda._lazy_seed_tracker.get_calls() == queued


@pytest.mark.on_mock
@needs_cuda
def test_cuda_is_seeded_without_being_started_and_is_put_back(run):
    run("""
        import torch, d9m
        torch.manual_seed(1)
        with d9m.guard(2):
            assert not torch.cuda.is_initialized()
            first = torch.rand(4, device="cuda")
            inside = torch.cuda.get_rng_state()
        assert torch.cuda.initial_seed() == 1
        torch.rand(4, device="cuda")
        state = torch.cuda.get_rng_state()
        with d9m.guard(2):
            assert torch.rand(4, device="cuda").tolist() == first.tolist()
            assert torch.equal(torch.cuda.get_rng_state(), inside)
        assert torch.equal(torch.cuda.get_rng_state(), state)
    """)


@pytest.mark.on_mock
@needs_cuda
def test_a_cuda_backward_kernel_is_refused():
    x = torch.ones(1, 1, 9, 9, device="cuda", requires_grad=True)
    expected = "`adaptive_avg_pool2d` has no deterministic backward pass on CUDA"
    with strict(), pytest.raises(d9m.NondeterminismError, match=expected):
        F.adaptive_avg_pool2d(x, 4).sum().backward()
