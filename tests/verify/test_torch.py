"""PyTorch and Lightning programs."""

import os
import re

import numpy as np
import pytest
import torch

from d9mlint.verify import explanations
from d9mlint.verify.kernels import Kernel
from d9mlint.verify.verdicts import Difference

WARM = ("torch", "torch._dynamo", "torch.distributed.run", "lightning")
TRAINING = """
import os, random, sys, time
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
{seed}

class Points(Dataset):
    def __init__(self):
        self.x = torch.linspace(0, 1, 128).reshape(32, 4)
    def __len__(self):
        return len(self.x)
    def __getitem__(self, index):
        x = self.x[index]
        {augment}
        return x, x.sum(0, keepdim=True)

{model}
{built}
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
{loader}
step = 0
for epoch in range({epochs}):
    for x, y in loader:
        step += 1
        optimizer.zero_grad()
        {forward}
        loss.backward()
        optimizer.step()
    {epoch}
"""
PARTS = {
    "seed": "torch.manual_seed(0)",
    "augment": "",
    "model": "model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))",
    "built": "",
    "loader": "loader = DataLoader(Points(), 8, shuffle=True)",
    "epochs": 2,
    "forward": "loss = (model(x) - y).square().mean()",
    "epoch": "print(time.time(), os.getpid(), loss.item())",
}
INDEXING = """
import torch
torch.set_num_threads(2)
torch.manual_seed(0)
{remedy}
table = torch.nn.Parameter(torch.randn(20, 16))
index, target = torch.randint(20, (60_000,)), torch.randn(60_000, 16)
optimizer = torch.optim.SGD([table], lr=1.0)
for _ in range(12):
    optimizer.zero_grad()
    rows = table[index]  # here
    (rows - target).square().mean().backward()
    optimizer.step()
"""
# An op that always varies, where a real race would leave the test to chance.
SHAKY = """
@torch.library.custom_op("lab::shaky", mutates_args=())
def shaky(x: torch.Tensor) -> torch.Tensor:
    return x + int.from_bytes(os.urandom(3), "little") / 2**24
"""


def training(**parts):
    return TRAINING.format(**PARTS | parts)


def kind(found):
    return found["step"], found["stage"], found["cause"], found["rule"]


def test_identical_training_is_not_failed_for_its_log(warm):
    verdict = warm.identical(training(), "--runs", "3")
    assert verdict["message"] == "Identical: 3 runs agree over 8 steps."
    assert verdict["compared"] == ["initial", "order", "batch", "inputs", "loss", "gradients", "weights", "stdout"]


def test_a_model_built_before_the_seed(warm):
    found = warm.difference(training(seed="", model=PARTS["model"] + "  # here", built="torch.manual_seed(0)"))
    assert kind(found) == (1, "initial", "initial-weights", "late-seed")
    assert found["parameter"] == "Linear.weight"


def test_data_order(warm):
    loader = "order = list(range(32))\nrandom.shuffle(order)  # here\nloader = DataLoader(Points(), 8, sampler=order)"
    assert kind(warm.difference(training(loader=loader))) == (1, "order", "data-order", "unseeded-rng")


def test_augmentation_in_a_worker(warm):
    source = training(
        augment="x = x + np.random.default_rng().random()  # here",
        loader="loader = DataLoader(Points(), 8, num_workers=1)",
    )
    assert kind(warm.difference(source)) == (1, "batch", "augmentation", "unseeded-generator")


def test_a_fault_at_step_50(warm):
    forward = "if step == 50:\n            y = y + random.random()  # here\n        " + PARTS["forward"]
    found = warm.difference(training(epochs=25, forward=forward))
    assert kind(found) == (50, "loss", "random-draw", "unseeded-rng")
    assert [row["step"] for row in found["losses"]] == [50, 51, 54, 63, 90, 100]
    assert all(row["gap"] == abs(row["first"] - row["second"]) for row in found["losses"])
    assert os.path.isfile(found["rule_page"])
    assert warm.identical(None, "--steps", "49")["message"] == "Identical: 2 runs agree over the first 49 steps."


def test_the_loss_of_a_step_is_its_batches_sum_without_the_scalers_factor(warm):
    source = """
        import torch
        weight = torch.nn.Parameter(torch.ones(1))
        optimizer, scaler = torch.optim.SGD([weight], lr=0.1), torch.amp.GradScaler("cpu")
        for factor in 2, 3:
            scaler.scale(weight * factor).backward()
        scaler.step(optimizer)
    """
    warm.verdict(source, "--save", "trace", "--runs", "1")
    assert '"loss_value":5.0' in (warm.folder / "trace").read_text()


def test_runs_that_differ_only_in_length(warm):
    found = warm.difference(training(built="open('../count', 'a').write('.')", epochs="os.path.getsize('../count')"))
    assert (found["step"], found["stage"]) == (5, "steps")
    assert "takes 4 and run 2 8" in found["why"]


@pytest.mark.parametrize(
    ("parts", "step", "stage"),
    [
        ({"epoch": "model[1].running_mean += random.random()"}, 8, "buffers"),
        ({"epoch": "if epoch: model[1].running_mean += random.random()"}, None, "buffers"),
        ({"epoch": "if epoch: optimizer.state[model[0].bias]['seen'] = torch.tensor(random.random())"}, None, "state"),
    ],
)
def test_what_never_reaches_a_weight_counts_too(warm, parts, step, stage):
    model = "model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))"
    found = warm.difference(training(model=model, **parts))
    assert (found["step"], found["stage"]) == (step, stage)


def test_a_trace_that_the_first_release_saved(warm):
    source = """
        import torch
        weight = torch.nn.Parameter(torch.arange(4.0))
        optimizer = torch.optim.SGD([weight], lr=0.25, momentum={})
        for _ in range(2):
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()
    """
    trace = os.path.join(os.path.dirname(__file__), "version1", "steps.trace")
    assert warm.identical(source.format(0.5), "--against", trace)["steps"] == 2
    assert kind(warm.difference(source.format(0.25), "--against", trace)) == (2, "weights", "change", None)


def test_a_parameter_that_nothing_fills(warm):
    layer = """
class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.scale = nn.Parameter(torch.empty(1024))  # here
    def forward(self, x):
        return super().forward(x) * self.scale.nan_to_num().clamp(-2, 2).mean()
model = Scaled()
"""
    assert warm.difference(training(model=layer))["cause"] == "memory"


def test_the_remedy_for_least_squares_gives_the_right_answer():
    op = {"op": "aten::linalg_lstsq", "backward": None, "strict": False, "site": None}
    remedy = explanations.by_kernel(Difference(("1", "2"), "stdout", "", "", ""), Kernel(op, None, True)).help
    matrix, target = np.random.default_rng(0).normal(size=(8, 4)) * [1, 0, 1, 1], np.arange(8.0)
    found = torch.linalg.lstsq(torch.tensor(matrix), torch.tensor(target), driver=re.search('"(.+)"', remedy)[1])
    np.testing.assert_allclose(found.solution, np.linalg.lstsq(matrix, target)[0], atol=1e-12)


def test_an_op_that_varies_forward(warm):
    forward = "if step > 2:\n            y = shaky(y)  # here\n        " + PARTS["forward"]
    text = warm.run(training(built=SHAKY, forward=forward)).out
    assert text.startswith("Different at step 3: a kernel.\n\n  main.py:")
    assert all(
        each in text
        for each in ("y = shaky(y)", "`lab::shaky`, on this line", "d9mlint rule nondeterministic-op", "loss in run 2")
    )


def test_an_op_that_writes_into_its_argument_in_a_checkpointed_backward_pass(warm):
    built = """
@torch.library.custom_op("lab::noisy_bwd", mutates_args=["into"])
def noisy_bwd(given: torch.Tensor, into: torch.Tensor) -> torch.Tensor:
    into.copy_(given + int.from_bytes(os.urandom(3), "little") / 2**24)
    return given.sum()

class Noisy(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 1)  # here
    backward = staticmethod(lambda context, given: (noisy_bwd(given, into := torch.empty_like(given)), into)[1])

from torch.utils.checkpoint import checkpoint
lstm = nn.LSTM(1, 8)  # Its workspace is never the same twice.
"""
    forward = (
        "h = Noisy.apply(model(x))\n        loss = checkpoint(lambda h: lstm(h)[0].sin(), h, use_reentrant=False).sum()"
    )
    found = warm.difference(training(built=built, forward=forward))
    assert (found["stage"], found["op"], found["phase"]) == ("gradients", "lab::noisy_bwd", "backward")


def test_an_evaluation_that_varies_after_identical_training(warm):
    verdict = warm.verdict(training(built=SHAKY) + "print(shaky(x).sum().item())")
    assert kind(verdict["difference"]) == (None, "stdout", "kernel", "nondeterministic-op")


@pytest.mark.skipif(os.cpu_count() < 2, reason="the race needs two cores")
def test_the_backward_pass_of_indexing_on_two_threads(warm):
    verdicts = (warm.verdict(INDEXING.format(remedy=""), "--runs", "4") for _ in range(4))
    found = next(each["difference"] for each in verdicts if each["difference"] and each["difference"]["op"])
    assert (found["cause"], found["phase"], found["location"]["row"]) == ("kernel", "backward", 10)
    assert "index_put" in found["op"]
    warm.identical(INDEXING.format(remedy="import d9m; d9m.enable()"))


def test_a_resume(warm):
    source = training(
        built="path = sys.argv[1] + '/last.pt'\nif os.path.exists(path):\n"
        "    model.load_state_dict(torch.load(path))  # here",
        epoch="torch.save({**model.state_dict()}, path)",
    )
    found = warm.difference(source, command=("main.py", "."))
    assert (found["cause"], found["file"]) == ("resume", "last.pt")
    assert "after step 8" in found["why"]
    assert "file" in warm.identical(None, "--output", "{run}/last.pt", command=("main.py", "{run}"))["compared"]


def test_a_saved_trace_finds_the_step_that_a_change_reaches(warm):
    assert warm.verdict(training(), "--save", "trace", "--runs", "1")["verdict"] == "recorded"
    assert warm.identical(None, "--against", "trace")["machine"] == {}
    changed = training(built="torch.set_num_threads(2)", epoch="optimizer.param_groups[0]['lr'] /= 2")
    verdict = warm.verdict(changed, "--against", "trace")
    assert kind(verdict["difference"]) == (5, "weights", "change", None)
    assert verdict["machine"] == {"torch threads": {"saved": "1", "here": "2"}}


def test_recording_changes_no_result_and_its_memory_does_not_grow(warm):
    measure = (
        "if epoch in (99, 199): import gc; gc.collect(); print(sys.getallocatedblocks(), file=open('blocks', 'a'))"
    )
    source = training(epochs=200, epoch=measure) + "torch.save(model.state_dict(), 'weights')\n"
    assert warm.verdict(source, "--save", "trace", "--runs", "1")["steps"] == 800
    before, after = map(int, (warm.folder / "blocks").read_text().split())
    assert after - before < 150  # Over 400 steps.
    threads = torch.get_num_threads()
    with torch.random.fork_rng([]):
        exec(training(epochs=200, epoch=""), unrecorded := {})
    torch.set_num_threads(threads)
    torch.testing.assert_close(unrecorded["model"].state_dict(), torch.load(warm.folder / "weights"), rtol=0, atol=0)


def test_a_renamed_private_name_is_said_and_gives_no_false_pass(warm, monkeypatch):
    statuses = warm.survives_renames(training(), monkeypatch)
    assert (statuses["_next_index"], statuses["_engine_run_backward"], statuses["_dispatch_keys"]) == (0, 0, 2)


def test_a_replay_says_what_it_could_not_follow(warm, monkeypatch):
    monkeypatch.setenv("RENAMED", "torch._C._current_autograd_node")
    verdict = warm.verdict(training(seed=""))
    assert verdict["difference"]["rule"] == "unseeded-rng"
    assert any("cannot follow PyTorch's ops" in note for note in verdict["notes"])


def test_a_compiled_model(warm):
    built = "model = torch.compile(model, backend='eager', fullgraph=True)"
    found = warm.difference(training(built=built, augment="x = x + random.random()  # here"))
    assert kind(found) == (1, "batch", "augmentation", "unseeded-rng")


LIGHTNING = """
import random
import lightning as L
import torch
from torch.utils.data import DataLoader

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, x):
        if self.global_step == 2:
            x = x * random.random()  # here
        self.log("loss", loss := self.layer(x).square().mean(), prog_bar=True)
        return loss
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

{seed}(0)
logger = L.pytorch.loggers.CSVLogger(".")
trainer = L.Trainer(max_epochs=2, accelerator="cpu", accumulate_grad_batches=2, logger=logger)
trainer.fit(Model(), DataLoader(torch.randn(32, 4), 4, shuffle=True))
"""


def test_lightning(warm):
    verdict = warm.identical(LIGHTNING.format(seed="L.seed_everything"))
    assert (verdict["steps"], verdict["runs"]) == (8, 2) and "file" in verdict["compared"]
    assert os.listdir(warm.folder / "lightning_logs") == ["version_0"]
    found = warm.difference(LIGHTNING.format(seed="torch.manual_seed"))
    assert (found["step"], found["cause"], found["rule"]) == (3, "random-draw", "unseeded-rng")


def test_torchrun_names_the_rank_that_parts_first(warm, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    parts = {
        "built": "torch.distributed.init_process_group('gloo')\nmodel = nn.parallel.DistributedDataParallel(model)",
        "epoch": "torch.distributed.barrier()",
    }
    fault = "if step == 3 and os.environ['RANK'] == '1':\n            x = x + random.random()  # here\n        "
    command = (
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
        *("--local-addr=127.0.0.1", "--start-method=fork", "--run-path", "main.py"),
    )
    found = warm.difference(training(**parts, forward=fault + PARTS["forward"]), command=command)
    assert (found["step"], found["rank"], found["cause"]) == (3, 1, "random-draw")
    verdict = warm.identical(None, "--steps", "2", command=command)
    assert verdict["message"] == "Identical: 2 runs agree over the first 2 steps on 2 ranks."


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("line", "op", "phase"),
    [
        ("y = torch.zeros_like(x).flatten().index_add(0, index, x.flatten())", "index_add", "forward"),
        ("y = F.interpolate(x, scale_factor=4, mode='bilinear')", "upsample_bilinear2d_backward", "backward"),
        ("y = F.scaled_dot_product_attention(x, x, x, is_causal=True)", "attention_backward", "backward"),
    ],
)
def test_cuda_kernels(project, line, op, phase):
    found = project.difference(f"""
        import torch, torch.nn.functional as F
        torch.manual_seed(0)
        x = torch.nn.Parameter(torch.randn(2, 4, 2048, 64, device="cuda"))
        index = torch.randint(100, (x.numel(),), device="cuda")
        optimizer = torch.optim.SGD([x], lr=1e-4)
        for _ in range(5):
            optimizer.zero_grad()
            {line}  # here
            y.sin().sum().backward()
            optimizer.step()
    """)
    assert (found["cause"], found["phase"]) == ("kernel", phase)
    assert op in found["op"]
