"""What the guard raises for, warns of and allows in PyTorch. `preview` brings the GPU's hazards to the CPU."""

import contextlib
import os
import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from runtime.torch.running import DEVICE, assert_same, draw, find, needs_cuda, our_code, outcome
from runtime.torch.table import ROWS
from torch import nn
from torch.utils.checkpoint import checkpoint

import d9m
from d9m._adapters.torch.hazards import HAZARDS
from d9m._core import tables

pytestmark = [pytest.mark.on_mock, pytest.mark.filterwarnings("ignore:.*(beta|Sparse|sparse|deprecated)")]


def checked(**options):
    return d9m.guard(0, **{"preview": DEVICE == "cpu", "substitute": False, **options})


def refused(pattern):
    return pytest.raises(d9m.NondeterminismError, match=f"(?s){pattern}")


@contextlib.contextmanager
def warned():
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        yield found


def ones(*shape):
    return torch.ones(shape, device=DEVICE, requires_grad=True)


def pool():
    F.adaptive_avg_pool2d(ones(1, 1, 5, 5), 3).sum().backward()


def put():
    return torch.zeros(3, device=DEVICE).put_(torch.tensor([1], device=DEVICE), torch.ones(1, device=DEVICE))


def sparse():
    return torch.eye(3, device=DEVICE).to_sparse()


def grid_sample():
    F.grid_sample(ones(1, 1, 3, 3), ones(1, 2, 2, 2), align_corners=True).sum().backward()


SILENT = {
    "adaptive_max_pool3d": lambda: F.adaptive_max_pool3d(ones(1, 1, 5, 5, 5), 3).sum().backward(),
    "cumprod": lambda: ones(5000).cumprod(0),
    "logcumsumexp": lambda: ones(1, 5000).logcumsumexp(1),
    "sparse.mm": lambda: torch.sparse.mm(sparse(), ones(3, 2)),
    "sparse.mm, CSR by a vector": lambda: sparse().to_sparse_csr() @ ones(3).detach(),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(3))

    def forward(self, x):
        x = x * 2
        return self.head(x)


@pytest.mark.parametrize("label", SILENT)
def test_a_silent_op_raises_unless_it_is_substituted(label):
    with our_code(), d9m.guard(substitute=False), refused(f"^`{label.partition(',')[0]}` may give another.*<lambda>"):
        SILENT[label]()
    with our_code(), d9m.guard():
        SILENT[label]()


@pytest.mark.skipif(DEVICE != "cpu", reason="previews the CPU")
@pytest.mark.parametrize("call", [*SILENT.values(), pool, grid_sample], ids=[*SILENT, "pool", "grid_sample"])
@pytest.mark.off_mock
def test_the_cpu_raises_only_in_a_preview_of_what_is_not_substituted(call):
    for options in {"substitute": False}, {"preview": True}:
        with d9m.guard(**options):
            call()
    with checked(), refused("on CUDA"):
        call()


@pytest.mark.parametrize("substitute", [True, False])
def test_bad_arguments_to_a_silent_op_get_torchs_own_error(substitute):
    with our_code(), d9m.guard(substitute=substitute), pytest.raises(RuntimeError, match="dim") as caught:
        torch.sparse.mm(sparse(), ones(4, 2))
    assert not isinstance(caught.value, d9m.NondeterminismError)


def test_the_stable_forms_of_hazardous_ops_pass():
    index = torch.zeros(3, dtype=torch.long, device=DEVICE)
    with checked():
        ones(1000).cumprod(0), ones(2, 5000).cumprod(1), index.repeat(2000).cumprod(0), ones(5000).cumsum(0)
        torch.sparse.mm(sparse(), sparse())
        ones(3).median(), index.bincount(), ones(3).scatter_reduce(0, index, ones(3), "amax")
        F.adaptive_max_pool3d(ones(1, 1, 4, 4, 4), 2).sum().backward()
        F.adaptive_avg_pool2d(ones(1, 1, 5, 5), 1).sum().backward()
        F.interpolate(ones(1, 1, 5, 5), 7, mode="bilinear").sum().backward()
        F.max_pool3d(ones(1, 1, 4, 4, 4), 2, return_indices=True)[0].sum().backward()
        F.cross_entropy(ones(1, 2, 3), index[None], reduction="none").sum().backward()
        F.embedding_bag(index[None], ones(2, 2), mode="sum").sum().backward()
        F.adaptive_avg_pool2d(ones(1, 1, 5, 5), 3)  # Only its backward pass is refused.


def test_ctc_loss_passes_where_cudnn_takes_it():
    targets = torch.ones(4, dtype=torch.int32)
    with checked():
        F.ctc_loss(ones(6, 2, 3).log_softmax(2), targets, [6, 6], [2, 2]).backward()
        with refused("^`ctc_loss`"):
            F.ctc_loss(ones(6, 2, 3).log_softmax(2), targets.to(DEVICE), [6, 5], [2, 2]).backward()


def test_a_preview_leaves_a_datasets_code_alone():
    def collate(items):
        return torch.ones(2, 3).median(1)

    with checked(preview=True):
        assert len(list(torch.utils.data.DataLoader([0], collate_fn=collate))) == 1
        with refused("^`median`"):
            collate([])


def test_each_op_that_the_tables_say_raises_or_varies_has_a_hazard():
    rows = [row for row in tables.rows("torch") if "<" not in row.get("versions", "")]
    refusals = [f"{hazard.refusal} does not have a deterministic" for hazard in HAZARDS]
    raising = [each for row in rows if row["strict"] == "raises" for each in row["refusal"]]
    assert len(raising) > 30
    assert [each for each in raising if not any(text.startswith(each) for text in refusals)] == []
    assert {row["op"] for row in rows if row["strict"] == "varies"} == {each.silent for each in HAZARDS} - {""}


@pytest.mark.parametrize("row", ROWS, ids=[row.label for row in ROWS])
@pytest.mark.off_mock
def test_a_watched_op_gives_what_it_gave(row):
    original, arguments = find(torch, row.path), draw(row, 1)
    expected = outcome(original, arguments, torch.float64)
    with warned(), WATCHING:
        assert_same(outcome(original, arguments, torch.float64), expected)


WATCHING = checked(mode="warn")


def test_a_backward_kernel_names_the_forward_line_and_the_module():
    with checked():
        loss = Net()(ones(1, 1, 5, 5)).sum()
        with pytest.raises(d9m.NondeterminismError, match="in forward\n"):  # That model is gone.
            loss.backward()
        model = Net()
        with pytest.raises(d9m.NondeterminismError) as caught:
            model(ones(1, 1, 5, 5)).sum().backward()
    assert re.fullmatch(
        r"`adaptive_avg_pool2d` has no deterministic backward pass on CUDA\n\n"
        r"  \S*test_checks.py:\d+, in forward \(module `Net.head.1`\)\n    return self.head\(x\)\n"
        r"(  \S+, in test_a_backward\w+ \(backward pass\)\n    model.+\n)?\n"
        r"  why:  .+(\n {8}.+)*\n  help: .+(\n {8}.+)*\n"
        r' {8}To accept the variation, use `guard\(allow=\["adaptive_avg_pool2d"\]\)`.',
        str(caught.value),
    )


def test_a_custom_function_names_the_line_that_applied_it():
    class Puts(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sum()

        @staticmethod
        def backward(ctx, gradient):
            return put()

    with checked():
        loss = Puts.apply(ones(3))
        with refused(r"loss = Puts.apply.*in put \(backward pass\)"):
            loss.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_does_not_move_the_blame(reentrant):
    model = Net()

    def block(x):
        return model(x).median(1).values * x.sum()

    with warned() as found, checked(mode="warn"):
        checkpoint(block, ones(1, 1, 5, 5), use_reentrant=reentrant).sum().backward()
    assert [re.findall(r"^`\w+`|, in \w+", str(each.message))[:2] for each in found] == [
        ["`median`", ", in block"],
        ["`adaptive_avg_pool2d`", ", in forward"],
    ]


@pytest.mark.parametrize(
    "name",
    [
        "adaptive_avg_pool2d",
        "AdaptiveAvgPool2d",
        "F.adaptive_avg_pool2d",
        "torch.nn.functional.adaptive_avg_pool2d",
        "aten::_adaptive_avg_pool2d_backward",
        "adaptive_avg_pool2d_backward_cuda",
        "kernel:adaptive_avg_*",
    ],
)
def test_allow_exempts_the_named_op_and_nothing_else(name):
    with warned() as found, checked(allow=[name]):
        pool()
        for other in put, grid_sample, SILENT["cumprod"]:
            with refused(""):
                other()
    assert found == []


def test_allowing_a_function_does_not_allow_the_op_under_it():
    with checked(allow=["interpolate", "put_"]):
        F.interpolate(ones(1, 1, 5, 5), 3, mode="area").sum().backward()
        with refused("^`adaptive_avg_pool2d`"):
            pool()
        with refused("^`take`"):
            ones(3).take(torch.tensor([0], device=DEVICE)).backward()


@pytest.mark.off_mock
def test_an_allowed_refusal_runs_and_the_mode_stays_strict():
    with warned() as found, d9m.guard(substitute=False, allow=["put_"]):
        assert put().tolist() == [0, 1, 0]
        assert torch.get_deterministic_debug_mode() == 2
        with pytest.raises(IndexError):
            torch.zeros(3).put_(torch.tensor([5]), torch.ones(1))
        assert torch.get_deterministic_debug_mode() == 2
    assert found == []


def test_an_operator_that_no_table_knows_can_be_allowed():
    with torch.library._scoped_library("acme", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")

        def twice(x):
            if torch.get_deterministic_debug_mode() == 2:
                raise RuntimeError("twice_cuda does not have a deterministic implementation, but you set it")
            return x * 2

        library.impl("twice", twice, "CPU")
        with refused("^`twice_cuda`.*aten::NAME"), d9m.guard():
            torch.ops.acme.twice(torch.ones(1))
        with d9m.guard(allow=["acme::twice"]):
            assert torch.ops.acme.twice(torch.ones(1)) == 2
    with pytest.raises(ValueError, match="no such operator"), d9m.guard(allow=["aten::twice"]):
        pass
    assert not torch.are_deterministic_algorithms_enabled()


@contextlib.contextmanager
def operator(name, kernel):
    with torch.library._scoped_library("acme", "DEF") as library:
        library.define(f"{name}(Tensor x) -> Tensor")
        library.impl(name, kernel, "CPU")
        yield lambda: getattr(torch.ops.acme, name)(torch.ones(1))


@pytest.mark.off_mock
def test_allowing_an_extensions_operator_allows_what_it_is_made_of():
    with operator("mark", lambda x: put()) as mark:
        with checked(), refused("^`put_`"):
            mark()
        with checked(allow=["acme::mark"]):
            assert mark().sum() == 1
            with refused("^`put_`"):
                put()


@contextlib.contextmanager
def allowed_op_in_another_thread(name):
    """Each test needs its own name: with threads about, the guard's kernel for an operator outlasts the guard."""
    began, may_end = threading.Event(), threading.Event()

    def wait(x):
        if torch.get_deterministic_debug_mode() == 2:
            raise RuntimeError("wait does not have a deterministic implementation, but you set it")
        began.set()
        may_end.wait(60)
        return x.clone()

    with operator(name, wait) as call, checked(allow=[f"acme::{name}"]), ThreadPoolExecutor(1) as other:
        running = other.submit(call)
        began.wait(60)
        assert torch.get_deterministic_debug_mode() == 1
        try:
            yield lambda: (may_end.set(), running.result())
        finally:
            may_end.set()
        running.result()


def test_a_guard_does_not_take_another_threads_relaxed_mode_for_the_one_to_put_back():
    with warned() as found, allowed_op_in_another_thread("wait_for_guard") as end:
        with d9m.guard():
            end()
        assert torch.get_deterministic_debug_mode() == 2
    assert found == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_does_not_inherit_another_threads_relaxed_mode():
    with allowed_op_in_another_thread("wait_for_fork"):
        if not (child := os.fork()):
            os._exit(torch.get_deterministic_debug_mode())
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


def test_warning_mode_lists_each_line_once_and_sums_up(capsys):
    for _ in range(2):  # Each guard starts clean.
        with warned() as found, checked(mode="warn", allow=["cumprod"]):
            for _ in range(3):
                pool(), put(), SILENT["cumprod"]()
                F.adaptive_avg_pool2d(ones(1, 1, 5, 5), 3).sum().backward()
            assert torch.get_deterministic_debug_mode() == 2  # With `warn_only`, attention would vary.
        assert {(each.category, each.filename) for each in found} == {(d9m.NondeterminismWarning, __file__)}
        assert len({each.lineno for each in found}) == len(found) == 3
        heading, *lines = capsys.readouterr().err.splitlines()
        assert heading == "d9m summary: 3 nondeterministic ops ran"
        assert [line.split(maxsplit=1)[1] for line in lines] == [
            f"`{op}`, 3 calls" for op in ("adaptive_avg_pool2d", "put_", "adaptive_avg_pool2d")
        ]


def test_warning_mode_still_substitutes(capsys):
    with warned() as found, d9m.guard(mode="warn", preview=True):
        pool(), put()
    assert (found, capsys.readouterr().err) == ([], "")


def test_guards_in_two_threads_keep_their_own_options():
    lenient = d9m.guard(preview=True)
    with ThreadPoolExecutor(1) as other, checked():
        other.submit(lenient.__enter__).result()
        try:
            other.submit(put).result()
            other.submit(pool).result()
            for call in put, pool:
                with refused(""):
                    call()
        finally:
            other.submit(lenient.__exit__, None, None, None).result()
        with refused(""):  # It has no guard of its own now.
            other.submit(pool).result()


def test_a_compiled_backward_kernel_names_the_forward_line_and_the_module():
    torch.compiler.reset()
    model = torch.compile(Net(), backend="aot_eager", fullgraph=True)
    with checked(), refused(r"in forward \(module `self.head.1`\)\n    return self.head"):
        model(ones(1, 1, 5, 5)).sum().backward()


@pytest.mark.off_mock
def test_a_refusal_while_compiling_follows_the_options():
    def unpool(x):
        return F.max_unpool2d(x, torch.zeros_like(x, dtype=torch.long), 2)

    torch.compiler.reset()
    function = torch.compile(unpool, backend="aot_eager", fullgraph=True)
    with refused("^`max_unpool`.*in unpool"), d9m.guard(substitute=False, allow=["put_"]):
        function(ones(1, 1, 1, 1))
    with warned() as found, d9m.guard(substitute=False, mode="warn"):
        assert function(ones(1, 1, 1, 1)).sum() == 1
    assert "in unpool" in str(next(each.message for each in found if each.category is d9m.NondeterminismWarning))


@pytest.mark.off_mock
def test_a_long_compiled_scan_is_judged_when_it_runs():
    torch.compiler.reset()
    function, x = torch.compile(lambda x: x.cumsum(0), fullgraph=True), ones(10_000).detach()
    with checked(allow=["cumsum"]):
        assert function(x)[-1] == len(x)
    with checked(), refused("^`cumsum` may give another result on each run when compiled"):
        function(x)


def test_a_refusal_that_is_made_in_python_follows_the_options():
    def refuse():
        torch._prims_common.alert_not_deterministic("roi_pool_backward_kernel")  # As torchvision 0.29 does on CUDA.

    with checked(), refused("^`roi_pool`"):
        refuse()
    with warned() as found:
        with checked(allow=["roi_pool"]):
            refuse()
        assert found == []
        with checked(mode="warn"):
            refuse()
    assert [each.category for each in found] == [d9m.NondeterminismWarning]


@needs_cuda
@pytest.mark.parametrize("options", [{"mode": "warn"}, {"allow": ["adaptive_avg_pool2d"]}], ids=str)
@pytest.mark.off_mock
def test_attention_repeats_beside_an_op_that_is_let_through(options):
    q, k, v = (torch.randn(2, 8, 2048, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3))

    def gradients():
        pool()
        result = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return torch.autograd.grad(result, q, k.detach())[0].view(torch.int16).cpu().numpy().tobytes()

    assert len({gradients() for _ in range(20)}) > 1
    with warned(), checked(**options):
        assert len({gradients() for _ in range(20)}) == 1
