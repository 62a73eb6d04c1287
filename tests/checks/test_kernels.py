"""Op findings depend on arguments, device, version and whether a gradient is taken."""

import pytest
from harness import assert_findings, cases, d9mlint, fix, write

TORCH = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\ntorch.manual_seed(0)\n"
KERAS = """import keras
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.layers.Conv2D(1, 1)])
model.fit([], epochs=1)
"""

PROGRAMS = """
--- a program that stays on the CPU
x = torch.ones(1, 1, 4, 4, requires_grad=True)
F.adaptive_avg_pool2d(nn.Conv2d(1, 1, 1)(x), 3).sum().backward()
print(torch.cuda.is_available())
--- a constant keeps it on the CPU
USE_GPU = False
nn.Conv2d(1, 1, 1).to("cuda" if USE_GPU else "cpu")(torch.ones(1)).backward()
--- the device setting
nn.Conv2d(1, 1, 1).cuda()(torch.ones(1)).backward()
# file: pyproject.toml
[tool.d9mlint]
device = "cpu"
--- no gradient is taken
print(F.adaptive_avg_pool2d(nn.Conv2d(1, 1, 1).cuda()(torch.ones(1)), 3))
--- shapely's interpolate
from shapely import LineString
nn.Linear(1, 1).cuda()(LineString().interpolate(0.5, mode="bicubic")).backward()
--- the cuDNN flag is enough for a convolution
torch.backends.cudnn.deterministic = True
nn.Conv2d(1, 1, 1).cuda()(torch.ones(1)).backward()
--- the mode is set after the model is made
model = nn.Conv2d(1, 1, 1).cuda()
torch.use_deterministic_algorithms(True)
model(torch.ones(1)).backward()
--- a loss that is moved to the CPU
scores = nn.Linear(1, 1).cuda()(torch.ones(1)).cpu()
F.ctc_loss(scores, 0, 0, 0).backward()
--- a schedule is no long scan, but a model's output may be
torch.use_deterministic_algorithms(True)
torch.cumprod(torch.linspace(0, 1, 1000, device="cuda"), 0)
risk = nn.Linear(1, 1)(torch.ones(10**6, 1)).squeeze(1)
torch.logcumsumexp(risk, 0).backward()  # finding: nondeterministic-op
--- one value from each row
q = nn.Linear(1, 4).cuda()(torch.ones(3, 1))
q.gather(1, torch.zeros(3).long().unsqueeze(1)).sum().backward()
--- a loss on two dimensions and on four
torch.use_deterministic_algorithms(True)
scores = nn.Conv2d(1, 2, 1).cuda()(torch.ones(1, 1, 4, 4))
F.cross_entropy(scores.flatten(1), torch.zeros(1)).backward()
F.cross_entropy(scores, torch.zeros(1, 4, 4)).backward()  # finding: nondeterministic-op
--- warn_only leaves attention out
torch.use_deterministic_algorithms(True, warn_only=True)  # finding: determinism-off
q = torch.ones(1, device="cuda")
F.scaled_dot_product_attention(q, q, q).backward()
--- a later line undoes enable
import d9m
d9m.enable()
torch.use_deterministic_algorithms(False)  # finding: determinism-off
torch.zeros(1).cuda().index_add_(0, torch.zeros(2).long(), torch.ones(2))
--- a layer whose call cannot be traced
import plugins
class Block(nn.Module):
    def forward(self, q):
        return F.scaled_dot_product_attention(q, q, q)  # finding: determinism-off
plugins.BLOCKS[0] = Block().cuda()
plugins.loss().backward()
--- indexing a parameter on the CPU
table = nn.Parameter(torch.ones(9))
table[torch.randint(9, (99,))].sum().backward()  # finding: determinism-off
--- the same on one thread
torch.set_num_threads(1)
table = nn.Parameter(torch.ones(9))
table[torch.randint(9, (99,))].sum().backward()
--- an older torch has no deterministic bilinear kernel
torch.use_deterministic_algorithms(True)
F.interpolate(torch.ones(1, requires_grad=True).cuda(), mode="bilinear").backward()  # finding: nondeterministic-op
# file: requirements.txt
torch==1.13.1
--- an option for something else leaves a switch known
import argparse, lightning
parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=1)
lightning.Trainer(max_epochs=parser.parse_args().epochs, deterministic=False)  # finding: determinism-off
nn.Conv2d(1, 1, 1).cuda()(torch.ones(1)).backward()
--- a sparse product by its operator
torch.use_deterministic_algorithms(True)
dense = torch.ones(2, 2).cuda()
print(dense @ nn.Linear(2, 2)(dense), dense.to_sparse() @ dense)
print(dense.to_sparse() @ nn.Linear(2, 2)(dense))  # finding: nondeterministic-op
--- a VGG that is moved to the GPU
import torchvision
torch.use_deterministic_algorithms(True)
model = torchvision.models.vgg16().cuda()  # finding: nondeterministic-op
model(0).backward()
--- enable substitutes, torchvision's own kernels too
import d9m, torchvision
d9m.enable()
x = torchvision.models.vgg16().cuda()(F.grid_sample(0, 0, align_corners=True))
torchvision.ops.roi_pool(x, x, 2).backward()
--- a guard substitutes while it is open
import d9m
loss = nn.CTCLoss().cuda()
with d9m.guard():
    loss(0).backward()
    with d9m.guard(substitute=False):
        torch.histc(0)  # finding: nondeterministic-op
    torch.histc(0)
torch.histc(0)  # finding: nondeterministic-op
--- substitution is declined, with a seed from an option
import argparse, d9m
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=1)
d9m.enable(parser.parse_args().seed, substitute=False)
nn.CTCLoss().cuda()(0).backward()  # finding: nondeterministic-op
--- a guard as a decorator
import d9m
@d9m.guard()
def train():
    nn.CTCLoss().cuda()(0).backward()
train()
--- an older torch has no substitution
import d9m
d9m.enable()
nn.CTCLoss().cuda()(0).backward()  # finding: nondeterministic-op
# file: requirements.txt
torch==2.8.0
--- untraced code runs under its program's enable
import d9m, ocr.model
d9m.enable()
nn.Linear(1, 1).cuda()(0).backward()
# file: ocr/__init__.py
# file: ocr/model.py
from torch import nn
def build():
    return nn.CTCLoss()
--- equivalents, however they are reached
import d9m
from d9m.torch import nn as steady
from d9m.torch.nn.functional import *
class Loss(steady.CrossEntropyLoss):
    pass
x = grid_sample(torch.ones(1, 1, 4, 4).cuda(), 0)
d9m.torch.Tensor.put_(x, 0, 1)
steady.NLLLoss()(torch.ones(1, 2, 3), 0), Loss()(torch.ones(1, 2, 3), 0), steady.CTCLoss()(x).backward()
--- an equivalent's result has its original's dimensions
import d9m.torch.nn as steady
x = torch.ones(1, 1, 4, 4).cuda()
F.cross_entropy(steady.AdaptiveAvgPool2d(3)(x), 0)  # finding: nondeterministic-op
F.cross_entropy(steady.functional.interpolate(x, 3, mode="area"), 0)  # finding: nondeterministic-op
--- a library's loss, which code out of reach trains
# file: ocr/__init__.py
# file: ocr/model.py
from torch import nn
def build():
    return nn.CTCLoss()  # finding: nondeterministic-op
def train(model, batch):
    model.cuda()(batch).backward()
"""


@pytest.mark.parametrize("program", **cases(PROGRAMS))
def test_torch(tmp_path, program):
    assert_findings(tmp_path, TORCH + program)


def test_an_equivalent_draws_as_its_original_does(tmp_path):
    assert_findings(tmp_path, "import d9m\nprint(d9m.torch.nn.EmbeddingBag(2, 2).weight)  # finding: unseeded-rng\n")


@pytest.mark.parametrize(("requirement", "status"), [("tensorflow", 1), ("tensorflow-cpu", 0)])
def test_keras_takes_a_gpu_unless_the_project_rules_it_out(tmp_path, requirement, status):
    write(tmp_path, f"{KERAS}# file: requirements.txt\n{requirement}\n")
    assert d9mlint(tmp_path).status == status


@pytest.mark.parametrize(
    ("pin", "added"),
    [
        ("tensorflow==2.15", ["+import tensorflow as tf", "+tf.config.experimental.enable_op_determinism()"]),
        ("tensorflow>=2.1,<2.5", ["+import os", '+os.environ["TF_DETERMINISTIC_OPS"] = "1"']),
    ],
)
def test_the_plain_fix_is_the_pinned_versions_switch(tmp_path, pin, added):
    settings = "[tool.d9mlint]\nplain-fixes = true\n"
    write(tmp_path, f"{KERAS}# file: requirements.txt\n{pin}\n# file: pyproject.toml\n{settings}")
    assert fix(tmp_path, "--select", "determinism-off") == added


def test_a_version_with_no_control_gets_advice_and_no_call_that_it_lacks(tmp_path):
    program = KERAS.replace("keras.utils.set_random_seed(0)", "import tensorflow as tf\nprint(tf.random_normal([1]))")
    write(tmp_path, f"{program}# file: requirements.txt\ntensorflow-gpu==1.2.1\nKeras==2.0.6\n")
    assert fix(tmp_path)[-2:] == ["+np.random.seed(SEED)", "+tf.set_random_seed(SEED)"]
    report = d9mlint(tmp_path).out
    assert "TensorFlow 1.2.1, which the project pins, has no determinism control" in report
    assert "1.14 has the first switch" in report
    assert "2.8 has a full mode" in report


def test_the_mode_is_not_turned_on_where_it_would_stop_the_program(tmp_path):
    program = "F.adaptive_avg_pool2d(nn.Conv2d(1, 1, 1).cuda()(torch.ones(1)), 3).backward()\n"
    write(tmp_path, f"{TORCH}{program}# file: requirements.txt\ntorch==2.8.0\n")
    assert fix(tmp_path) == []
    assert "1 more fixable with `--fix --unsafe-fixes`" in d9mlint(tmp_path).out
    assert fix(tmp_path, "--unsafe-fixes") == ["+import d9m", "+d9m.enable()"]


@pytest.mark.parametrize(("declared", "is_told"), [("torch", True), ("d9mlint", False)])
def test_the_summary_says_to_declare_d9mlint(tmp_path, declared, is_told):
    write(tmp_path, f"{TORCH}nn.Conv2d(1, 1, 1).cuda()(0).backward()\n# file: requirements.txt\n{declared}\n")
    assert ("add d9mlint to the project's dependencies" in d9mlint(tmp_path, "--fix").out) == is_told


def test_the_help_for_an_old_torch_names_the_switch_that_works(tmp_path):
    write(tmp_path, f"{TORCH}nn.Conv2d(1, 1, 1).cuda()(0).backward()\n# file: requirements.txt\ntorch==1.6.0\n")
    assert "`torch.backends.cudnn.deterministic = True`" in d9mlint(tmp_path).out


def test_the_switch_of_an_old_torch_does_not_wait_for_an_op_that_it_never_refuses(tmp_path):
    program = "F.adaptive_avg_pool2d(nn.Conv2d(1, 1, 1).cuda()(torch.ones(1)), 3).backward()\n"
    write(tmp_path, f"{TORCH}{program}# file: requirements.txt\ntorch==1.4.0\n")
    assert "+torch.backends.cudnn.deterministic = True" in fix(tmp_path)


OLD_LIGHTNING = """\
import pytorch_lightning as pl
class Net(pl.LightningModule):
    def training_step(self, batch, index):
        return nn.Conv2d(1, 1, 1)(batch).sum()
{start}
pl.Trainer(gpus=1{more}).fit(Net())  # finding: determinism-off
# file: requirements.txt
pytorch-lightning==1.9.5
"""


def test_an_old_trainer_turns_the_mode_off_by_default(tmp_path):
    assert_findings(tmp_path, TORCH + OLD_LIGHTNING.format(start="torch.use_deterministic_algorithms(True)", more=""))
    assert fix(tmp_path)[1:] == ["+pl.Trainer(gpus=1, deterministic=True).fit(Net())"]


def test_an_old_trainer_that_takes_its_arguments_from_a_dict_is_guarded(tmp_path):
    assert_findings(tmp_path, TORCH + OLD_LIGHTNING.format(start="more = {'max_epochs': 1}", more=", **more"))
    assert fix(tmp_path) == ["+import d9m", "+d9m.enable()"]
    assert d9mlint(tmp_path).status == 0
