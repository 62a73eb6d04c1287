"""The equivalents under `torch.compile`, TorchScript, `torch.fx`, `torch.export` and `torch.func`."""

import io
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from runtime.torch.running import DEVICE, assert_same, draw, find, our_code, outcome, substituted
from runtime.torch.table import ROWS

import d9m
import d9m.torch.nn.functional as D

pytestmark = pytest.mark.filterwarnings("ignore")

FUNCTIONS = [row for row in ROWS if not row.path.startswith("Tensor.") or row.path.endswith("_")]
SPARSE = ("mm", "mv", "matmul")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, **options):
    result = torch.compile(lambda *args, **kwargs: function(*args, **kwargs), **options)
    result.__name__ = function.__name__
    return result


@pytest.mark.parametrize("row", FUNCTIONS, ids=[row.label for row in FUNCTIONS])
def test_a_compiled_equivalent_keeps_our_kernels(row):
    # Torch cannot hold its own versions of these in one graph either, or warns, which ends a graph.
    whole = not row.path.endswith((*SPARSE, "ctc_loss", "bincount", "upsample", "upsample_bilinear"))
    arguments = draw(row, 1)
    expected = outcome(find(torch, row.path), arguments, torch.float64)
    with substituted() as served:
        dynamic = row.label != "lp_pool3d"  # Torch cannot differentiate a symbolic power.
        function = compiled(find(d9m.torch, row.path), backend="aot_eager", fullgraph=whole, dynamic=dynamic)
        assert_same(outcome(function, arguments, torch.float64), expected)
    assert served == []


@pytest.mark.parametrize("label", ["max_unpool2d", "median", "histc", "take"])
def test_a_compiled_original_is_not_refused_under_the_guard(label):
    (row,) = [row for row in ROWS if row.label == label]
    expected = outcome(find(torch, row.path), draw(row, 1), torch.float64)
    with substituted() as served:
        function = compiled(find(torch, row.path), backend="aot_eager", fullgraph=True)
        assert_same(outcome(function, draw(row, 1), torch.float64), expected)
    assert served


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp"])
def test_a_compiled_scan_has_the_gradient_of_the_original_at_zeros(name):
    x = torch.tensor([[2.0, 0, 3, 0, 5], [1, 2, 3, 4, 0], [1, -2, 3, 4, 5]], requires_grad=True)
    with our_code():
        function = compiled(getattr(d9m.torch, name), backend="aot_eager", fullgraph=True)
        ours = outcome(function, ((x, 1), {}), torch.float64)
    assert_same(ours, outcome(getattr(torch, name), ((x, 1), {}), torch.float64))


def test_the_compiler_never_sees_the_sum_of_overlapping_frames():
    """Inductor would make atomic additions of `unfold_backward`."""
    from torch._dynamo.backends.common import aot_autograd

    nodes = []

    def record(graph, inputs):
        nodes.extend(graph.graph.nodes)
        return graph

    def overlaps(root):
        nodes.clear()
        function = compiled(root.stft, backend=aot_autograd(fw_compiler=record), fullgraph=True)
        with our_code():
            function(torch.randn(64, device=DEVICE, requires_grad=True), 16, return_complex=True).abs().sum().backward()
        windows = [node.args[-2:] for node in nodes if node.target is torch.ops.aten.unfold_backward.default]
        return any(step < size for size, step in windows)

    assert overlaps(torch)
    assert not overlaps(d9m.torch)


def compile_and_list(function, ops):
    from torch._dynamo.backends.common import aot_autograd

    def record(graph, inputs):
        ops.update(str(node.target) for node in graph.graph.nodes)
        return graph

    return compiled(function, backend=aot_autograd(fw_compiler=record), fullgraph=True)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((9,), {"size": 4, "mode": "linear", "align_corners": True}),
        ((5, 6), {"scale_factor": (1.1, 1.15), "mode": "bilinear"}),  # The sizes stay, and the samples move.
        ((5, 6), {"scale_factor": 1.7, "mode": "bicubic"}),
        ((3, 4, 2), {"size": (5, 3, 4), "mode": "trilinear"}),
        ((5, 6), {"scale_factor": (2, 4)}),
        ((3, 4, 2), {"size": (3, 8, 16), "mode": "nearest-exact"}),
        ((14, 6), {"size": (46, 4)}),
        ((9,), {"scale_factor": 1.7, "mode": "nearest-exact"}),
    ],
    ids=str,
)
def test_a_compiled_resize_under_the_guard_has_the_same_gradient_without_a_sort(shape, options):
    arguments = (torch.randn(2, 3, *shape, requires_grad=True),), options
    theirs, ours = set(), set()
    expected = outcome(compile_and_list(F.interpolate, theirs), arguments, torch.float64)
    torch.compiler.reset()
    with substituted():
        assert_same(outcome(compile_and_list(F.interpolate, ours), arguments, torch.float64), expected)
    assert [any("index_put" in op for op in ops) for ops in (theirs, ours)] == [True, False]


def test_compiled_resizes_under_the_guard_take_changing_shapes_and_channels_last():
    def pyramid(x, other):
        return F.interpolate(x, other.shape[2:]) + F.interpolate(
            F.interpolate(x, scale_factor=2), other.shape[2:], mode="bicubic"
        )

    function = compiled(pyramid, backend="aot_eager", fullgraph=True, dynamic=True)
    for side in (5, 8):
        arguments = (torch.randn(2, 3, side, 6, requires_grad=True), torch.randn(1, 1, 2 * side + 1, 7)), {}
        options = {"dtype": torch.float64, "arrange": lambda x: x.contiguous(memory_format=torch.channels_last)}
        expected = outcome(pyramid, arguments, **options)
        with substituted():
            assert_same(outcome(function, arguments, **options), expected)


def segment(functional, root, x, grid, target):
    x = functional.interpolate(functional.adaptive_avg_pool2d(x, 5), scale_factor=2, mode="bilinear")
    x = functional.grid_sample(functional.pad(x, (1, 1, 1, 1), "reflect"), grid, align_corners=True)
    return functional.cross_entropy(root.cumsum(x, 2), target)


@pytest.mark.parametrize("guarded", [False, True], ids=["equivalents", "guard"])
def test_inductor_with_changing_shapes(guarded):
    pair = (F, torch) if guarded else (D, d9m.torch)
    function = torch.compile(lambda *args: segment(*pair, *args), fullgraph=True, dynamic=True)
    for side in (7, 12):
        x, grid = torch.randn(2, 3, side, side + 2).requires_grad_(), torch.randn(2, 4, 6, 2).requires_grad_()
        arguments = (x, grid, torch.randint(3, (2, 4, 6))), {}
        expected = outcome(lambda *args: segment(F, torch, *args), arguments, torch.float32)
        with substituted() if guarded else our_code():
            assert_same(outcome(function, arguments, torch.float32), expected, 1e-4)


def test_the_guard_changes_inductors_scans_and_its_cache_key_and_puts_them_back():
    from torch._inductor import codecache, lowering

    def state():
        graph = torch.fx.symbolic_trace(torch.nn.ReLU())
        key, _ = codecache.compiled_fx_graph_hash(graph, [torch.ones(1)], {}, [])
        return lowering.lowerings[torch.ops.aten.cumsum.default], key

    before = state()
    with d9m.guard():
        assert all(now != then for now, then in zip(state(), before, strict=True))
        substituting = state()[1]
        with mock.patch("d9m._adapters.torch.inductor.fingerprint", lambda: b"another release"):
            assert state()[1] != substituting
    with d9m.guard(substitute=False):
        assert state()[1] not in (substituting, before[1])
    assert state() == before


def test_a_module_can_be_built_and_a_detour_taken_in_compiled_code_under_the_guard():
    def step(x):
        resized = torch._decomp.decompositions._upsample_linear_vec(x, [5, 5], False, None)
        return torch.nn.Softmax(1)(resized)

    x = torch.randn(1, 2, 3, 3, device=DEVICE)
    expected = step(x)
    with substituted():
        torch.testing.assert_close(torch.compile(step, backend="aot_eager", fullgraph=True)(x), expected)


class Model(torch.nn.Module):
    def __init__(self, nn):
        super().__init__()
        self.layers = torch.nn.Sequential(nn.Upsample(scale_factor=2.0, mode="bicubic"), nn.AdaptiveMaxPool2d(5))

    def forward(self, x):
        x = D.interpolate(self.layers(x), size=[6, 7], mode="bilinear")
        x = D.adaptive_avg_pool1d(D.pad(x, [1, 1, 1, 1], "reflect").flatten(2), 9)
        return d9m.torch.cumprod(D.adaptive_max_pool1d(x, 4, return_indices=True)[0], 1)


def reloaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: reloaded(torch.jit.script(model)),
        lambda model, x: reloaded(torch.jit.trace(model, x)),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
    ],
    ids=["script", "trace", "fx", "export"],
)
def test_a_captured_model_holds_torchs_own_ops(capture):
    x = torch.randn(2, 3, 4, 4, device=DEVICE, requires_grad=True)
    with our_code():
        captured = capture(Model(d9m.torch.nn), x)
    assert "d9m::" not in str(getattr(captured, "inlined_graph", captured.graph)).replace("ops.d9m.", "d9m::")
    torch.testing.assert_close(captured(x), Model(torch.nn)(x))


def test_per_sample_gradients_and_forward_mode():
    x = torch.randn(3, 1, 2, 5, 5, device=DEVICE)

    def results(functional):
        def loss(each):
            return functional.interpolate(functional.adaptive_avg_pool2d(each, 3), 7, mode="bicubic").square().sum()

        return torch.func.vmap(torch.func.grad(loss))(x), torch.func.jvp(loss, (x[0],), (x[1],))

    expected = results(F)
    with substituted():
        torch.testing.assert_close(results(D), expected)
