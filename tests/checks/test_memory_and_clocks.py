"""Memory that nothing filled, and work that a clock ends. Each beside near misses that must stay quiet."""

import pytest
from harness import assert_findings, cases, fix, output, write

HEAD = "import time, torch\nimport numpy as np\nfrom torch import nn\ntorch.manual_seed(0)\nnp.random.seed(0)\n"
LAYER = """
class Gate(nn.Module):
    def __init__(self, width, biased=True):
        super().__init__()
        if biased:
            self.shift = nn.Parameter(torch.FloatTensor(1, width).cpu())MARK
        else:
            self.shift = None
        START
    def reset_parameters(self):
        FILL
    def forward(self, x):
        return x if self.shift is None else x + self.shift.unsqueeze(0)
model = Gate(int(input()))
AFTER
model(torch.ones(2)).sum().backward()
"""
MEMORY = """
--- a histogram
def count(labels):
    table = np.empty((3, 3), dtype=int)  # finding: uninitialised-memory
    for row, column in labels:
        table[row, column] += 1
    return table
print(count([]))
--- a helper returns the buffer
def blank(like):
    return like.new_empty(like.shape)  # finding: uninitialised-memory
total = blank(torch.ones(3))
total = total + 1
print(total)
--- a running mean in a buffer
class Norm(nn.Module):
    def __init__(self):
        self.register_buffer("centre", torch.empty(4))  # finding: uninitialised-memory
    def forward(self, x):
        return x - self.centre
print(Norm()(torch.ones(4)))
--- a token that is joined to the input
class Embed(nn.Module):
    def __init__(self, width):
        self.token = nn.Parameter(torch.Tensor(1, 1, width))  # finding: uninitialised-memory
        self.offset = nn.Parameter(torch.empty(width))  # finding: uninitialised-memory
        self.scale = nn.Parameter(torch.empty(2, width))
        self.scale.narrow(0, 0, 2).data.fill_(1)
    def forward(self, x):
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1)
        return nn.functional.group_norm(x, 1, self.scale[0], bias=self.offset)
print(Embed(4)(torch.ones(1, 2, 4)))
--- ways to fill one
import zoo
a, b = np.empty(3), torch.empty(3)
c = torch.empty(3).uniform_() * 2
d = np.empty_like(a)
np.add(1, np.ones(3), out=d)
e = torch.empty(3)
torch.distributed.broadcast(e, 0)
f = np.empty((3, 2))
for row in f:
    row[:] = 1
g = np.empty(3)
zoo.read_into(g[1:])
print(c, d + 1, e * 2, f.sum(), g.sum())
--- each row is made from the one before
path = np.empty(9)
for step in range(9):
    if step:
        last = path[step - 1] * 2
    path[step] = step
print(path.sum())
--- a function fills it
cache = np.empty(9)
def load():
    cache[:] = 1
load()
print(cache.sum())
--- no cells, objects, or a copy
rows = np.empty((0, 3))
names = np.empty(3, dtype=object)
print(rows + 1, names == "a", torch.Tensor([1, 2]) * 2, torch.Tensor(np.ones(2)) * 2)
--- a logarithm of the positive cells
def entropy(p):
    return -(p * np.log2(p, where=p > 0)).sum()  # finding: uninitialised-memory
print(entropy(np.ones(3)))
--- the other cells are set or left out
p = np.ones(3)
seen = p > 0
logs = np.log(p, where=seen)
logs[~seen] = 0
print(logs.sum(), np.sqrt(p, where=seen)[seen], np.divide(1, p, p, where=seen), np.sum(p, where=seen))
"""
CLOCKS = """
--- a break in a training loop
from datetime import datetime, timedelta
end, net = datetime.now() + timedelta(hours=1), nn.Linear(1, 1)
for step in range(10**9):
    net(torch.ones(1)).backward()
    if step > 9 and datetime.now() >= end:  # finding: time-budget
        break
--- a search that asks a timer
import zoo
class Timer:
    def __init__(self):
        self.start = time.perf_counter()
    def is_over(self):
        if time.perf_counter() - self.start > 5:
            return True
        return False
timer, best = Timer(), 0
while not timer.is_over():  # finding: time-budget
    score = zoo.attempt()
    if score > best:
        best = score
print(best)
--- the time is read at the end of a pass
start, spent, x = time.time(), 0, np.ones(3)
while spent < 2:  # finding: time-budget
    x = x * 0.9
    spent = time.time() - start
print(x)
--- a flag
start, done, wins = time.time(), False, []
while not done:  # finding: time-budget
    wins.append(np.random.rand())
    if time.time() - start > 1:
        done = True
print(wins)
--- a callback
import keras
class Limit(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        if time.time() > self.end:  # finding: time-budget
            self.model.stop_training = True
keras.Sequential().fit([], callbacks=[Limit()])
--- a study with a timeout
import optuna
study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
study.optimize(abs, timeout=600)  # finding: time-budget
study.optimize(abs, 10)
--- a limit that is off by default
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--hours", type=float)
args, start, net = parser.parse_args(), time.time(), nn.Linear(1, 1)
end = start + 3600 * (args.hours or 0)
for step in range(9):
    net(torch.ones(1)).backward()
    if args.hours is not None and time.time() > end:
        break
    if args.hours:
        if time.time() > end:
            break
--- a parameter that is off by default
import zoo
def learn(net, seconds=0):
    start = time.time()
    while True:
        net(torch.ones(1)).backward()
        if seconds and time.time() - start > seconds:
            break
learn(nn.Linear(1, 1), **zoo.options())
--- steps in a second
start, steps = time.time(), 0
while time.time() - start < 1:
    np.linalg.inv(np.random.rand(9, 9))
    steps += 1
print((time.time() - start) / 1000)
--- a retry with jitter
import zoo
start = time.time()
while time.time() - start < 30:
    if zoo.is_up():
        break
    time.sleep(np.random.rand())
"""


@pytest.mark.parametrize("program", **cases(MEMORY + CLOCKS))
def test_findings(tmp_path, program):
    assert_findings(tmp_path, HEAD + program)


@pytest.mark.parametrize(
    ("start", "fill", "after", "is_found"),
    [
        ("self.reset_parameters()", "self.shift.data.uniform_()", "", False),
        ("pass", "self.shift.data.uniform_()", "", True),
        ("self.reset_parameters()", "pass", "", True),
        ("pass", "pass", "for p in model.parameters():\n    nn.init.normal_(p)", False),
        ("pass", "pass", "for p in model.parameters():\n    p.requires_grad_()", True),
        ("pass", "pass", "model.apply(lambda m: nn.init.ones_(m.shift))", False),
        ("pass", "pass", "model.load_state_dict(torch.load('a.pt'))", False),
    ],
)
def test_a_parameter_that_something_may_fill(tmp_path, start, fill, after, is_found):
    program = LAYER.replace("START", start).replace("FILL", fill).replace("AFTER", after)
    assert_findings(tmp_path, HEAD + program.replace("MARK", "  # finding: uninitialised-memory" * is_found))


def test_the_skipped_cells_become_zeros_of_the_same_type(tmp_path):
    program = """import numpy as np
counts = np.arange(3, dtype="float32")
np.full(3, 7, "float32")
shares = np.divide(1, counts, where=counts > 0)
print(shares.tolist(), shares.dtype)
"""
    write(tmp_path, program)
    fix(tmp_path)
    assert output(tmp_path) == "[0.0, 1.0, 0.5] float32\n"
