"""Whole models train on the CUDA path, in bfloat16."""

import gc

import mock_cuda
import pytest
import torch
from harness import ROOT, d9mlint
from mock_cuda import needs_mock, promises
from mock_cuda.promises import Budget
from mock_cuda.values import computed
from torch_models import trainer

pytestmark = pytest.mark.filterwarnings("ignore", "error:d9m")

BUDGET = Budget(launches=1.1, memory=1.1)


@needs_mock
@pytest.mark.parametrize("name", ["ResNet-50", "VGG-16", "DeepLabV3", "U-Net", "Llama"])
def test_a_step_keeps_the_promises(name):
    model, step = trainer(name, "cuda", small=True)
    assert promises.broken(step, BUDGET) == []
    assert all(each.grad is not None for each in model.parameters())


@needs_mock
def test_mask_rcnn_trains():
    """It picks its boxes by their values, so the CPU has to compute those."""
    with computed():
        model, step = trainer("Mask R-CNN", "cuda", small=True)
    native, ours = (promises.outcome(step, scope, needs_values=True) for scope in (None, promises.training()))
    assert any("roi_align_backward" in each for each in promises.unordered(native.eager))
    assert promises.faults(step, native, ours, BUDGET, needs_values=True) == []
    assert all(each.grad is not None for each in model.parameters())


@pytest.fixture
def late_collector():
    """The worst case for a capture, which would otherwise come by chance."""
    gc.disable()
    with torch._dynamo.config.patch(run_gc_after_compile=False):
        yield
    gc.enable()


@needs_mock
@pytest.mark.parametrize("name", ["U-Net", "Llama"])
def test_a_compiled_step_keeps_the_promises(name, late_collector):
    torch.compiler.reset()
    _, step = trainer(name, "cuda", small=True, compiled=True)
    native, ours = (promises.outcome(step, scope) for scope in (None, promises.training()))
    assert native.graph, native.obstacle
    assert promises.faults(step, native, ours, Budget(launches=1.25, memory=1.25), needs_values=False) == []


SCRIPT = """
import torch
from torch import nn

pyramid = [nn.AdaptiveAvgPool2d(6), nn.Upsample(16, mode="bicubic"), nn.ReflectionPad2d(1), nn.Conv2d(8, 3, 3)]
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout(), *pyramid).to("cuda")
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(2):
    optimizer.zero_grad()
    images, masks = torch.rand(64, 3, 67, 67), torch.randint(3, (64, 16, 16))
    nn.functional.cross_entropy(model(images.cuda()), masks.cuda()).backward()
    optimizer.step()
"""
REPORT = f"""
import runpy, sys
sys.path.append({str(ROOT / "tests")!r})
import mock_cuda
from mock_cuda import promises

with mock_cuda.watched() as activity:
    model = runpy.run_path("project/main.py")["model"]
print(sorted(promises.unordered(activity)) if mock_cuda.ACTIVE else model[0].weight.tolist())
"""


def test_a_fixed_script_trains(run, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/main.py").write_text(SCRIPT)
    before = run(REPORT).stdout
    assert d9mlint(tmp_path / "project", "--fix").status == 0
    after = run(REPORT).stdout
    if mock_cuda.ACTIVE:
        assert ("adaptive_average" in before, after) == (True, "[]\n")
    else:
        assert (before == run(REPORT).stdout, after == run(REPORT).stdout) == (False, True)
