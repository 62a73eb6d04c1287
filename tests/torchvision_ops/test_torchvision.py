"""torchvision's ops against its own kernels, as equivalents and under the guard."""

import ast
import inspect
import io
import math
import pickle
import re
import runpy
from unittest import mock

import pytest
import torch
from harness import findings, fix, write
from runtime.torch.running import (
    DEVICE,
    assert_same,
    draw,
    each_path,
    error,
    needs_triton,
    our_code,
    outcome,
    substituted,
)
from runtime.torch.table import Row, call, flag, floats, ints

import d9m
from d9m._ops.torch import proofs

ops = pytest.importorskip("torchvision.ops")
pytestmark = pytest.mark.filterwarnings("ignore")


def boxes(r, images, height, width):
    """Some are tiny, some reach outside, and some are inside out. Quarters are exact in float16, and make ties."""
    rows = []
    for _ in range(r.randint(2, 5)):
        corner = [r.randint(-12, 4 * size) / 4 for size in (width, height)]
        sides = [
            r.choice([r.randint(-4, 6), r.randint(8, 8 * size), r.randint(8, 4 * size)]) / 4 for size in (width, height)
        ]
        rows.append([r.randrange(images), *corner, corner[0] + sides[0], corner[1] + sides[1]])
    return torch.tensor(rows, dtype=torch.float64)


def regions(name):
    def arguments(r):
        (images, depth), size, shape = ints(r, 1, 2, 2), ints(r, 1, 2 if "ps_" in name else 3, 2), ints(r, 2, 10, 2)
        options = {"spatial_scale": r.choice([1.0, 0.5])}
        if "align" in name:
            options["sampling_ratio"] = r.choice([-1, 0, 1, 2, 5])
        if name == "roi_align":
            options["aligned"] = flag(r)
        channels = depth * (math.prod(size) if "ps_" in name else 1)
        rois = boxes(r, images, *shape)
        if options.get("aligned") and options["sampling_ratio"] <= 0:  # The CPU's forward pass would fail.
            rois[:, 3:] = rois[:, 3:].maximum(rois[:, 1:3])
        return call(floats(images, channels, *shape), rois, size, **options)

    return arguments


def deformation(r):
    images, groups, shifts = ints(r, 1, 2, 3)
    kernel, stride, padding, dilation = ints(r, 1, 3, 2), ints(r, 1, 2, 2), ints(r, 0, 1, 2), ints(r, 1, 2, 2)
    shape = ints(r, 5, 7, 2)
    size = [(shape[i] + 2 * padding[i] - dilation[i] * (kernel[i] - 1) - 1) // stride[i] + 1 for i in range(2)]
    offset = floats(images, 2 * shifts * math.prod(kernel), *size)
    # A layer starts with offsets of zero, and the slope changes at each whole number.
    offset = (offset * r.choice([0, 1, 4])).detach().requires_grad_()
    mask = floats(images, shifts * math.prod(kernel), *size) if flag(r) else None
    weight, bias = floats(2 * groups, 4 // groups, *kernel), floats(2 * groups) if flag(r) else None
    return call(floats(images, 4, *shape), offset, weight, bias, stride, padding, dilation, mask)


DRAWS = {name: regions(name) for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")}
ROWS = [Row(name, each, name, True, False, True) for name, each in {**DRAWS, "deform_conv2d": deformation}.items()]
each_row = pytest.mark.parametrize("row", ROWS, ids=[row.label for row in ROWS])


def pair(row):
    return getattr(ops, row.path), getattr(d9m.torchvision.ops, row.path)


@each_row
def test_values_and_gradients_in_float64(row):
    theirs, ours = pair(row)
    for seed in range(40):
        arrange = [None, lambda x: x.transpose(0, -1).contiguous().transpose(0, -1)][seed % 2]
        options = {"arguments": draw(row, seed), "dtype": torch.float64, "arrange": arrange}
        expected = outcome(theirs, **options)
        with substituted() as served:
            assert_same(outcome(ours, **options), expected)
            assert served == []
            assert_same(outcome(theirs, **options), expected)
            assert served == [f"torchvision::_{row.path}_backward"]


@each_path
@each_row
def test_the_error_is_at_most_twice_the_originals(row, triton):
    theirs, ours = pair(row)
    for dtype, seeds in (torch.float32, range(5)), (torch.float16, range(5, 7)):
        errors = []
        for seed in seeds:
            exact = outcome(theirs, draw(row, seed), torch.float64, rounding=dtype)[1:]
            results = [outcome(theirs, draw(row, seed), dtype)[1:]]
            with our_code(triton):
                results.append(outcome(ours, draw(row, seed), dtype)[1:])
            assert_same(*results, 1e-4 if dtype == torch.float32 else 0.05)
            errors.append([sum(map(error, result, exact)) for result in results])
        original, mine = torch.tensor(errors).sum(0).tolist()
        assert mine <= 2 * original, dtype


@each_path
@pytest.mark.parametrize("ratio", [2, -1])
def test_many_boxes_and_channels_with_gradients_of_very_different_sizes(triton, ratio, monkeypatch):
    monkeypatch.setattr("d9m._ops.torch.regions._SCRATCH", 1)
    rois = torch.tensor([[0.0, 1, 1, 5, 4]] + [[0.0, 90, 90, 95, 95]] * 130 + [[0.0, 1, 7, 6, 12]])
    seeds = torch.rand(132, 35, 2, 2, generator=torch.Generator().manual_seed(0))
    seeds[0] *= 2.0**-90
    arguments = (torch.zeros(1, 35, 12, 7, requires_grad=True), rois, 2, 1.0, ratio), {}
    exact = outcome(ops.roi_align, arguments, torch.float64, spoil=seeds.to)[1]
    with our_code(triton):
        ours = outcome(d9m.torchvision.ops.roi_align, arguments, torch.float32, spoil=seeds.to)[1]
    assert 0 < exact[0, 0, 2, 2] < 1e-25
    torch.testing.assert_close(ours.double(), exact, rtol=1e-5, atol=0)


def test_a_large_roi_pool_takes_a_channel_at_a_time(monkeypatch):
    monkeypatch.setattr("d9m._ops.torch.regions._SORTED", 1)
    arguments = (floats(2, 3, 6, 7), torch.tensor([[1, 1, 1, 5, 4], [0, 0, 2, 3, 9.0]]), 3), {}
    with our_code():
        ours = outcome(d9m.torchvision.ops.roi_pool, arguments, torch.float64)
    assert_same(ours, outcome(ops.roi_pool, arguments, torch.float64))


@each_path
def test_a_large_deformable_convolution_takes_an_image_at_a_time(triton, monkeypatch):
    monkeypatch.setattr("d9m._ops.torch.convolution._COLUMNS", 1)
    tensors = floats(2, 9, 6, 7), floats(2, 18, 4, 5), floats(2, 9, 3, 3)
    arguments = tensors, {"mask": floats(2, 9, 4, 5)}
    with our_code(triton):
        ours = outcome(d9m.torchvision.ops.deform_conv2d, arguments, torch.float32)
    assert_same(ours, outcome(ops.deform_conv2d, arguments, torch.float32), 1e-4)


@each_path
@each_row
def test_a_loss_scaler_sees_an_overflow(row, triton):
    theirs, ours = pair(row)
    options = {"arguments": draw(row, 2), "dtype": torch.float32, "spoil": lambda grad: grad * math.inf}
    overflowed = ~outcome(theirs, **options)[1].isfinite()
    with our_code(triton):
        found = ~outcome(ours, **options)[1].isfinite()
    assert overflowed.any() and found[outcome(theirs, options["arguments"], torch.float32)[1] != 0].all()


@each_row
def test_no_boxes_or_no_images(row):
    theirs, ours = pair(row)
    (input, second, *args), kwargs = draw(row, 0)
    if row.path == "deform_conv2d":
        input, args[-1] = input[:0], None
    arguments = (input, second[:0], *args), kwargs
    with our_code():
        assert_same(outcome(ours, arguments, torch.float32), outcome(theirs, arguments, torch.float32))


@each_row
def test_the_signature_and_the_errors_are_the_originals(row):
    theirs, ours = pair(row)
    assert inspect.signature(ours) == inspect.signature(theirs)
    assert pickle.loads(pickle.dumps(ours)) is ours
    (input, second, *args), kwargs = draw(row, 0)
    for wrong in second[:, :1], second.float(), "boxes":
        input, wrong = input.to(DEVICE), wrong if isinstance(wrong, str) else wrong.to(DEVICE)
        with pytest.raises((AssertionError, AttributeError, RuntimeError)) as expected:
            theirs(input, wrong, *args, **kwargs)
        with our_code(), pytest.raises(expected.type, match=re.escape(str(expected.value)[:30])):
            ours(input, wrong, *args, **kwargs)


@each_row
def test_compiled_code_keeps_our_kernels(row):
    theirs, ours = pair(row)
    expected = outcome(theirs, draw(row, 3), torch.float64)
    for function in ours, theirs:
        torch.compiler.reset()
        compiled = torch.compile(
            lambda *args, f=function, **kwargs: f(*args, **kwargs), backend="aot_eager", fullgraph=True
        )
        with substituted() as served:
            assert_same(outcome(compiled, draw(row, 3), torch.float64), expected)
        assert bool(served) == (function is theirs)


def test_roi_align_takes_a_list_of_boxes_and_computes_in_float32_under_autocast():
    def pooled(function):
        x = torch.arange(2 * 300.0, device=DEVICE).view(2, 1, 1, 300).bfloat16().requires_grad_()
        boxes = [torch.tensor([[257.3, 0, 259.1, 1]], device=DEVICE)] * 2  # They would move in bfloat16.
        with torch.autocast(DEVICE, torch.bfloat16):
            result = function(x, boxes, 2)
        return [result, *torch.autograd.grad(result.sum(), x)]

    with our_code():
        assert_same(pooled(d9m.torchvision.ops.roi_align), pooled(ops.roi_align), 0.01)


@each_path
@each_row
def test_a_backward_pass_that_starts_under_autocast_keeps_its_precision(row, triton):
    theirs, ours = pair(row)
    args, kwargs = draw(row, 1)
    arguments = args, kwargs | {"sampling_ratio": -1} if "align" in row.path else kwargs
    with our_code(triton), torch.autocast(DEVICE, torch.bfloat16):
        found = outcome(ours, arguments, torch.float32)
    assert_same(found, outcome(theirs, arguments, torch.float32), 1e-4)


@needs_triton
def test_a_proof_does_not_depend_on_the_default_type(monkeypatch, tmp_path, request):
    """A run that could not prove a kernel would round otherwise than one that finds the verdict on disk."""
    monkeypatch.setenv("D9M_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(proofs, "_REPEATS", 1)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    assert [proofs.prove(name, torch.device(DEVICE)) for name in ("regions", "convolution")] == ["", ""]


LAYERS = {
    "RoIAlign": ((2, 0.5, 2, True), {}),
    "RoIPool": (((2, 3), 0.5), {}),
    "PSRoIAlign": ((2, 0.5, 3), {}),
    "PSRoIPool": ((2, 0.5), {}),
    "DeformConv2d": ((4, 6, 2), {"stride": 2, "padding": 1, "dilation": 2, "groups": 2}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_the_state_and_the_results_of_the_original(name):
    args, kwargs = LAYERS[name]
    theirs, ours = (
        getattr(root, name)(*args, **kwargs).to(DEVICE, torch.float64) for root in (ops, d9m.torchvision.ops)
    )
    ours.load_state_dict(theirs.state_dict())
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    torch.save(ours, file := io.BytesIO())
    assert b"_ops" not in file.getvalue()
    others = (floats(1, 8, 3, 3), floats(1, 4, 3, 3)) if "Conv" in name else (torch.tensor([[0, 1, 2, 9.5, 8]]),)
    arguments = (floats(1, 4, 6, 6), *others), {}
    expected = outcome(theirs, arguments, torch.float64)
    with substituted() as served:
        assert_same(outcome(ours, arguments, torch.float64), expected)
    assert served == []
    assert_same(outcome(torch.jit.script(ours), arguments, torch.float64), expected)


@each_row
def test_preview_foretells_a_refusal_only_without_substitution(row):
    def run(**options):
        with d9m.guard(preview=True, **options):
            outcome(pair(row)[0], draw(row, 0), torch.float32)

    run()
    run(substitute=False, allow=[row.path])
    if row.path != "roi_align":  # It has a deterministic detour.
        with pytest.raises(d9m.NondeterminismError, match=f"^`{row.path}` has no deterministic backward pass"):
            run(substitute=False)


PROGRAM = """
import torch
import torchvision
from torchvision.ops import DeformConv2d, RoIPool, ps_roi_pool

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(1, 4, 8, 8, device=device, requires_grad=True)
boxes = torch.tensor([[0, 1.0, 1, 6, 7]], device=device)
features = DeformConv2d(4, 4, 1).to(device)(x, torch.rand(1, 2, 8, 8, device=device))
results = [
    RoIPool(2, 1.0)(features, boxes),
    ps_roi_pool(features, boxes, 2),
    torchvision.ops.ps_roi_align(features, boxes, 2),
    torchvision.ops.roi_align(features, boxes, 2),
]
sum(result.square().sum() for result in results).backward()
print(x.grad.flatten().tolist())
"""


def test_a_fixed_program_uses_the_equivalents_and_has_the_same_gradient(tmp_path, capsys):
    def gradient():
        runpy.run_path(str(tmp_path / "main.py"))
        return ast.literal_eval(capsys.readouterr().out)

    write(tmp_path, PROGRAM)
    before = gradient()
    assert "+d9m.enable()" in fix(tmp_path)
    assert findings(tmp_path) == []
    used = re.findall(r"d9m_ops\.(\w+)", (tmp_path / "main.py").read_text())
    assert {"DeformConv2d", "RoIPool", "ps_roi_pool", "ps_roi_align"} <= set(used)
    with mock.patch.object(d9m, "enable"), substituted() as served:  # The guard must end with the test.
        assert gradient() == pytest.approx(before, abs=1e-5)
    assert len(served) == 5 - len(used)
