"""Our ops on the CUDA path: what they launch when compiled or captured, and how their kernels are admitted."""

import contextlib
import warnings

import mock_cuda
import pytest
import torch
import torch.nn.functional as F
from mock_cuda import promises

import d9m
from d9m._ops.torch import proofs, routes

pytestmark = [mock_cuda.needs_mock, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def floats(*shape, dtype=None):
    return torch.empty(shape, dtype=dtype, device="cuda", requires_grad=True)


def step_of(function, *inputs):
    return promises.with_gradients(lambda: function(*inputs), inputs)


def activity(step, scope=promises.training):
    with scope():
        return mock_cuda.measured(step)


def test_compiled_resizes_and_replicate_padding_launch_one_kernel_each_way():
    """Unguarded, each of them launches at least two."""
    modes = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3, "nearest": 2, "nearest-exact": 3, "area": 2}
    calls = [(axes, {"size": 7, "mode": mode}) for mode, axes in modes.items()]
    calls += [(2, {"scale_factor": 2}), (2, {"size": 3, "mode": "bilinear", "antialias": True})]

    def resize(padded, *inputs):
        results = [F.interpolate(x, **options) for x, (_, options) in zip(inputs, calls, strict=True)]
        return [F.pad(padded, (1, 2) * 3, "replicate"), *results]

    inputs = [floats(2, 3, *[9] * axes) for axes in (3, *(axes for axes, _ in calls))]
    found = activity(step_of(torch.compile(resize, fullgraph=True), *inputs))
    assert found.launches <= 2 * len(inputs)
    assert not promises.unordered(found)


def test_the_compilers_cuda_graphs_hold_our_kernels():
    def model(x):
        return F.interpolate(F.adaptive_avg_pool2d(x, 6), 11, mode="bilinear")

    step = step_of(torch.compile(model, mode="reduce-overhead", fullgraph=True), floats(2, 3, 13, 13))
    with promises.training(), mock_cuda.pooled(True):
        step(), step()
        found = mock_cuda.measured(step)
    assert (found.replays, found.compiled) == (2, [])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.adaptive_avg_pool3d(x, 3),
        lambda x: F.max_pool3d(x, 3, 2),
        lambda x: F.interpolate(x, 11, mode="trilinear"),
        lambda x: F.interpolate(x[0].detach().requires_grad_(), 4, mode="bicubic", antialias=True),
        lambda x: F.pad(x, (1, 2) * 3, "reflect"),
    ],
    ids=["adaptive", "maximum", "trilinear", "antialiased", "reflect"],
)
def test_a_graph_of_pooling_or_resizing_holds_no_more_than_the_originals(function):
    x = floats(2, 3, 8, 8, 8)

    def step():
        result = function(x)
        result.backward(result.detach())
        x.grad = None

    with promises.training():
        ours = mock_cuda.captured(step)
    assert ours.launches <= mock_cuda.captured(step).launches


@pytest.mark.parametrize("triton", [False, True], ids=["plain", "triton"])
def test_histc_with_a_range_does_not_wait(triton, monkeypatch):
    monkeypatch.setattr(routes, "USE_TRITON", triton)
    x = floats(1000).detach()
    with promises.training():
        assert mock_cuda.captured(lambda: torch.histc(x, 8, 0, 8)).syncs == 0


def detection(name, dtype=None):
    """Arguments of Mask R-CNN's largest level, of R-FCN's head, and of a deformable ResNet's third stage."""
    boxes = torch.empty(1024, 5, dtype=dtype, device="cuda")
    if name == "deform_conv2d":
        shapes = (2, 128, 100, 168), (2, 18, 100, 168), (128, 128, 3, 3), (128,)
        return (*(floats(*each, dtype=dtype) for each in shapes), 1, 1, 1, floats(2, 9, 100, 168, dtype=dtype))
    shape = (2, 21 * 49, 50, 84) if name.startswith("ps_") else (2, 256, 200, 336)
    return (floats(*shape, dtype=dtype), boxes, 7, 0.25, *[2] * name.endswith("align"))


VISION = ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d"]


@pytest.mark.parametrize("name", VISION)
def test_a_detection_op_takes_no_more_than_the_original(name):
    from torchvision import ops

    arguments = detection(name)
    theirs, ours = (step_of(getattr(root, name), *arguments) for root in (ops, d9m.torchvision.ops))
    memory = 1.5 if name == "deform_conv2d" else 1
    assert promises.broken(theirs, promises.Budget(launches=1, memory=memory, more_launches=0)) == []
    found = activity(ours, contextlib.nullcontext)
    assert not promises.unordered(found)
    assert found.compiled == activity(theirs).compiled != []


@pytest.mark.parametrize("name", [*VISION, "roi_align, adaptive"])
def test_the_portable_path_of_a_detection_op_never_waits_and_has_bounded_memory(name, monkeypatch):
    from torchvision import ops

    monkeypatch.setattr(routes, "USE_TRITON", False)
    name, _, adaptive = name.partition(",")
    step = step_of(getattr(ops, name), *detection(name)[: 4 if adaptive else None])
    assert promises.broken(step, promises.Budget(launches=1, memory=6, more_launches=250)) == []


@pytest.mark.parametrize("name", VISION)
def test_a_detection_op_in_half_precision_and_under_autocast(name):
    from torchvision import ops

    for dtype in torch.float16, torch.bfloat16:
        arguments = detection(name, dtype)
        for root in ops, d9m.torchvision.ops:
            with d9m.guard(), torch.autocast("cuda", dtype, enabled=dtype == torch.bfloat16):
                result = getattr(root, name)(*arguments)
                (gradient,) = torch.autograd.grad(result, arguments[0], result.detach())
            assert result.dtype == gradient.dtype == dtype


def test_compiled_roi_align_takes_no_detour():
    from torchvision import ops

    step = step_of(torch.compile(ops.RoIAlign(7, 0.25, 2), fullgraph=True), *detection("roi_align")[:2])
    with promises.training():
        assert mock_cuda.measured(step).compiled == ["_collect"]


def test_with_no_substitute_the_operator_that_compiled_code_calls_is_refused():
    import torchvision  # noqa: F401

    grad, boxes = floats(1, 1, 2, 2).detach(), floats(1, 5).detach()
    with d9m.guard(substitute=False), pytest.raises(d9m.NondeterminismError, match="roi_align"):
        torch.ops.torchvision._roi_align_backward(grad, boxes, 1.0, 2, 2, 1, 1, 4, 4, 2, False)


def test_every_kernel_builds_for_the_gpu_and_passes_the_audit(monkeypatch, tmp_path):
    """Each fails its proof here for want of values, and for nothing else."""
    monkeypatch.setenv("D9M_CACHE_DIR", str(tmp_path))
    with d9m.guard(), mock_cuda.watched() as found:
        faults = proofs.prove_all(torch.device("cuda", 0))
    assert set(faults) == set(proofs.NAMES)
    assert [fault for fault in faults.values() if "differs" not in fault] == []
    assert not promises.unordered(found)


@pytest.fixture
def pool(monkeypatch):
    """A step in a process that has used no kernel yet."""
    monkeypatch.setattr(routes, "_trusted", {})
    return step_of(d9m.torch.nn.functional.adaptive_avg_pool2d, floats(2, 3, 9, 9), 4)


def test_a_kernel_that_fails_its_proof_gives_way(pool, monkeypatch, tmp_path):
    monkeypatch.setenv("D9M_CACHE_DIR", str(tmp_path))
    states = torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist()
    with pytest.warns(UserWarning, match="`gradients.adaptive` failed its test on cuda:0"):
        pool()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = mock_cuda.measured(pool)
    assert (found.compiled, found.syncs) == ([], 0)
    assert (torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist()) == states


def test_a_verdict_on_disk_spares_the_proof(pool):
    with mock_cuda.watched() as found:
        pool()
    assert (found.compiled[-1], found.syncs) == ("_spread", 0)


@pytest.mark.parametrize("verdict", [False, True], ids=["first run", "later run"])
def test_a_capture_with_no_warm_up_takes_the_portable_path_in_every_run(pool, verdict, monkeypatch, tmp_path):
    if not verdict:
        monkeypatch.setenv("D9M_CACHE_DIR", str(tmp_path))
    found = mock_cuda.captured(lambda: torch.cuda.is_current_stream_capturing() and pool())
    assert (found.compiled, found.syncs) == ([], 0)
    assert found.launches > 2
    assert list(tmp_path.iterdir()) == []
