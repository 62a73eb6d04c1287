"""What is seeded where: through calls, imports, classes, branches and launchers."""

import textwrap

import pytest
from harness import assert_findings, cases

QUIET = """
--- seeded through a re-exported helper
from tools import start
import numpy as np
start(3)
print(np.random.rand())
# file: tools/__init__.py
from .seeds import start
# file: tools/seeds.py
from numpy import random as r
def start(value):
    r.seed(value)
--- seeded as a module is imported
import settings, random
print(random.random())
# file: settings.py
import random
random.seed(1)
--- seeded by a decorator
import functools, random
def repeatable(function):
    @functools.wraps(function)
    def wrapper():
        random.seed(1)
        return function()
    return wrapper
@repeatable
def run():
    print(random.random())
run()
--- seeded by a base class
import random
class Base:
    def __init__(self):
        random.seed(1)
class Search(Base):
    def __init__(self):
        super().__init__()
        self.best = random.random()
print(Search().best)
--- seeded in a loop over the seed functions
import random, numpy as np
for seed in (random.seed, np.random.seed):
    seed(0)
print(random.random(), np.random.rand())
--- seeded on both paths
import random, sys
if sys.argv[1:]:
    random.seed(1)
else:
    random.seed(2)
print(random.random())
--- seeded under the same condition as the draw
import random, sys
augment = len(sys.argv) > 1
if augment:
    random.seed(1)
if augment:
    print(random.random())
--- the other path exits
import random, sys
if len(sys.argv) > 1:
    random.seed(1)
else:
    sys.exit("no data")
print(random.random())
--- seeded if the library is installed
try:
    import numpy as np
except ImportError:
    np = None
if np is not None:
    np.random.seed(0)
print(np.random.rand())
--- the seed comes from a file
import json, random
config = json.load(open("config.json"))
if config.get("seed") is not None:
    random.seed(config["seed"])
print(random.random())
--- a file overrides the default
import json, random
config = {"seed": None}
config.update(json.load(open("config.json")))
random.seed(config["seed"])
print(random.random())
--- a library that we do not know sounds like seeding
import random
from monai.utils import set_determinism
set_determinism(0)
print(random.random())
--- the project's own module named random
from net import random
print(random.uniform(0, 1))
# file: net/__init__.py
# file: net/random.py
def uniform(low, high):
    return low
--- a parameter shadows the module
import random
def pick(random):
    return random.choice([1, 2])
print(pick(random.Random(1)))
--- a generator function runs only when iterated
import random
def batches():
    yield random.random()
stream = batches()
random.seed(0)
print(list(stream))
--- a callback is registered before the seed
import atexit, random
atexit.register(lambda: print(random.random()))
random.seed(0)
--- a function that nobody calls
import numpy as np
def preview():
    return np.random.default_rng().random(), np.random.rand()
print(1)
--- a library with no entry point
import numpy as np
def augment(image, rng=None):
    if rng is None:
        rng = np.random.default_rng()
    return image + rng.random() + np.random.rand()
--- a parser that calls its base class by name
import argparse
class Parser(argparse.ArgumentParser):
    def add(self, flag):
        argparse.ArgumentParser.add_argument(self, flag)
Parser().add("--seed")
--- a layer's class is passed, not called
import torch
torch.serialization.add_safe_globals([torch.nn.Conv2d])
print(torch.load("model.pt"))
--- a test suite
# file: test_model.py
import random, unittest
print(random.random())
--- ids and scratch names
import logging, os, random, string
run_id = "".join(random.choices(string.ascii_lowercase, k=8))
os.makedirs(f"out-{random.randrange(1000)}")
logging.info("starting %s", run_id)
--- a smoke test prints shapes
import torch
print(torch.nn.Linear(3, 2)(torch.randn(1, 3)).shape)
--- an estimator is made before the seed and fitted after it
import numpy as np
from sklearn.ensemble import RandomForestRegressor
from sklearn.pipeline import make_pipeline
model = make_pipeline(RandomForestRegressor())
np.random.seed(0)
model.fit([[0]], [0])
--- an estimator gets its seed later
from sklearn.ensemble import AdaBoostRegressor, RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor
RandomForestRegressor().set_params(random_state=0).fit([[0]], [0])
AdaBoostRegressor(DecisionTreeRegressor(), random_state=0).fit([[0]], [0])
--- under the guard
import d9m, random, torch
with d9m.guard(seed=0):
    print(random.random())
    torch.nn.Conv2d(1, 1, 1).cuda()(torch.rand(1, 1, 2, 2)).sum().backward()
--- a click group seeds for its commands
import click, random
@click.group()
@click.option("--seed", default=1)
def cli(seed):
    random.seed(seed)
@cli.command()
def train():
    print(random.random())
cli()
--- a probe that feeds an assertion, a shape or a warm-up
import gymnasium as gym, numpy as np, torch
def double(x):
    return 2 * x
point = np.random.rand(3)
assert np.allclose(double(point), point + point)
noise = torch.rand(2, 2)
torch.mm(noise, noise)
observation, _ = gym.make("CartPole-v1").reset()
print(observation.shape[0])
--- objects that are given their generator afterwards
import numpy as np, optuna, scipy.stats
study = optuna.create_study()
study.sampler = optuna.samplers.RandomSampler(seed=1)
noise = scipy.stats.t(df=4)
noise.random_state = np.random.default_rng(0)
print(study.ask(), noise.rvs())
--- a search that seeds its estimator
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GridSearchCV
GridSearchCV(RandomForestClassifier(), {"random_state": [0]}).fit([[0]], [0])
--- recursion and an import cycle
import left, random
random.seed(0)
print(left.down(3))
# file: left.py
import right
def down(n):
    return right.up(n - 1) if n else 0
# file: right.py
import left, random
def up(n):
    return left.down(n) + random.random()
"""

REPORTED = """
--- one finding per stream and entry point
import work
work.step()
work.step()
# file: other.py
import random, work
random.seed(0)
work.step()
# file: work.py
import random
import numpy as np
def step():
    print(random.random(), random.random())  # finding: unseeded-rng
    print(np.random.rand())  # finding: unseeded-rng, unseeded-rng
--- seeded on one path only
import random, sys
def prepare():
    if len(sys.argv) > 1:
        return
    random.seed(1)
prepare()
print(random.random())  # finding: unseeded-rng
--- the base case of a recursion
import random
def product(n):
    if n == 0:
        return random.random()  # finding: unseeded-rng
    return n * product(n - 1)
print(product(3))
--- an assertion is not all that a draw feeds
import numpy as np
weights = np.zeros(1)
def step(batch):
    weights[:] += batch
    return 1
count = step(np.random.rand())  # finding: unseeded-rng
assert count
print(weights)
--- the seed shares a try block with an optional import
import random
try:
    import cupy
    random.seed(0)
except ImportError:
    pass
print(random.random())  # finding: unseeded-rng
--- a seed from a variable that need not be set
import os, random
random.seed(int(os.environ["SEED"]) if "SEED" in os.environ else None)  # finding: entropy-seed
print(random.random())
--- XLA through a call
import tensorflow as tf
tf.random.set_seed(0)
def step():
    return tf.random.normal([1])  # finding: ineffective-seed
print(tf.function(step, jit_compile=True)(), tf.function(lambda: tf.random.normal([1]))())
--- SystemRandom ignores its seed
import random
print(random.SystemRandom(1).random())  # finding: unseeded-generator
--- a custom estimator, and a function handed to an estimator
from sklearn.base import BaseEstimator
from sklearn.pipeline import make_pipeline
from sklearn.utils import check_random_state
class Hidden(BaseEstimator):
    def __init__(self, random_state=None):
        self.random_state = random_state
    def fit(self, x):
        self.weights = check_random_state(self.random_state).normal()  # finding: unseeded-rng
make_pipeline(Hidden()).fit([[0]])
# file: choose.py
from sklearn.feature_selection import SelectKBest, mutual_info_regression
SelectKBest(mutual_info_regression).fit([[0]], [0])  # finding: unseeded-rng
--- an override drops the seeding
import random
class Base:
    def prepare(self):
        random.seed(1)
    def run(self):
        self.prepare()
        return random.random()  # finding: unseeded-rng
class Quick(Base):
    def prepare(self):
        pass
print(Quick().run())
--- a context manager puts the unseeded state back
import contextlib, random
@contextlib.contextmanager
def fixed():
    state = random.getstate()
    random.seed(0)
    try:
        yield
    finally:
        random.setstate(state)
with fixed():
    print(random.random())
print(random.random())  # finding: unseeded-rng
--- the guard ends
import d9m, random
with d9m.guard(seed=0):
    print(random.random())
print(random.random())  # finding: unseeded-rng
--- a default argument is drawn at import
import random
from augment import gain
random.seed(0)
print(gain())
# file: augment.py
import random
def gain(factor=random.random()):  # finding: late-seed
    return factor
--- a star import and a later name
from numpy.random import *
from random import seed
seed(0)
print(rand())  # finding: unseeded-rng
--- a registry
import random, sys
STEPS = {}
def register(function):
    STEPS[function.__name__] = function
    return function
@register
def roll():
    return random.random()  # finding: unseeded-rng
print(STEPS[sys.argv[1]]())
--- a dataset's items
import random, torch
from torch.utils.data import DataLoader, Dataset
class Pairs(Dataset):
    def __getitem__(self, index):
        return random.random()  # finding: unseeded-rng
torch.manual_seed(0)
for batch in DataLoader(Pairs()):
    print(batch)
--- a Lightning hook
import lightning as L, numpy as np
class Model(L.LightningModule):
    def training_step(self, batch, index):
        return batch * np.random.rand()  # finding: unseeded-rng
L.Trainer(accelerator="cpu").fit(Model())
--- an adapter is drawn before Trainer seeds
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
model = get_peft_model(AutoModelForCausalLM.from_pretrained("gpt2"), LoraConfig())  # finding: late-seed
Trainer(model, TrainingArguments(use_cpu=True)).train()
--- a torchvision transform
from torch.utils.data import DataLoader
from torchvision import datasets, transforms
augment = transforms.Compose([transforms.RandomCrop(8), transforms.ToTensor()])  # finding: unseeded-rng
for batch in DataLoader(datasets.MNIST(".", transform=augment)):
    print(batch)
--- a JAX key from the clock
import time, jax
print(jax.random.normal(jax.random.key(time.time_ns())))  # finding: entropy-seed
--- a pandas sample
import pandas as pd
print(pd.read_csv("rows.csv").dropna().sample(3))  # finding: unseeded-rng
--- a console script in a src layout
# file: pyproject.toml
[project]
name = "demo"
scripts = { demo = "demo.cli:main" }
# file: src/demo/__init__.py
# file: src/demo/cli.py
import random
def main():
    print(random.random())  # finding: unseeded-rng
--- the entry-points setting
import random
def handler(event):
    return random.random()  # finding: unseeded-rng
# file: pyproject.toml
[tool.d9mlint]
entry-points = ["main:handler"]
--- a Celery task outlives the seed at import
import random
from celery import Celery
app = Celery()
random.seed(0)
@app.task
def sample():
    return random.random()  # finding: unseeded-rng
@app.task(bind=True)
def seeded(self, seed):
    random.seed(seed)
    return random.random()
--- an RQ job
import random
from rq.decorators import job
@job("default")
def sample():
    return random.random()  # finding: unseeded-rng
--- hydra
import hydra, random
@hydra.main(config_name="config")
def main(cfg):
    print(random.random())  # finding: unseeded-rng
if __name__ == "__main__":
    main()
--- absl
import random
from absl import app, flags
flags.DEFINE_integer("seed", None, "")
def main(argv):
    random.seed(flags.FLAGS.seed)  # finding: entropy-seed
    print(random.random())
app.run(main)
--- fire
import fire, random
def train(seed=None):
    random.seed(seed)  # finding: entropy-seed
    print(random.random())
fire.Fire(train)
--- typer
import random, typer
app = typer.Typer()
@app.command()
def train(seed: int = typer.Option(None)):
    if seed is not None:  # finding: entropy-seed
        random.seed(seed)
    print(random.random())
app()
--- a seed that is drawn
import argparse, random
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
args = parser.parse_args()
if args.seed is None:
    args.seed = random.randint(1, 1000)  # finding: entropy-seed
random.seed(args.seed)
print(random.random())
--- a thread-local generator
import threading
import numpy as np
local = threading.local()
def rng():
    if not hasattr(local, "rng"):
        local.rng = np.random.default_rng()  # finding: unseeded-generator
    return local.rng
local.rng = np.random.default_rng(0)
threading.Thread(target=lambda: print(rng().random())).start()
--- a library's own generator
import numpy as np
class Noise:
    def __init__(self):
        self.rng = np.random.default_rng()  # finding: unseeded-generator
    def __call__(self, x):
        return x + self.rng.random()
--- a user's table
import acme
print(acme.shuffled([1, 2]))  # finding: unseeded-rng
# file: pyproject.toml
[tool.d9mlint]
extend-libraries = ["acme.toml"]
# file: acme.toml
library = "acme"
modules = ["acme"]
[[call]]
names = ["acme.shuffled"]
draws = "numpy"
basis = "docs"
"""


@pytest.mark.parametrize("program", **cases(QUIET))
def test_stays_quiet(tmp_path, program):
    assert_findings(tmp_path, program)


@pytest.mark.parametrize("program", **cases(REPORTED))
def test_is_reported(tmp_path, program):
    assert "# finding" in program
    assert_findings(tmp_path, program)


def test_a_seed_at_the_end_of_a_long_chain_of_calls(tmp_path):
    chain = "".join(f"def f{n}():\n    f{n + 1}()\n    f{n + 1}()\n" for n in range(300))
    ending = (
        "def f300():\n    random.seed(0)\nf0()\nprint(random.random(), np.random.rand())  # finding: unseeded-rng\n"
    )
    assert_findings(tmp_path, f"import random\nimport numpy as np\n{chain}{ending}")


def test_a_sum_of_thousands_of_terms(tmp_path):
    terms = " + ".join(["1"] * 2000)
    assert_findings(tmp_path, f"import random\nprint(random.random() + {terms})  # finding: unseeded-rng\n")


@pytest.mark.parametrize(("start", "mark"), [("pass", "  # finding: entropy-seed"), ("np.random.seed(epoch)", "")])
def test_entropy_at_the_end_of_a_pass_reaches_the_next(tmp_path, start, mark):
    program = f"""
        import numpy as np
        np.random.seed(1)
        for epoch in range(3):
            {start}
            print(np.random.rand())
            np.random.seed(None){mark}
    """
    assert_findings(tmp_path, textwrap.dedent(program))
