"""What the equivalents share with the originals besides their values."""

import copy
import inspect
import io
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runtime.torch.running import DEVICE, assert_same, draw, each_path, find, our_code, outcome, substituted
from runtime.torch.table import ROWS

import d9m
import d9m.torch.nn.functional as D

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def volume(*shape):
    return (torch.randn(2, 3, *shape, requires_grad=True),)


def pooled(*shape):
    values, indices = getattr(F, f"max_pool{len(shape)}d")(torch.randn(2, 3, *shape), 2, return_indices=True)
    return values.requires_grad_(), indices


LAYERS = {
    **{f"AdaptiveAvgPool{n}d": ((3,), {}, volume(*[5] * n)) for n in (1, 2, 3)},
    **{f"AdaptiveMaxPool{n}d": ((3, n == 2), {}, volume(*[5] * n)) for n in (1, 2, 3)},
    **{f"MaxUnpool{n}d": ((2,), {}, pooled(*[4] * n)) for n in (1, 2, 3)},
    **{f"ReflectionPad{n}d": ((2,), {}, volume(*[4] * n)) for n in (1, 2, 3)},
    **{f"FractionalMaxPool{n}d": ((2, 3), {"_random_samples": torch.rand(2, 3, n)}, volume(*[7] * n)) for n in (2, 3)},
    "AvgPool3d": ((3, 2, 1, True, False), {}, volume(6, 5, 4)),
    "MaxPool3d": ((2, 1, 1, 2), {"ceil_mode": True}, volume(6, 5, 4)),
    "LPPool3d": ((2, 2, 1), {}, volume(4, 4, 4)),
    "LocalResponseNorm": ((2, 0.5, 0.7, 2.0), {}, volume(4, 4)),
    "Upsample": ((), {"scale_factor": 1.6, "mode": "bicubic", "recompute_scale_factor": True}, volume(4, 4)),
    "UpsamplingBilinear2d": ((7,), {}, volume(4, 4)),
    "CrossEntropyLoss": (
        (torch.rand(3),),
        {"ignore_index": 1, "label_smoothing": 0.1},
        (*volume(4, 4), torch.randint(3, (2, 4, 4))),
    ),
    "NLLLoss": ((torch.rand(3),), {"ignore_index": 1, "reduction": "sum"}, (*volume(4), torch.randint(3, (2, 4)))),
    "CTCLoss": ((3, "sum", True), {}, (*volume(4), torch.tensor([0, 1, 1, 2]), [2, 2, 1], [1, 2, 1])),
    "EmbeddingBag": ((5, 3, 1.0), {"mode": "max", "padding_idx": 1}, (torch.randint(5, (4, 3)),)),
}


def test_every_layer_is_listed():
    assert {*LAYERS, "functional"} == set(d9m.torch.nn.__all__)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_the_state_and_the_results_of_the_original(name):
    args, kwargs, inputs = LAYERS[name]
    theirs, ours = (getattr(nn, name)(*args, **kwargs).to(DEVICE, torch.float64) for nn in (torch.nn, d9m.torch.nn))
    ours.load_state_dict(theirs.state_dict())
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    assert b"_ops" not in pickle.dumps(type(ours))
    file = io.BytesIO()
    torch.save(ours, file)
    ours = torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    def results(layer):
        layer = copy.deepcopy(layer)
        state = dict(layer.named_parameters())

        def run(*args):
            values = dict(zip(state, args[len(inputs) :], strict=True))
            return torch.func.functional_call(layer, values, args[: len(inputs)])

        return outcome(run, ((*inputs, *state.values()), {}), torch.float64)

    expected = results(theirs)
    with substituted() as served:
        assert_same(results(ours), expected)
    assert served == []
    if "Unpool" not in name:  # TorchScript fails on the originals too.
        torch.jit.script(ours)


@pytest.mark.parametrize("row", ROWS, ids=[row.label for row in ROWS])
def test_a_function_has_the_signature_of_the_original_and_its_result_may_be_changed_in_place(row):
    ours, theirs = find(d9m.torch, row.path), find(torch, row.path)
    if getattr(getattr(theirs, "__code__", None), "co_argcount", 0):
        assert inspect.signature(ours) == inspect.signature(theirs)
    assert pickle.loads(pickle.dumps(ours)) is ours

    def doubled(function):
        def run(*args, **kwargs):
            result = function(args[0].clone(), *args[1:], **kwargs)
            return (result[0] if isinstance(result, tuple) else result).mul_(2)

        return run

    try:
        expected = outcome(doubled(theirs), draw(row, 0), torch.float64)
    except RuntimeError:
        pytest.skip("the original's backward pass needs its result")
    with our_code():
        assert_same(outcome(doubled(ours), draw(row, 0), torch.float64), expected)


def test_out_arguments_and_named_results():
    x = torch.tensor([[3.0, 1, 2, 1, 1]], device=DEVICE)
    with our_code():
        out = x.new_empty(0)
        assert d9m.torch.cumprod(x, 1, out=out) is out
        assert out.tolist() == [[3, 3, 6, 6, 6]]
        pair = (x.new_empty(0), x.new_empty(0, dtype=torch.int64))
        result = d9m.torch.median(x, 1, out=pair)
    assert result.values is pair[0]
    assert (result.values.item(), result.indices.item()) == (1, 4)


def ones(count):
    return torch.ones(count, device=DEVICE)


def unpool_channels_last(root):
    x = torch.arange(32.0, device=DEVICE).view(1, 2, 4, 4).contiguous(memory_format=torch.channels_last)
    return torch.tensor(root.nn.functional.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2).stride())


def with_negative_nans():
    return torch.arange(200.0, device=DEVICE).index_fill(0, torch.arange(60, device=DEVICE), math.nan).neg()


CORNERS = {
    "wider out": lambda root: root.cumprod(ones(200) * 2, 0, out=ones(0).double()),
    "narrow range": lambda root: root.histc(ones(2) * 2**22, 4),
    "negative nan": lambda root: root.nanmedian(with_negative_nans(), 0).values,
    "nan wins": lambda root: root.median(with_negative_nans(), 0).values,
    "numpy sizes": lambda root: root.nn.functional.adaptive_avg_pool2d(ones(16).view(1, 4, 4), np.array([2, 3])),
    "numpy dim": lambda root: root.cumprod(ones(3) * 2, np.int64(0)),
    "channels last": unpool_channels_last,
}


@pytest.mark.parametrize("name", CORNERS)
def test_a_corner_case(name):
    expected = CORNERS[name](torch)
    with substituted() as served:
        assert_same([CORNERS[name](d9m.torch)], [expected])
        assert served == []
        assert_same([CORNERS[name](torch)], [expected])


def test_a_method_respects_a_subclass_and_a_value_that_is_no_tensor():
    class Loud(torch.Tensor):
        def median(self, dim):
            return "mine"

    with our_code():
        assert d9m.torch.Tensor.median(torch.ones(3, device=DEVICE).as_subclass(Loud), 0) == "mine"
        assert d9m.torch.Tensor.cumsum(torch.ones(2).numpy(), axis=0).tolist() == [1, 2]


@each_path
@pytest.mark.parametrize("size", [4, 2**21], ids=["crowded", "roomy"])
def test_of_repeated_writes_the_last_wins(triton, size):
    index, values = torch.arange(5000, device=DEVICE) % 3, torch.arange(5000.0, device=DEVICE)
    with our_code(triton):
        assert d9m.torch.Tensor.put_(values.new_zeros(size), index, values)[:4].tolist() == [4998, 4999, 4997, 0]
    with substituted(triton):
        assert values.new_zeros(size).put_(index, values)[:4].tolist() == [4998, 4999, 4997, 0]


@each_path
def test_sums_keep_small_cells_beside_large_ones_and_mix_infinities(triton):
    inf, nan = math.inf, math.nan
    cells = [[1e38, 1e38], [1e-38, 3e-38], [1e-44, 1e-44], [inf, 1], [-inf, -inf], [inf, -inf], [nan, 1], [3e38, 3e38]]
    values = torch.tensor(cells, device=DEVICE)
    with our_code(triton):
        total = d9m.torch.bincount(torch.arange(16, device=DEVICE) // 2, values.flatten())
    torch.testing.assert_close(total, values.sum(1), rtol=1e-6, atol=0, equal_nan=True)


@each_path
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_a_grid_that_is_far_away_or_infinite_and_a_gradient_of_any_scale(triton, padding):
    x, grid = torch.randn(2, 3, 4, 5, requires_grad=True), torch.randn(2, 3, 3, 2)
    grid[0, 0, :, 0] = torch.tensor([40.3, -25.6, math.inf if padding == "border" else 99.1])
    for scale in (0, 1e-30, 1e30):
        options = {"arguments": ((x, grid, "bilinear", padding, False), {}), "spoil": lambda grad, by=scale: grad * by}
        expected = outcome(F.grid_sample, dtype=torch.float32, **options)[1]
        with our_code(triton):
            ours = outcome(D.grid_sample, dtype=torch.float32, **options)[1]
        torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-3 * scale)


@pytest.mark.parametrize("mode", ["bicubic", "area"])
def test_matrix_products_in_reduced_precision_change_no_bit(mode, request):
    before = torch.get_float32_matmul_precision()
    request.addfinalizer(lambda: torch.set_float32_matmul_precision(before))
    arguments = (torch.randn(2, 8, 33, 33, requires_grad=True), 50), {"mode": mode}
    with our_code():
        expected = outcome(D.interpolate, arguments, torch.float32)
        torch.set_float32_matmul_precision("medium")
        assert_same(outcome(D.interpolate, arguments, torch.float32), expected, 0)


def test_one_name_can_be_imported_first_and_the_package_imports_no_torch(run):
    run("""
        import sys, d9m.torch
        assert "torch" not in sys.modules
        from d9m.torch import cumsum
        import d9m.torch.Tensor, torch
        assert cumsum(torch.ones(2), 0).tolist() == [1, 2]
        assert not hasattr(d9m.torch, "relu")
        assert {"triton", "torch._dynamo"}.isdisjoint(sys.modules)
    """)
