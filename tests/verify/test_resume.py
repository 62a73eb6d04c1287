"""`--resume-at`."""

import pytest

WARM = ("torch", "torch._dynamo", "torch.distributed.run", "lightning")
LOOP = """
import os, sys
import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
loader = DataLoader(torch.randn(16, 4), 4, shuffle={shuffle})
trained = model
{distribute}
step = 0
if {resumes}:
    saved = torch.load("last.pt")
    step = saved["step"]
    for name, load in [
        ("weights", model.load_state_dict), ("optimizer", optimizer.load_state_dict), ("generator", torch.set_rng_state)
    ]:
        if name != {lacks!r}:
            load(saved[name])
    if {lacks!r} == "buffers":
        model[1].reset_running_stats()
start = step if {lacks!r} == "learning-rate" else 0
while step < 12:
    for x in loader:
        optimizer.param_groups[0]["lr"] = 0.01 / (step - start + 1)
        optimizer.zero_grad()
        trained(x).square().mean().backward()
        optimizer.step()
        step += 1
        if step % {every} == 0 and os.environ.get("RANK", "0") == "0":
            state = dict(weights=model.state_dict(), optimizer=optimizer.state_dict(), generator=torch.get_rng_state())
            torch.save(state | dict(step=step), "last.pt")  # here
"""


def loop(lacks="", every=4, shuffle=True, resumes='os.path.exists("last.pt")', distribute=""):
    return LOOP.format(**locals())


def test_an_exact_resume_passes_from_the_last_checkpoint(warm):
    verdict = warm.identical(loop(), "--resume-at", "6")
    assert verdict["message"] == "Identical: a run resumed after step 4 agrees with an unbroken one over 12 steps."


@pytest.mark.parametrize("lacks", ["optimizer", "learning-rate", "generator", "buffers"])
def test_what_the_checkpoint_lacks_is_named_with_the_line_that_saves_it(warm, lacks):
    found = warm.difference(loop(lacks), "--resume-at", "4")
    assert (found["cause"], found["lacks"], found["step"], found["file"]) == ("checkpoint", [lacks], 5, "last.pt")


def test_a_checkpoint_that_is_moved_into_place_has_the_line_that_saves_it(warm):
    source = loop("optimizer").replace(
        '"last.pt")  # here', '"new.pt")  # here\n            os.replace("new.pt", "last.pt")'
    )
    assert warm.difference(source, "--resume-at", "4")["file"] == "last.pt"


def test_a_checkpoint_in_mid_epoch_lacks_the_place_in_the_data(warm):
    assert warm.difference(loop(every=3, shuffle=False), "--resume-at", "3")["lacks"] == ["data"]


ACCUMULATING = """
import os, torch
torch.manual_seed(0)
model, data = torch.nn.Linear(4, 1), torch.randn(16, 2, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
scaler = torch.amp.GradScaler("cpu", 100.0, growth_factor=1.7, growth_interval=1)
start = 0
if os.path.exists("last.pt"):
    start, weights, scale, gradients = torch.load("last.pt")
    model.load_state_dict(weights)
    if {lacks!r} != "scaler":
        scaler.load_state_dict(scale)
    if {lacks!r} != "gradients":
        model.weight.grad, model.bias.grad = gradients
    if {lacks!r} == "own-generator":
        data = torch.randn(16, 2, 4, generator=torch.Generator())
for at in range(start, 16):
    scaler.scale(model(data[at]).square().mean()).backward()
    if at % 2:
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    if at == 4:
        torch.save([5, model.state_dict(), scaler.state_dict(), [model.weight.grad, model.bias.grad]], "last.pt")
"""


@pytest.mark.parametrize("lacks", ["scaler", "gradients", "own-generator"])
def test_a_checkpoint_between_two_steps_of_a_scaled_loss(warm, lacks):
    assert warm.difference(ACCUMULATING.format(lacks=lacks), "--resume-at", "3")["lacks"] == [lacks]


def test_an_average_that_the_checkpoint_lacks_shows_in_what_is_saved(warm):
    source = loop().replace("  # here", "").replace("\nstep = 0", "\nstep, average = 0, 0")
    source += "        average = 0.9 * average + 0.1 * model[0].weight.detach()\n"
    source += "torch.save([average, torch.tensor(list(os.urandom(8)), dtype=torch.uint8)], 'average.pt')  # here\n"
    found = warm.difference(source, "--resume-at", "4")
    assert (found["cause"], found["stage"], found["file"]) == ("checkpoint", "file", "average.pt")
    warm.identical(source.replace("0.9 * average + ", ""), "--resume-at", "4")


@pytest.mark.parametrize(
    ("report", "stage"),
    [("print('train loss 1, dev loss', {})", "stdout"), ("open('score.txt', 'w').write(str({}))", "file")],
)
def test_an_average_that_the_checkpoint_lacks_shows_in_what_is_reported(warm, report, stage):
    source = loop().replace("\nstep = 0", "\nstep, average = 0, 0")
    source += "        average = 0.9 * average + 0.1 * model[0].weight.sum().item()\n" + report.format("average")
    found = warm.difference(source, "--resume-at", "4")
    assert (found["cause"], found["stage"]) == ("checkpoint", stage)
    warm.identical(source.replace("0.9 * average + ", ""), "--resume-at", "4")


def test_a_resumed_run_may_log_otherwise(warm):
    source = loop().replace("while step", "first = step\nprint('from step', first)\nwhile step")
    source += "        open('log.txt', 'w').write(str(step - first))\n"
    source += "print('  train_loss =', 1 / (step - first))\nprint('ticket', int.from_bytes(os.urandom(16), 'big'))\n"
    source += "print({'start_epoch': first, 'score': 1})\n"
    source += "os.mkdir(f'exp{first}')\nprint(f'saved to exp{first}')\n"
    verdict = warm.identical(source, "--resume-at", "4")
    assert "between unbroken runs too: `ticket " in verdict["notes"][0]


def test_a_run_that_does_not_resume_is_no_pass(warm):
    source = loop(resumes='"--resume" in sys.argv')
    assert "began from the initial weights" in warm.verdict(source, "--resume-at", "4")["message"]
    assert not (warm.folder / "last.pt").exists()
    assert warm.identical(None, "--resume-at", "4", "--resume-with", "--resume")["resumed_from"] == 4
    assert "no checkpoint was seen by step 2" in warm.verdict(None, "--resume-at", "2")["message"]
    assert "takes only 12 steps" in warm.run(None, "--resume-at", "12").err


def test_an_older_checkpoint_is_not_taken_for_a_fault(warm):
    source = loop(resumes='"--resume" in sys.argv').replace('load("last.pt")', 'load("old.pt")')
    warm.identical(source)
    (warm.folder / "last.pt").rename(warm.folder / "old.pt")
    assert "a later step" in warm.verdict(None, "--resume-at", "4", "--resume-with", "--resume")["message"]


def test_under_torchrun_each_rank_needs_its_own_generator_back(warm, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distribute = (
        "torch.distributed.init_process_group('gloo')\ntrained = torch.nn.parallel.DistributedDataParallel(model)\n"
        "torch.manual_seed(int(os.environ['RANK']))"
    )
    command = (
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"),
        *("--local-addr=127.0.0.1", "--start-method=fork", "--run-path", "main.py"),
    )
    found = warm.difference(loop(distribute=distribute), "--resume-at", "4", command=command)
    assert (found["rank"], found["lacks"]) == (1, ["generator"])
    distribute = distribute.replace("torch.manual_seed(", "own = torch.Generator().manual_seed(")
    source = loop(distribute=distribute).replace("trained(x)", "trained(x + torch.rand(4, generator=own))")
    source = source.replace("torch.get_rng_state()", "(torch.get_rng_state(), own.get_state())")
    source = source.replace("torch.set_rng_state", "lambda it: (torch.set_rng_state(it[0]), own.set_state(it[1]))")
    found = warm.difference(source, "--resume-at", "4", command=command)
    assert (found["rank"], found["lacks"]) == (1, ["own-generator"])


def test_lightnings_own_checkpoint(warm):
    source = """
        import sys
        import d9m, lightning as L, torch

        class Model(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(4, 1))
            def training_step(self, x):
                return self.layers(x).square().mean()
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        L.seed_everything(0)
        callbacks = [L.pytorch.callbacks.ModelCheckpoint(sys.argv[1], save_last=True), {}]
        trainer = L.Trainer(max_epochs=3, accelerator="cpu", logger=False, callbacks=callbacks)
        loader = torch.utils.data.DataLoader(torch.randn(8, 4), 4, shuffle=True)
        trainer.fit(Model(), loader, ckpt_path=(sys.argv[2:] or [None])[0])  # here
    """
    options, command = ("--resume-at", "2", "--resume-with", "{run}/last.ckpt"), ("main.py", "{run}")
    found = warm.difference(source.format(""), *options, command=command)
    assert found["lacks"] == ["generator"] and "lightning_callback()" in found["help"]
    warm.identical(source.format("d9m.Seeder(0).lightning_callback()"), *options, command=command)
