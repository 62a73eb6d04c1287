"""Allowed operators beside autograd's thread for the device, and beside other threads."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import d9m


def refuse_strict_mode():
    """As an extension's kernel does that asks PyTorch."""
    if torch.get_deterministic_debug_mode() == 2:
        raise RuntimeError("demo_cuda does not have a deterministic implementation, but you set it")


@pytest.mark.parametrize("refuses", [False, True])
def test_an_allowed_op_may_take_a_gradient(run, refuses):
    run(f"""
        import faulthandler, torch, d9m
        faulthandler.dump_traceback_later(120, exit=True)

        def slope(x):
            if {refuses} and torch.get_deterministic_debug_mode() == 2:
                raise RuntimeError("slope does not have a deterministic implementation, but you set it")
            with torch.enable_grad():
                y = x.detach().requires_grad_()
                return torch.autograd.grad(torch.nn.functional.adaptive_avg_pool2d(y, 3).sum(), y)[0]

        library = torch.library.Library("demo", "DEF")
        library.define("slope(Tensor x) -> Tensor")
        library.impl("slope", slope, "CUDA")
        with d9m.guard(substitute=False, allow=["demo::slope"]):
            assert torch.ops.demo.slope(torch.ones(1, 1, 5, 5).cuda()).shape == (1, 1, 5, 5)
            assert torch.get_deterministic_debug_mode() == 2
    """)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["flash", "efficient"])
@pytest.mark.parametrize("refuses", [False, True])
def test_attention_stays_deterministic_while_another_thread_is_in_an_allowed_op(refuses, dtype):
    began, may_end = threading.Event(), threading.Event()
    name = f"demo::wait_{refuses}_{dtype.itemsize}"  # With threads about, the guard's kernel outlasts the guard.

    @torch.library.custom_op(name, mutates_args=())
    def wait(x: torch.Tensor) -> torch.Tensor:
        if refuses:
            refuse_strict_mode()
        began.set()
        assert may_end.wait(60)
        return x.clone()

    q = torch.ones(1, 2, 512, 64, dtype=dtype).cuda().requires_grad_()
    torch.set_warn_always(True)
    with d9m.guard(0, allow=[name]), ThreadPoolExecutor(1) as other, warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        loss = F.scaled_dot_product_attention(q, q, q).sum()
        running = other.submit(wait, q.detach())
        assert began.wait(60)
        if refuses:  # The backward pass has to wait for the op. Otherwise it is the op that waits.
            threading.Timer(0.5, may_end.set).start()
        loss.backward()
        assert may_end.is_set() == refuses
        may_end.set()
        running.result()
    torch.set_warn_always(False)
    assert [str(each.message) for each in told] == []


def test_an_allowed_op_that_changes_its_argument_runs_once():
    calls = []

    @torch.library.custom_op("demo::change", mutates_args=["x"])
    def change(x: torch.Tensor) -> None:
        calls.append(x)
        refuse_strict_mode()

    with d9m.guard(allow=["demo::change"]):
        change(torch.ones(1).cuda())
    assert len(calls) == 1
