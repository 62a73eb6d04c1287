"""Kinds of false alarm and of miss that public training repositories showed, each in a small program of our own."""

import pytest
from harness import assert_findings, cases, d9mlint, fix, write

TORCH = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
NET = """
# file: net.py
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(4, 4)){}
        self.table.data.uniform_()
    def forward(self, x):
        if self.training:
            x = x + torch.rand(4)
        return x @ self.table
"""

QUIET_WEIGHTS = """
--- a checkpoint replaces them
model = Net()
model.load_state_dict(torch.load("best.pt"))
print(model(torch.ones(4)))
--- a converter fills them in by hand
weights = Net().state_dict()
weights["table"] = torch.load("old.pt")["t"]
torch.save(weights, "new.pt")
"""
LOUD_WEIGHTS = """
--- a target network copies them
online, target = Net(), Net()
target.load_state_dict(online.state_dict())
online(torch.ones(4)).backward()
--- the best checkpoint is loaded after training
model = Net()
model(torch.ones(4)).backward()
model.load_state_dict(torch.load("best.pt"))
--- only the data is loaded
Net()(torch.load("data.pt")).backward()
--- the untrained model's output is the result
print(Net()(torch.ones(4)))
"""

PROGRAMS = """
--- a model's module tries it out
class Net(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(1, 1)
if __name__ == "__main__":
    Net()
--- noise that is not saved with the weights
class Net(nn.Module):
    def __init__(self):
        self.projection = torch.randn(4, 4)  # finding: unseeded-rng
model = Net()
model.load_state_dict(torch.load("best.pt"))
print(model.projection)
--- a self-check through a helper that reshapes
def merge(x):
    return x.reshape(-1)
def check():
    x = torch.rand(2, 2)
    assert torch.equal(merge(x), x.flatten())
check()
torch.manual_seed(0)
--- one value from each row
torch.manual_seed(0)
values = nn.Linear(1, 4).cuda()(torch.ones(8, 1))
values.gather(1, torch.zeros(8, 1).long()).view(-1).sum().backward()
--- saved weights are resized as they load
torch.manual_seed(0)
def resize(table):
    return F.interpolate(table, 9, mode="bicubic")
def adapt(state_dict):
    state_dict["table"] = resize(state_dict["table"])
adapt(torch.load("best.pt"))
nn.Linear(1, 1).cuda()(torch.ones(1)).backward()
--- the same helper also serves training
torch.manual_seed(0)
def resize(table):
    return F.interpolate(table, 9, mode="bicubic")  # finding: nondeterministic-op
def adapt(state_dict):
    state_dict["table"] = resize(state_dict["table"])
resize(nn.Linear(1, 1).cuda().weight).backward()
--- a sparse matrix that is scaled or transposed
torch.manual_seed(0)
a, h = torch.eye(3).to_sparse().cuda(), nn.Linear(3, 3)(torch.ones(3, 3))
print(2 * a @ h)  # finding: nondeterministic-op
print(a.t() @ h)  # finding: nondeterministic-op
print(a.T @ h)  # finding: nondeterministic-op
print(a.transpose(0, 1) / 2 @ h)  # finding: nondeterministic-op
print(a.to_dense() @ h, (torch.ones(3, 3) + a) @ h)
--- a loader that shuffles
for batch in torch.utils.data.DataLoader([1, 2], shuffle=True):  # finding: unseeded-rng
    print(batch)
--- a sampler reads no items
import random
class Noise(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return random.random()
torch.manual_seed(0)
sampler = torch.utils.data.DistributedSampler(Noise())
print(list(torch.utils.data.DataLoader(Noise(), sampler=sampler, num_workers=2)))
--- testing leaves the training loader alone
import lightning as L
class Data(L.LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader([], shuffle=True)
L.Trainer().test(datamodule=Data())
--- a set's order picks which entry is updated first
settings = {"a": 1, "b": 2}
for key in {"a", "b"}:
    settings[key] = abs(settings[key])
print(list(settings.values()))
--- options that come from a parent parser
import argparse
shared = argparse.ArgumentParser(add_help=False)
shared.add_argument("--seed", type=int)
args = argparse.ArgumentParser(parents=[shared]).parse_args()
if args.seed is not None:  # finding: entropy-seed
    torch.manual_seed(args.seed)
print(torch.rand(1))
--- a function is no string
torch.manual_seed(0)
def build(network):
    return nn.Conv2d(1, 1, 1) if isinstance(network, str) else network()
build(lambda: nn.Linear(1, 1)).cuda()(torch.ones(1)).backward()
--- a set in a warning
from helpers import rank_zero_warn
rank_zero_warn("Unused: " + ", ".join({"a", "b"}))
--- a library's own deterministic switch
# file: shards/__init__.py
import random
class Shards:
    def __init__(self, deterministic=True):
        self.rng, self.deterministic = random.Random(), deterministic
    def pick(self, epoch):
        if self.deterministic:
            self.rng = random.Random(epoch)
        return self.rng.randint(0, 9)
--- an unknown library's seed is for the data that it makes
import simulator
envs = simulator.make("Pong", seed=1)
print(torch.rand(1))  # finding: unseeded-rng
--- an unknown trainer's seed may be for everything
import agents
agents.Learner("Pong", seed=1)
print(torch.rand(1))
"""

ENVIRONMENTS = """
--- the vector is seeded, and so is a space
def thunk():
    env = gym.make("CartPole-v1")
    env.action_space.seed(1)
    return Clip(env)
envs = gym.vector.SyncVectorEnv([thunk for _ in range(4)])
envs.reset(seed=1)
print(envs.step(envs.single_action_space.sample()))
--- the vector is not seeded
def thunk():
    return Clip(gym.make("CartPole-v1"))  # finding: unseeded-generator
print(gym.vector.SyncVectorEnv([thunk]).reset())
--- a space behind a wrapper is not seeded
env = Clip(gym.make("CartPole-v1"))  # finding: unseeded-generator
env.reset(seed=1)
print(env.action_space.sample())
--- seeding a space seeds nothing else
import random
gym.make("CartPole-v1").observation_space.seed(1)
print(random.random())  # finding: unseeded-rng
--- a wrapper seeds for itself
class Fixed(gym.Wrapper):
    def reset(self):
        return self.env.reset(seed=1)
print(Fixed(gym.make("CartPole-v1")).reset())
"""
GYM = "import gymnasium as gym\nclass Clip(gym.RewardWrapper):\n    def reward(self, r):\n        return min(r, 1)\n"

ZOO = """
# file: zoo/__init__.py
import importlib, os
class Registry:
    def __init__(self):
        self.known = {}
    def add(self, cls):
        self.known[cls.__name__] = cls
    def register(self):
        def decorate(cls):
            self.add(cls)
            return cls
        return decorate
MODELS = Registry()
for name in sorted(os.listdir(os.path.dirname(__file__))):
    importlib.import_module(f"zoo.{name[:-3]}")
# file: zoo/plain.py
from zoo import MODELS
PLAIN
# file: zoo/noisy.py
import random
from zoo import MODELS
@MODELS.register()
class Noisy:
    def __init__(self):
        self.weight = random.random()MARK
""".replace("PLAIN", "".join(f"@MODELS.register()\nclass Plain{n}: ...\n" for n in range(20)))
HYDRA = """
import hydra, torch
torch.backends.cudnn.benchmark = True  # finding: determinism-off
@hydra.main(config_path="conf", config_name="train")
def main(cfg):
    SEED
    hydra.utils.instantiate(cfg.agent).update()
if __name__ == "__main__":
    main()
# file: conf/train.yaml
device: cuda
agent:
  _target_: agents.Agent
# file: agents.py
import torch
class Agent:
    def __init__(self, width):
        self.net = torch.nn.Conv2d(1, width, 1)  # finding: RULES
    def update(self):
        self.net(torch.ones(1)).backward()
"""

WORKERS = """
--- a forked child reseeds Python's generator from entropy
random.seed(0)
pid = os.fork()
if pid == 0:
    print(random.random())  # finding: worker-rng
    os._exit(0)
print(random.random())
--- forked children repeat NumPy's
np.random.seed(0)
for _ in range(4):
    if not os.fork():
        print(np.random.rand())  # finding: worker-rng
        os._exit(0)
--- each child seeds itself
for number in range(4):
    if os.fork():
        continue
    else:
        np.random.seed(number)
        print(np.random.rand())
        os._exit(0)
--- the parent's seed does not reach a Ray task
@ray.remote(num_cpus=1)
def simulate(number):
    return np.random.rand()  # finding: worker-rng
if __name__ == "__main__":
    np.random.seed(0)
    print(ray.get([simulate.remote(n) for n in range(4)]))
--- a Ray task seeds itself
@ray.remote
def simulate(number):
    np.random.seed(number)
    return np.random.rand()
print(ray.get([simulate.options(num_cpus=2).remote(n) for n in range(4)]))
--- a Ray actor is seeded as it starts
@ray.remote
class Player:
    def __init__(self, seed):
        np.random.seed(seed)
    def play(self):
        return np.random.rand()
print(ray.get([Player.remote(n).play.remote() for n in range(4)]))
--- a Ray actor is not seeded
@ray.remote
class Player:
    def play(self):
        return np.random.rand()  # finding: worker-rng
print(ray.get(Player.remote().play.remote()))
"""
WORKER_IMPORTS = "import os, random, ray\nimport numpy as np\n"


@pytest.mark.parametrize("program", **cases(QUIET_WEIGHTS))
def test_initial_weights_that_reach_no_result(tmp_path, program):
    assert_findings(tmp_path, f"{TORCH}from net import Net\n{program}{NET.format('')}")


@pytest.mark.parametrize("program", **cases(LOUD_WEIGHTS))
def test_initial_weights_that_count(tmp_path, program):
    assert_findings(tmp_path, f"{TORCH}from net import Net\n{program}{NET.format('  # finding: unseeded-rng')}")


@pytest.mark.parametrize("program", **cases(PROGRAMS))
def test_programs(tmp_path, program):
    assert_findings(tmp_path, TORCH + program)


@pytest.mark.parametrize("program", **cases(ENVIRONMENTS))
def test_environments(tmp_path, program):
    assert_findings(tmp_path, GYM + program)


@pytest.mark.parametrize(
    ("choice", "is_found"),
    [("MODELS.known[input()]", True), ("MODELS.known['Plain19']", False), ("getattr(noisy, input())", True)],
)
def test_a_class_that_is_picked_by_name(tmp_path, choice, is_found):
    zoo = ZOO.replace("MARK", "  # finding: unseeded-rng" if is_found else "")
    assert_findings(
        tmp_path, f"from zoo import MODELS{', noisy' * ('noisy' in choice)}\nprint({choice}().weight)\n{zoo}"
    )


@pytest.mark.parametrize(
    ("seed", "rules"), [("pass", "determinism-off, unseeded-rng"), ("torch.manual_seed(cfg.seed)", "determinism-off")]
)
def test_what_hydra_makes(tmp_path, seed, rules):
    assert_findings(tmp_path, HYDRA.replace("SEED", seed).replace("RULES", rules))


@pytest.mark.parametrize("program", **cases(WORKERS))
def test_forks_and_ray(tmp_path, program):
    assert_findings(tmp_path, WORKER_IMPORTS + program)


def test_no_seed_goes_into_a_function_that_a_forked_child_may_call_again(tmp_path):
    child = "def draw():\n    return random.random()\nif os.fork() == 0:\n    print(draw(), draw())\n"
    write(tmp_path, WORKER_IMPORTS + child)
    assert fix(tmp_path) == []
    assert "worker-rng" in d9mlint(tmp_path).out


@pytest.mark.parametrize(
    ("start", "requirements", "is_found"),
    [
        ('os.environ["KERAS_BACKEND"] = "jax"', "", True),
        ("", "keras\njax", True),
        ('os.environ["KERAS_BACKEND"] = "numpy"', "", False),
        ('os.environ["KERAS_BACKEND"] = "tensorflow"', "", False),
        ("", "keras\njax\ntensorflow", False),
    ],
)
def test_tensorflows_mode_governs_keras_only_on_tensorflow(tmp_path, start, requirements, is_found):
    model, mark = "keras.Sequential([keras.layers.Conv2D(1, 1)])", "  # finding: determinism-off" * is_found
    switch = "import tensorflow as tf\ntf.config.experimental.enable_op_determinism()"
    program = f"import keras\nkeras.utils.set_random_seed(0)\n{switch}\n{model}.fit([]){mark}"
    assert_findings(tmp_path, f"import os\n{start}\n{program}\n# file: requirements.txt\n{requirements}\n")


def test_a_notebook_shows_its_last_expression(tmp_path):
    cell = '{"cell_type": "code", "metadata": {}, "source": ["import numpy as np\\n", "np.mean(np.random.rand(3))"]}'
    (tmp_path / "a.ipynb").write_text(f'{{"cells": [{cell}], "metadata": {{}}, "nbformat": 4, "nbformat_minor": 4}}')
    assert "unseeded-rng" in d9mlint(tmp_path).out


@pytest.mark.parametrize(("version", "line"), [("0.15", "+env.seed(SEED)"), ("0.26", "+print(env.reset(seed=SEED))")])
def test_an_environment_is_seeded_as_its_version_allows(tmp_path, version, line):
    program = 'import gym\nenv = gym.make("CartPole-v1")\nprint(env.reset())\n'
    write(tmp_path, f"{program}# file: requirements.txt\ngym=={version}\n")
    assert fix(tmp_path)[-1] == line
