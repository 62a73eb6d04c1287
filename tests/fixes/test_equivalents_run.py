"""Programs print the same values after their ops are rewritten, and the tables name equivalents that exist."""

import ast
import pkgutil
from operator import attrgetter

import pytest
from harness import cases, findings, fix, output, write

import d9m
from d9m._adapters.tf.patches import FLOOR as OLDEST_TENSORFLOW
from d9m._adapters.torch.patches import FLOOR as OLDEST_TORCH
from d9mlint.tables.reader import builtin

ROWS = [row for library in builtin() for row in library.rows if row.equivalent]
TABLE = next(library for library in builtin() if library.library == "d9m")
SHORT_NAMES = {module: name for library in builtin() for module, name in library.short_names.items()}

PROGRAMS = """
--- torch
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import grid_sample as warp

class Loss(nn.CTCLoss):
    def __init__(self):
        super().__init__(zero_infinity=True)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3)
        self.pool = nn.AdaptiveAvgPool2d(output_size=3)
    def forward(self, x):
        return F.adaptive_max_pool2d(self.pool(self.conv(x)), 2)

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(2, 2, 9, 9, device=device, requires_grad=True)
enlarge = partial(F.interpolate, mode="bicubic")
criterion = nn.CrossEntropyLoss(reduction="sum")
net = Net().to(device)
assert isinstance(net.pool, nn.AdaptiveAvgPool2d)
graph = torch.eye(2, device=device).roll(1, 0).to_sparse()
index = torch.tensor([0, 2], device=device)
results = [
    net(x),
    enlarge(x, scale_factor=2),
    warp(x, torch.rand(2, 3, 3, 2, device=device), align_corners=True),
    criterion(x, torch.ones(2, 9, 9, device=device).long()),
    Loss()(x[0].permute(1, 0, 2).log_softmax(2), torch.ones(2, 2).long(), [9, 7], [2, 1]),
    graph @ nn.Linear(9, 3).to(device)(x[0, 0, :2]),
    x.median(dim=1).values.nanmedian(dim=0).values,
    torch.zeros(4, device=device).put_(index, x.flatten()[:2]),
]
sum(result.square().sum() for result in results).backward()
print([value for tensor in (*results, x.grad) for value in tensor.flatten().tolist()])
--- tensorflow
import tensorflow as tf
from tensorflow.keras.layers import Resizing

tf.keras.utils.set_random_seed(0)
x = tf.random.normal((1, 4, 4, 2))
with tf.GradientTape() as tape:
    tape.watch(x)
    results = [
        tf.image.resize(x, (7, 7), method="nearest"),
        tf.image.adjust_contrast(x, 2.0),
        tf.compat.v1.image.resize_nearest_neighbor(x, (6, 6), align_corners=True),
        Resizing(5, 5, interpolation="nearest")(x),
    ]
    loss = sum(tf.reduce_sum(result**2) for result in results)
print([value for tensor in (*results, tape.gradient(loss, x)) for value in tensor.numpy().ravel().tolist()])
"""
TORCH, TENSORFLOW = cases(PROGRAMS)["argvalues"]


@pytest.mark.parametrize(
    ("program", "rewrites"),
    [
        pytest.param(TORCH, 9, id="torch"),
        pytest.param(TORCH.replace(" net(x)", " torch.jit.script(net)(x)"), 7, id="TorchScript keeps its methods"),
        pytest.param(TENSORFLOW, 4, id="tensorflow"),
    ],
)
def test_a_fixed_program_prints_the_same_values(tmp_path, program, rewrites):
    write(tmp_path, program)
    before = ast.literal_eval(output(tmp_path))
    assert "+d9m.enable()" in fix(tmp_path)
    fixed = (tmp_path / "main.py").read_text()
    assert sum(fixed.count(f"{name}.") for name in SHORT_NAMES.values()) == rewrites
    assert findings(tmp_path) == []
    assert ast.literal_eval(output(tmp_path)) == pytest.approx(before, rel=1e-4, abs=1e-4)  # float32, summed otherwise


def test_the_table_and_the_runtime_agree_on_the_oldest_versions():
    assert TABLE.supports["torch"] == f"torch>={OLDEST_TORCH[0]}.{OLDEST_TORCH[1]}"
    assert TABLE.supports["tensorflow"] == "tensorflow>={}.{}".format(*OLDEST_TENSORFLOW)


@pytest.mark.parametrize("library", sorted({row.library.library for row in ROWS}))
def test_every_equivalent_exists_as_a_fix_spells_it(library):
    if library == "torchvision":
        pytest.importorskip(library)
    names = {row.equivalent_of(name) for row in ROWS if row.library.library == library for name in row.names}
    for name in sorted(names):
        module = max((module for module in SHORT_NAMES if name.startswith(f"{module}.")), key=len)
        found = attrgetter(name.removeprefix(f"{module}."))(pkgutil.resolve_name(f"{module}:"))
        assert callable(found), name
        assert found is attrgetter(name.removeprefix("d9m."))(d9m), name
