"""The rewrite of an op to its equivalent, and `d9m.enable()` with it."""

import json

import pytest
from harness import cases, d9mlint, findings, fix, write

# Each case is a module of a package that no program imports, a line `>>>`, and what it becomes.
REWRITTEN = """
--- an alias, keywords and comments
import torch.nn.functional as Fn
def warp(x, grid):
    return Fn.relu(Fn.grid_sample(  # Sample.
        x, grid=grid,
        align_corners=True,  # As in the paper.
    ))
>>>
import d9m.torch.nn.functional as d9m_F
import torch.nn.functional as Fn
def warp(x, grid):
    return Fn.relu(d9m_F.grid_sample(  # Sample.
        x, grid=grid,
        align_corners=True,  # As in the paper.
    ))
--- imports that are left idle go
import torch.nn.functional as F
from torch.nn import (
    AvgPool3d,
    CTCLoss as Loss,
    Linear,
    MaxPool3d,
)
from torch.nn.modules.pooling import LPPool3d
def build(x):
    yield Linear(1, 1), Loss(), AvgPool3d(2)
    yield MaxPool3d(2), LPPool3d(2, 2), F.avg_pool3d(x, 2)
>>>
import d9m.torch.nn as d9m_nn
import d9m.torch.nn.functional as d9m_F
from torch.nn import (
    Linear,
)
def build(x):
    yield Linear(1, 1), d9m_nn.CTCLoss(), d9m_nn.AvgPool3d(2)
    yield d9m_nn.MaxPool3d(2), d9m_nn.LPPool3d(2, 2), d9m_F.avg_pool3d(x, 2)
--- imports that are exported, quoted or commented stay
from torch.nn import AvgPool3d, CTCLoss
from torch.nn import MaxPool3d  # For video.
__all__ = ["AvgPool3d"]
def build() -> "tuple[CTCLoss, ...]":
    return CTCLoss(), AvgPool3d(2), MaxPool3d(2)
>>>
import d9m.torch.nn as d9m_nn
from torch.nn import AvgPool3d, CTCLoss
from torch.nn import MaxPool3d  # For video.
__all__ = ["AvgPool3d"]
def build() -> "tuple[CTCLoss, ...]":
    return d9m_nn.CTCLoss(), d9m_nn.AvgPool3d(2), d9m_nn.MaxPool3d(2)
--- a star import
from torch.nn import *
def build():
    return CTCLoss()
>>>
import d9m.torch.nn as d9m_nn
from torch.nn import *
def build():
    return d9m_nn.CTCLoss()
--- the short name is taken
from torch import nn
def build(d9m_nn: nn.Module):
    return nn.CTCLoss()
>>>
import d9m.torch.nn as d9m_nn_
from torch import nn
def build(d9m_nn: nn.Module):
    return d9m_nn_.CTCLoss()
--- the author's own name for the module
import d9m
from d9m.torch import nn as steady
from torch import nn
def build(x):
    return nn.CTCLoss(), d9m.torch.take(x, 0), nn.ReLU(), x.put_(0, 1)
>>>
import d9m
import d9m.torch as d9m_torch
from d9m.torch import nn as steady
from torch import nn
def build(x):
    return steady.CTCLoss(), d9m.torch.take(x, 0), nn.ReLU(), d9m_torch.Tensor.put_(x, 0, 1)
--- a library that must load before torch
import isaacgym
import torch
from torch import nn
import yaml
def build():
    return nn.CTCLoss(), nn.ReLU()
>>>
import isaacgym
import torch
from torch import nn
import d9m.torch.nn as d9m_nn
import yaml
def build():
    return d9m_nn.CTCLoss(), nn.ReLU()
--- a later run of imports has a setting of its own
import warnings

from torch import nn
warnings.simplefilter("ignore")
import yaml
def build():
    return nn.CTCLoss(), nn.ReLU()
>>>
import warnings

from torch import nn
import d9m.torch.nn as d9m_nn
warnings.simplefilter("ignore")
import yaml
def build():
    return d9m_nn.CTCLoss(), nn.ReLU()
--- torch is imported where it is needed
def build():
    import torch
    return torch.nn.CTCLoss()
>>>
def build():
    import torch
    import d9m.torch.nn as d9m_nn
    return d9m_nn.CTCLoss()
--- torch is optional
try:
    import torch
except ImportError:
    pass
def build():
    return torch.nn.CTCLoss()
>>>
try:
    import torch
    import d9m.torch.nn as d9m_nn
except ImportError:
    pass
def build():
    return d9m_nn.CTCLoss()
--- a partial and a table of layers
from functools import partial
from torch import nn
enlarge = partial(nn.functional.interpolate, mode="bicubic")
POOLS = {"mean": nn.AvgPool3d, "max": nn.MaxPool3d, "flat": nn.MaxPool2d}
def build(x, kind):
    return enlarge(x, 8), POOLS[kind](2), nn.AvgPool3d(3)
>>>
from functools import partial
import d9m.torch.nn as d9m_nn
import d9m.torch.nn.functional as d9m_F
from torch import nn
enlarge = partial(d9m_F.interpolate, mode="bicubic")
POOLS = {"mean": d9m_nn.AvgPool3d, "max": d9m_nn.MaxPool3d, "flat": nn.MaxPool2d}
def build(x, kind):
    return enlarge(x, 8), POOLS[kind](2), d9m_nn.AvgPool3d(3)
--- a subclass, and isinstance
from torch import nn
class Loss(nn.CTCLoss):
    def __init__(self):
        super().__init__(zero_infinity=True)
def build() -> nn.CTCLoss:
    assert isinstance(Loss(), (nn.CTCLoss, nn.NLLLoss)) and nn.CTCLoss()
>>>
import d9m.torch.nn as d9m_nn
from torch import nn
class Loss(d9m_nn.CTCLoss):
    def __init__(self):
        super().__init__(zero_infinity=True)
def build() -> nn.CTCLoss:
    assert isinstance(Loss(), (nn.CTCLoss, nn.NLLLoss)) and d9m_nn.CTCLoss()
--- a loss is changed where it is made
import torch
def score(soft):
    criterion = torch.nn.NLLLoss() if soft else torch.nn.CrossEntropyLoss()
    flat = torch.nn.CrossEntropyLoss()
    return criterion(torch.ones(1, 2, 3), 0) + flat(torch.ones(1, 2), 0)
>>>
import d9m.torch.nn as d9m_nn
import torch
def score(soft):
    criterion = d9m_nn.NLLLoss() if soft else d9m_nn.CrossEntropyLoss()
    flat = torch.nn.CrossEntropyLoss()
    return criterion(torch.ones(1, 2, 3), 0) + flat(torch.ones(1, 2), 0)
--- methods, nested and in a chain
import torch
def middle(x: torch.Tensor, i, v):
    x.put_(i, v).put_(i, source=x.histc())
    return not(x + 1).median(dim=0).values
>>>
import d9m.torch as d9m_torch
import torch
def middle(x: torch.Tensor, i, v):
    d9m_torch.Tensor.put_(d9m_torch.Tensor.put_(x, i, v), i, source=d9m_torch.Tensor.histc(x))
    return not d9m_torch.Tensor.median((x + 1), dim=0).values
--- methods over several lines
import torch
def middle(x: torch.Tensor, i, v):
    x.index_reduce_(  # In place.
        0, i, v, "mean"
    )
    return (
        x.abs()  # Sizes.
        .median(dim=0)
        .values
    )
>>>
import d9m.torch as d9m_torch
import torch
def middle(x: torch.Tensor, i, v):
    d9m_torch.Tensor.index_reduce_(
        x,  # In place.
        0, i, v, "mean"
    )
    return (
        d9m_torch.Tensor.median(x.abs(),  # Sizes.
        dim=0)
        .values
    )
--- the operator
import torch
def spread(edges, w):
    a, x = torch.sparse_coo_tensor(edges, w), torch.nn.Linear(1, 1)(w)
    return a @ x @ w + (a) @ (a @ x), a.mm(x)
>>>
import d9m.torch as d9m_torch
import torch
def spread(edges, w):
    a, x = torch.sparse_coo_tensor(edges, w), torch.nn.Linear(1, 1)(w)
    return d9m_torch.matmul(a, x) @ w + d9m_torch.matmul((a), (d9m_torch.matmul(a, x))), d9m_torch.Tensor.mm(a, x)
"""
PACKAGE = """
# file: pack/__init__.py
# file: pack/fit.py
def fit(model, batch):
    model.cuda()(batch).backward()
# file: pack/ops.py
"""


@pytest.mark.parametrize("case", **cases(REWRITTEN))
def test_whole_output(tmp_path, case):
    before, after = case.split(">>>\n")
    write(tmp_path, PACKAGE + before)
    fix(tmp_path)
    assert (tmp_path / "pack/ops.py").read_text() == after
    assert findings(tmp_path) == []


def test_line_ends_are_kept(tmp_path):
    before = "import torch\ndef f(x: torch.Tensor):\n    x.put_(\n        0, 1)\n"
    write(tmp_path, PACKAGE)
    (tmp_path / "pack/ops.py").write_bytes(before.replace("\n", "\r\n").encode())
    fix(tmp_path)
    after = (tmp_path / "pack/ops.py").read_bytes()
    assert b"Tensor.put_(\r\n        x,\r\n" in after
    assert after.count(b"\n") == after.count(b"\r\n")


START = """import torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
x = torch.ones(1, 1, 4, 4, device="cuda", requires_grad=True)
"""
END = "x.sum().backward()\n"
POOL = "x = F.relu(F.adaptive_avg_pool2d(x, 3))\n"
REWRITE = ["+import d9m.torch.nn.functional as d9m_F", f"-{POOL[:-1]}", "+x = F.relu(d9m_F.adaptive_avg_pool2d(x, 3))"]
ENABLE = ["+import d9m", "+d9m.enable()"]
CONVOLUTION = "x = nn.Conv2d(1, 1, 1)(x)\n"

SUBSTITUTED_ONLY = """
--- inside torchvision
import torchvision
x = torchvision.models.vgg16()(x)
--- inside a convolution
x = nn.Conv1d(1, 1, 3, padding=1, padding_mode="reflect")(x)
--- the exact type is compared
layer = nn.AdaptiveAvgPool2d(3)
assert type(layer) is nn.AdaptiveAvgPool2d
--- the exact type is a key
layer = nn.AdaptiveAvgPool2d(3)
print({nn.AdaptiveAvgPool2d: "pool"}[type(layer)])
--- the exact type is looked for in a tuple
POOLS = (nn.MaxPool2d, nn.AdaptiveAvgPool2d)
assert type(nn.AdaptiveAvgPool2d(3)) in POOLS
--- another name for the class is tested for
Pool = nn.AdaptiveAvgPool2d
print(Pool(3), isinstance(x, Pool))
--- the op is patched with a wrapper of itself
original = F.grid_sample
def logged(*arguments):
    return original(*arguments)
F.grid_sample = logged
x = original(x, x)
--- the op is patched and then called
torch.nn.functional.grid_sample = lambda x, grid: x
x = F.grid_sample(x, x)
--- the op is patched by name
setattr(F, "grid_sample", lambda x, grid: x)
x = F.grid_sample(x, x)
--- the op is mocked
from unittest import mock
with mock.patch("torch.nn.functional.grid_sample"):
    F.grid_sample(x, x)
--- a method is patched
torch.Tensor.median = lambda self, dim: self
x.median(dim=0)
--- a layer's method is patched
nn.AdaptiveAvgPool2d.forward = lambda self, x: x
x = nn.AdaptiveAvgPool2d(3)(x)
--- the exact type of a loss is compared
loss = nn.CrossEntropyLoss()
assert type(loss) is nn.CrossEntropyLoss
loss(x, x)
--- a class from a registry is tested for
POOLS = {"mean": nn.AdaptiveAvgPool2d}
print(POOLS["mean"](3), isinstance(x, POOLS["mean"]))
--- a built-in function is an attribute of a class
class Picker:
    pick = torch.take
Picker().pick(x, 0)
--- looked up by name
x = getattr(F, "grid_sample")(x, x)
--- the module is a parameter
def warp(functions):
    return functions.grid_sample(x, x)
warp(F)
--- a receiver that may be xarray's
import loader
print(loader.load().median(dim="time"))
--- a helper that also serves NumPy
import numpy as np
def pick(values):
    return values.take(0)
pick(x), pick(np.ones(3))
--- a product that also serves SciPy
import scipy.sparse
def spread(a):
    return a @ nn.Linear(1, 1)(x)
spread(x.to_sparse()), spread(scipy.sparse.csr_matrix((2, 2)))
--- a receiver that may be the project's own
import loader
class Store:
    def put_(self, key, value): ...
loader.load().put_(0, 1)
--- a method in TorchScript
@torch.jit.script
def middle(x: torch.Tensor):
    return x.median(dim=0).values
middle(x)
--- a method that torch.fx may trace
class Middle(nn.Module):
    def forward(self, x: torch.Tensor):
        return x.median(dim=0)
torch.fx.symbolic_trace(Middle())
--- a layer that torch.fx keeps as a node
torch.fx.symbolic_trace(nn.Sequential(nn.AdaptiveAvgPool2d(3)))
--- a generator that shares the parentheses
x.put_(i for i in ())
"""


@pytest.mark.parametrize("program", **cases(SUBSTITUTED_ONLY))
def test_substitution_mends_what_cannot_be_rewritten(tmp_path, program):
    write(tmp_path, START + program + END)
    assert "nondeterministic-op" in {rule for *_, rule in findings(tmp_path)}
    assert fix(tmp_path) == ENABLE
    assert findings(tmp_path) == []


def test_an_attribute_that_shares_the_ops_name_is_no_patch(tmp_path):
    write(tmp_path, f"{START}x.adaptive_avg_pool2d = True\n{POOL}{END}")
    assert sorted(fix(tmp_path)) == sorted(REWRITE + ENABLE)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("torch.put(x, i, x)", "put(x, i, x)"),
        ("torch.put(x, i, x, accumulate=True)", "put(x, i, x, accumulate=True)"),
        ("x.put(i, x)", "Tensor.put(x, i, x)"),
        ("x.put(i, x, True)", "Tensor.put(x, i, x, True)"),
        ("torch.addmm(x, x.to_sparse(), x)", "addmm(x, x.to_sparse(), x)"),
        ("x.addmm(x.to_sparse(), x)", "Tensor.addmm(x, x.to_sparse(), x)"),
        ("torch.ctc_loss(x, i, [1], [1])", "ctc_loss(x, i, [1], [1])"),
        ("torch.embedding_bag(x, i, i, False, 2)", "embedding_bag(x, i, i, False, 2)"),
        ("x.stft(4)", "Tensor.stft(x, 4)"),
        ("torch.addmm(x, x, x), x.addmm(x, x), torch.embedding_bag(x, i, i), x.stft(4, center=False)", ""),
        ("store.load().put(i, x), store.load().stft(x), queue.Queue().put(x, True), np.ones(3).put(0, 1)", ""),
    ],
)
def test_the_rarer_spellings_of_an_op(tmp_path, before, after):
    start = f"import d9m, numpy as np, queue, store\n{START}d9m.enable(substitute=False)\ni = torch.tensor([0])\n"
    write(tmp_path, f"{start}{before}\n{END}")
    assert fix(tmp_path)[-1:] == ([f"+d9m_torch.{after}"] if after else [])
    assert findings(tmp_path) == []


def test_an_unknown_receiver_needs_unsafe_fixes_where_there_is_no_program(tmp_path):
    write(tmp_path, PACKAGE + "def middle(x):\n    return x.median(dim=0)\n")
    assert fix(tmp_path) == []
    assert "+    return d9m_torch.Tensor.median(x, dim=0)" in fix(tmp_path, "--unsafe-fixes")


@pytest.mark.parametrize("more", ["", CONVOLUTION, "torch.use_deterministic_algorithms(True)\n"])
def test_the_op_and_the_entry_point_change_together(tmp_path, more):
    write(tmp_path, START + POOL + more + END)
    assert "unsafe" not in d9mlint(tmp_path).out
    assert sorted(fix(tmp_path)) == sorted(REWRITE + ENABLE)


def test_each_entry_point_is_enabled(tmp_path):
    script = "import torch, net\nnet.pool(torch.ones(1).cuda()).backward()\n"
    net = f"import torch.nn.functional as F\ndef pool(x):\n    {POOL}    return x\n"
    write(tmp_path, f"{script}# file: tune.py\n{script}# file: net.py\n{net}")
    assert "Found 1 problem (1 fixed, 0 left)" in d9mlint(tmp_path, "--fix").out
    assert [(tmp_path / name).read_text().count("d9m.enable()") for name in ("main.py", "tune.py")] == [1, 1]
    assert "d9m_F.adaptive_avg_pool2d" in (tmp_path / "net.py").read_text()


@pytest.mark.parametrize(("named", "added"), [("main.py", "+d9m.enable()"), ("net.py", REWRITE[0])])
def test_only_named_files_change(tmp_path, named, added):
    net = f"import torch.nn.functional as F\ndef pool(x):\n    {POOL}    return x\n"
    write(tmp_path, f"import torch, net\nnet.pool(torch.ones(1).cuda()).backward()\n# file: net.py\n{net}")
    assert added in fix(tmp_path, named)
    assert [path.name for path in tmp_path.glob("*.py") if "d9m" in path.read_text()] == [named]
    assert findings(tmp_path) == []


def test_the_authors_switch_still_selects_the_mode(tmp_path):
    options = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--deterministic', action='store_true')\n"
    switch = "if p.parse_args().deterministic:\n    torch.use_deterministic_algorithms(True)\n"
    write(tmp_path, options + START + switch + POOL + END)
    assert sorted(fix(tmp_path)) == sorted([*REWRITE, "+import d9m", "+    d9m.enable()"])


def test_a_program_that_declines_substitution_gets_the_equivalent_alone(tmp_path):
    write(tmp_path, f"import d9m\n{START}d9m.enable(substitute=False)\n{POOL}{END}")
    assert "or leave out `substitute=False`" in d9mlint(tmp_path).out
    assert fix(tmp_path) == REWRITE


def test_a_weakened_mode_is_put_right_with_the_op(tmp_path):
    write(tmp_path, f"{START}torch.use_deterministic_algorithms(True, warn_only=True)\n{POOL}{END}")
    report = json.loads(d9mlint(tmp_path, "--output-format", "json").out)
    assert [finding["fix"]["applicability"] for finding in report] == ["unsafe", "safe"]  # Each by itself.
    assert "2 fixable with `--fix`" in d9mlint(tmp_path).out
    assert fix(tmp_path, "--ignore", "nondeterministic-op") == []
    assert "+torch.use_deterministic_algorithms(True, warn_only=False)" in fix(tmp_path)
    assert findings(tmp_path) == []


def test_an_untraced_op_under_enable_does_not_hold_back_the_mode(tmp_path):
    weakened = "import d9m, pack.ops\nd9m.enable()\ntorch.use_deterministic_algorithms(False)\nx.index_add(0, 0, x)\n"
    write(tmp_path, f"{START}{weakened}{END}{PACKAGE}import torch\ndef f():\n    torch.nn.CTCLoss()\n")
    assert fix(tmp_path) == ["-torch.use_deterministic_algorithms(False)", "+torch.use_deterministic_algorithms(True)"]


def test_a_suppressed_op_stays_and_no_longer_holds_back_the_mode(tmp_path):
    write(tmp_path, f"{START}{CONVOLUTION}{POOL[:-1]}  # d9mlint: ignore[nondeterministic-op]\n{END}")
    assert fix(tmp_path) == ENABLE


def test_an_op_that_nothing_mends_holds_back_the_mode_and_not_the_rewrite(tmp_path):
    write(tmp_path, f"{START}import torchvision\n{CONVOLUTION}{POOL}x = torchvision.ops.roi_align(x, x, 2)\n{END}")
    (tmp_path / "requirements.txt").write_text("torchvision==0.15.2\n")
    assert fix(tmp_path) == REWRITE
    assert "1 more fixable with `--fix --unsafe-fixes`" in d9mlint(tmp_path).out
    assert fix(tmp_path, "--unsafe-fixes") == ENABLE


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("requirements.txt\ntorch==2.8.0", "(torch 2.9 and later). Otherwise use `avg_pool1d`"),
        (
            "pyproject.toml\n[tool.d9mlint]\nplain-fixes = true",
            "Add d9mlint to the project's dependencies and use `d9m",
        ),
    ],
)
def test_nothing_changes_where_training_could_not_use_the_equivalent(tmp_path, setting, advice):
    write(tmp_path, f"{START}{CONVOLUTION}{POOL}{END}# file: {setting}\n")
    assert fix(tmp_path) == []
    assert advice in d9mlint(tmp_path).out


def test_an_old_torch_beside_d9mlint_counts_where_the_project_pins_none(tmp_path, monkeypatch):
    monkeypatch.setattr("d9mlint.checks.shared.availability._installed", lambda name: (2, 4))
    write(tmp_path, START + POOL + END)
    assert fix(tmp_path) == []
    (tmp_path / "requirements.txt").write_text("torch==2.9.0\n")
    assert sorted(fix(tmp_path)) == sorted(REWRITE + ENABLE)


def test_the_summary_says_to_declare_d9mlint(tmp_path):
    write(tmp_path, PACKAGE + "import torch\ndef build():\n    return torch.nn.CTCLoss()\n")
    assert "add d9mlint to the project's dependencies" in d9mlint(tmp_path, "--fix").out


TENSORFLOW = """import tensorflow as tf
tf.keras.utils.set_random_seed(0)
x = tf.ones((1, 4, 4, 1))
with tf.GradientTape() as tape:
    y = {}
tape.gradient(y, x)
"""


@pytest.mark.parametrize(
    ("before", "imported", "after"),
    [
        ("tf.image.resize(x, (8, 8), 'nearest')", "d9m.tf as d9m_tf", "d9m_tf.image.resize(x, (8, 8), 'nearest')"),
        ("tf.image.resize(x, 8, tf.image.ResizeMethod.NEAREST_NEIGHBOR)", "d9m.tf as d9m_tf", "d9m_tf.image.resize(x"),
        ("tf.compat.v1.image.resize_nearest_neighbor(x, 8)", "d9m.tf as d9m_tf", "d9m_tf.compat.v1.image.resize_near"),
        ("tf.keras.layers.Resizing(8, 8, 'nearest')(x)", "d9m.tf.keras.layers as d9m_layers", "d9m_layers.Resizing(8,"),
    ],
)
def test_tensorflow(tmp_path, before, imported, after):
    write(tmp_path, TENSORFLOW.format(before))
    assert {*ENABLE, f"+import {imported}"} < set(fix(tmp_path))
    assert f"y = {after}" in (tmp_path / "main.py").read_text()
    assert findings(tmp_path) == []


@pytest.mark.parametrize(("version", "is_fixed"), [("2.7", False), ("2.15", True)])
def test_a_keras_2_layer(tmp_path, version, is_fixed):
    program = TENSORFLOW.format("tf.keras.layers.UpSampling2D()(x)")
    write(tmp_path, f"{program}# file: requirements.txt\ntensorflow=={version}\nd9mlint\n")
    assert ("+    y = d9m_layers.UpSampling2D()(x)" in fix(tmp_path)) == is_fixed


@pytest.mark.parametrize(
    ("head", "call"),
    [
        ("", "tf.compat.v1.image.resize(x, (8, 8), 'nearest', align_corners=True)"),
        ("import keras", "keras.layers.Resizing(8, 8, 'nearest')(x)"),
        ("from keras import ops", "ops.bincount(x)"),
        ("import tf_keras", "tf_keras.layers.Resizing(8, 8, 'nearest')(x)"),
        ("", "tf.keras.layers.Lambda(lambda x: tf.image.resize(x, (8, 8), 'nearest'))(x)"),
        ("def up(x):\n    return tf.image.resize(x, (8, 8), 'nearest')", "tf.keras.layers.Lambda(up)(x)"),
    ],
)
def test_what_is_left_to_substitution_in_tensorflow(tmp_path, head, call):
    write(tmp_path, TENSORFLOW.format(call).replace("\n", f"\n{head}\n", 1))
    assert "nondeterministic-op" in {rule for *_, rule in findings(tmp_path)}
    assert fix(tmp_path) == ENABLE
    assert findings(tmp_path) == []


def test_tensorflow_is_enabled_once_it_is_seeded(tmp_path):
    program = TENSORFLOW.format("tf.image.resize(tf.random.normal((1, 4, 4, 1)), (8, 8), 'nearest')")
    write(tmp_path, program.replace("tf.keras.utils.set_random_seed(0)\n", ""))
    assert "+d9m.enable()" not in d9mlint(tmp_path, "--diff", "--select", "nondeterministic-op").out
    assert {*ENABLE, "+tf.random.set_seed(SEED)", "+import d9m.tf as d9m_tf"} < set(fix(tmp_path))


TABLE = """
# file: pyproject.toml
[tool.d9mlint]
extend-libraries = ["acme.toml"]
# file: acme.toml
library = "acme"
modules = ["acme"]
framework = "torch"
[[call]]
names = ["acme.splat"]
op = "splat"
strict = "raises"
basis = "source"
"""


def test_an_equivalent_of_the_users_own_clears_the_way_for_the_mode(tmp_path):
    write(tmp_path, f'import acme\n{START}{CONVOLUTION}acme.splat(x)\n{END}{TABLE}equivalent = "acme.steady.splat"\n')
    assert sorted(fix(tmp_path)) == sorted([*ENABLE, "-acme.splat(x)", "+acme.steady.splat(x)"])
    assert findings(tmp_path) == []


def test_a_users_equivalent_must_be_named(tmp_path):
    write(tmp_path, f"{START}{TABLE}equivalent = true\n")
    result = d9mlint(tmp_path)
    assert result.status == 2
    assert "`equivalent` of acme.splat must be a qualified name" in result.err
