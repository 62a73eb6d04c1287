"""What could not be seen is said, and training through it must be seen to be seeded."""

import json

import pytest
from harness import assert_findings, cases, d9mlint, findings, fix, write

UNSEEN = "import numpy as np, noise\nnp.random.seed(0)\nprint(noise.perlin(np.random.rand()))\n"

STRICT = """
--- a library with no table, once for each file
import noise
print(noise.perlin(1))  # finding: unchecked
print(noise.simplex(1))
--- loggers, progress bars and plotting
import matplotlib.pyplot as plt, wandb, house
from tqdm import tqdm
run = wandb.init(config={"seed": 1})
writer = house.MetricWriter("runs")
for step in tqdm(range(3)):
    house.log_metrics({"step": step})
    plt.plot([step])
--- a logger does not pass for seeding
import random, wandb, tracker
wandb.init(seed=0)
tracker.log_run(seed=0)
print(random.random())  # finding: unseeded-rng
--- unread code that may have seeded
import random, cluster
cluster.setup(seed=0)  # finding: unchecked
print(random.random())
--- a seed from an unread source
import pickle, numpy as np
state = pickle.load(open("state", "rb"))
np.random.seed(state["seed"])  # finding: unchecked
print(np.random.rand())
--- settings in INI
import configparser, random
settings = configparser.ConfigParser()  # finding: unchecked
settings.read("a.ini")
random.seed(int(settings["run"]["seed"]))
print(random.random())
--- settings in gin
import gin, random
@gin.configurable
def run(seed=0):
    random.seed(seed)
    print(random.random())
gin.parse_config_file("a.gin")  # finding: unchecked
run()
--- a set of unknown items that is shuffled
import random, pandas as pd
ids = list(set(pd.read_csv("a.csv")["patient"]))  # finding: unchecked
random.Random(0).shuffle(ids)
print(ids)
--- a set of unknown items that a library splits
import pandas as pd
from sklearn.model_selection import train_test_split
print(train_test_split(list(set(pd.read_csv("a.csv")["patient"])), random_state=0))  # finding: unchecked
--- a set of unknown items that is cut
import pandas as pd
ids = list(set(pd.read_csv("a.csv")["patient"]))  # finding: unchecked
print(ids[:80])
--- a set of unknown items that is sorted first, and one of numbers
import random, pandas as pd
column = pd.read_csv("a.csv")["patient"]
print(random.Random(0).sample(sorted(set(column)), 3), list({int(each) for each in column})[:3])
--- an unread seed with no draw that depends on it
import pickle, numpy as np
np.random.seed(pickle.load(open("state", "rb"))["seed"])
--- a test of a seed that cannot be decided
import pickle, torch
state = pickle.load(open("state", "rb"))
if state["seed"] is not None:
    torch.manual_seed(int(state["seed"]))  # finding: unchecked
print(torch.rand(1))
--- an unread option whose default draws
import pickle
from sklearn.model_selection import train_test_split
options = pickle.load(open("options", "rb"))
print(train_test_split([1, 2], shuffle=options["shuffle"]))  # finding: unseeded-rng
--- an unread option whose default does not
import pickle
from torch.utils.data import DataLoader
options = pickle.load(open("options", "rb"))
print(list(DataLoader([1, 2], shuffle=options["shuffle"])))  # finding: unchecked
--- an unread switch
import pickle, torch
torch.use_deterministic_algorithms(pickle.load(open("options", "rb"))["exact"])  # finding: unchecked
x = torch.ones(9, device="cuda")
print(x.index_add(0, rows, x))
--- unknown keywords are no switch
import pickle, torch, lightning as L
L.Trainer(**pickle.load(open("options", "rb")))
x = torch.ones(9, device="cuda")
print(x.index_add(0, rows, x))  # finding: determinism-off
--- a class that is picked by an unread name
import importlib, sys
print(getattr(importlib.import_module(input()), input())())  # finding: unchecked
--- a library's function that is picked by an unread name
import numpy as np
print(getattr(np.random, input())())  # finding: unchecked
--- the same in a program that seeds
import numpy as np
np.random.seed(0)
print(getattr(np.random, input())())
--- a method that draws, on an object that was not traced
import pickle, random
class Policy:
    def act(self):
        return random.random()
print(pickle.load(open("policy", "rb")).act())  # finding: unchecked
--- all of a library with no table
from noise import *  # finding: unchecked
print(perlin(1))
--- a module that the project lacks
from pkg.generated import sample
print(sample())  # finding: unchecked
# file: pkg/__init__.py
--- a library that has no entry point
# file: pkg/__init__.py
import noise
def sample():
    return noise.perlin(1)
--- a suppressed place
import noise
print(noise.perlin(1))  # d9mlint: ignore[unchecked]
print(noise.simplex(1))  # finding: unchecked
--- a table with no rows
import noise
print(noise.perlin(1))
# file: noise.toml
library = "noise"
modules = ["noise"]
# file: pyproject.toml
tool.d9mlint.extend-libraries = ["noise.toml"]
"""

TRAINING = """\
import torch, zoo
{start}
net = zoo.build().to({device!r})
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
net(torch.ones(2)).sum().backward()
"""

BURDEN = """
--- an unseen trainer
import agents
agents.Agent("CartPole").learn(100)  # finding: unseeded-rng
--- one that is given a seed
import agents
agents.Agent("CartPole", seed=1).learn(100)
--- a model that is only put into training mode
import zoo
model = zoo.Net()
model.train()
--- a fit that has one solution
import statsmodels.api as sm
print(sm.OLS([1, 2], [1, 2]).fit().params)
--- an unseen library that does not train
import noise
print(noise.perlin(1))
--- a program that is seen whole and draws nothing
import torch
w = torch.zeros(3, requires_grad=True, device="cuda")
(w - 1).square().sum().backward()
print(w.grad)
--- a seen model beside an unseen metric
import torch, scoring
torch.manual_seed(0)
net = torch.nn.Linear(2, 1).cuda()
net(torch.ones(2)).backward()
print(scoring.score(net.weight))
--- an unseen layer in a seen model
import torch, layers
torch.manual_seed(0)
class Net(torch.nn.Module):
    def __init__(self):
        self.head, self.body = torch.nn.Linear(2, 1), layers.Mixer()
    def forward(self, x):
        return self.head(self.body(x))
Net().cuda()(torch.ones(2)).backward()  # finding: determinism-off
"""


@pytest.mark.parametrize("text", **cases(STRICT))
def test_strict(tmp_path, text):
    expected = write(tmp_path, text)
    assert findings(tmp_path, "--strict") == expected
    assert findings(tmp_path) == [finding for finding in expected if finding[2] != "unchecked"]


@pytest.mark.parametrize("text", **cases(BURDEN))
def test_burden(tmp_path, text):
    assert_findings(tmp_path, text)


@pytest.mark.parametrize(
    ("start", "device", "expected"),
    [
        ("", "cpu", [(5, "unseeded-rng")]),
        ("import random; random.seed(0)", "cpu", [(5, "unseeded-rng")]),
        ("torch.manual_seed(0)", "cpu", []),
        ("torch.manual_seed(0)", "cuda", [(5, "determinism-off")]),
        ("torch.manual_seed(0); torch.use_deterministic_algorithms(True)", "cuda", []),
        ("import d9m; d9m.enable(seed=0); torch.backends.cudnn.benchmark = True", "cuda", [(2, "determinism-off")]),
    ],
)
def test_training_an_unseen_model(tmp_path, start, device, expected):
    write(tmp_path, TRAINING.format(start=start, device=device))
    assert [finding[1:] for finding in findings(tmp_path)] == expected


def test_after_the_fix_the_doubt_is_still_told(tmp_path):
    write(tmp_path, TRAINING.format(start="", device="cpu"))
    assert any("torch.manual_seed(" in line for line in fix(tmp_path))
    assert "unchecked: libraries with no table: `zoo`" in d9mlint(tmp_path).out


def test_the_summary_is_the_same_from_the_cache(tmp_path):
    write(tmp_path, UNSEEN)
    summary = (
        "No problem found in what could be checked.\n"
        "unchecked: libraries with no table: `noise` (main.py:3)\n"
        "Run `d9mlint verify -- python main.py` to see whether runs repeat. `--strict` lists each place.\n"
    )
    assert d9mlint(tmp_path) == d9mlint(tmp_path) == d9mlint(tmp_path, "--select", "late-seed") == (0, summary, "")
    assert d9mlint(tmp_path, "--ignore", "unchecked").out == "No nondeterminism found.\n"


def test_a_line_names_only_its_first_few(tmp_path):
    write(tmp_path, "".join(f"import lib{n}\nprint(lib{n}.f())\n" for n in range(5)))
    assert "`lib2` (main.py:6) and 2 more\n" in d9mlint(tmp_path).out


def test_the_formats_for_programs(tmp_path):
    write(tmp_path, UNSEEN)
    assert d9mlint(tmp_path, "--output-format", "json") == (0, "[]\n", "")
    assert d9mlint(tmp_path, "--output-format", "github").out.startswith("::notice title=d9mlint (unchecked),file=")
    (run,) = json.loads(d9mlint(tmp_path, "--output-format", "sarif").out)["runs"]
    (note,) = run["invocations"][0]["toolExecutionNotifications"]
    assert (run["results"], run["invocations"][0]["executionSuccessful"]) == ([], True)
    assert note["locations"][0]["physicalLocation"]["region"]["startLine"] == 3


def test_the_setting_and_a_baseline(tmp_path):
    write(tmp_path, f"{UNSEEN}# file: pyproject.toml\ntool.d9mlint.strict = true\n")
    assert findings(tmp_path) == [("main.py", 3, "unchecked")]
    d9mlint(tmp_path, "--baseline", "known.json", "--write-baseline")
    assert findings(tmp_path, "--baseline", "known.json") == []
    write(tmp_path, "# file: pyproject.toml\n")
    assert "gone" not in d9mlint(tmp_path, "--baseline", "known.json").out
