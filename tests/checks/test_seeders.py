"""What the analyzer makes of `d9m.Seeder`, of NVIDIA's package, and of the guard's keywords."""

import json

import pytest
from harness import assert_findings, cases, d9mlint, fix, write

PROGRAMS = """
--- reseed seeds every global stream
import random, d9m, numpy as np, torch
seeder = d9m.Seeder(0)
for epoch in range(3):
    seeder.reseed("train", epoch)
    print(random.random(), np.random.rand(), torch.rand(1))
--- a guard's seed stands in for the entropy of later generators
import random, d9m, gymnasium, optuna, numpy as np
early = np.random.default_rng()  # finding: unseeded-generator
d9m.enable(seed=0)
print(early.random(), np.random.default_rng(None).random(), random.Random().random())
env = gymnasium.make("CartPole-v1")
print(env.reset(), env.step(env.action_space.sample()), optuna.create_study().ask())
print(random.SystemRandom().sample(range(9), 2))  # finding: unseeded-generator
--- but only while it is open
import d9m, gymnasium, numpy as np
with d9m.guard(seed=0):
    print(np.random.default_rng().random())
    env = gymnasium.make("CartPole-v1")  # finding: unseeded-generator
print(env.reset())
print(np.random.default_rng().random())  # finding: unseeded-generator
--- and not without a guard, a fixed seed, or one on every path
import os, time, d9m, numpy as np
d9m.seed(0)
print(np.random.default_rng().random())  # finding: unseeded-generator
d9m.enable()
print(np.random.default_rng().random())  # finding: unseeded-generator
if os.path.exists("data"):
    d9m.enable(0)
print(np.random.default_rng().random())  # finding: unseeded-generator
d9m.enable(int(time.time()))
print(np.random.default_rng().random())  # finding: unseeded-generator
--- and not for a seed from the clock, or a copy in other processes
import multiprocessing, time, d9m, numpy as np
d9m.enable(0)
print(np.random.default_rng(int(time.time())).random())  # finding: entropy-seed
rng = np.random.default_rng()  # finding: unseeded-generator
def task(_):
    return rng.random()
print(multiprocessing.Pool().map(task, range(4)))
--- making one seeds nothing
import random, d9m
seeder = d9m.Seeder(0)
print(random.random())  # finding: unseeded-rng
--- a draw before the first reseed
import random
from d9m import Seeder
seeder = Seeder(0)
print(random.random())  # finding: late-seed
seeder.reseed(0, 0)
--- a picked seed
import random, d9m
seeder = d9m.Seeder()  # finding: unseeded-generator
seeder.reseed(0, 0)
print(random.random())
--- a seed from the clock
import random, time, d9m
d9m.Seeder(int(time.time())).reseed(0, 0)  # finding: entropy-seed
print(random.random())
--- a loaded state
import random, d9m, torch
d9m.Seeder(0).load_state_dict(torch.load("last.pt")["seeder"])
print(random.random())
--- one that an object keeps
import random, d9m
class Trainer:
    def __init__(self, seed):
        self.seeder = d9m.Seeder(seed)
    def fit(self):
        self.seeder.reseed("fit")
        print(random.random())
Trainer(3).fit()
--- registered generators
import random, d9m, numpy as np
class Noise:
    def __init__(self):
        self.sources = [np.random.default_rng()]
seeder = d9m.Seeder(0)
first = seeder.register(np.random.default_rng())
noise, second = Noise(), random.Random()
third = random.Random()  # finding: unseeded-generator
seeder.register(noise)
seeder.register(second.seed)
print(first.random(), noise.sources[0].random(), second.random(), third.random())
--- a generator for each job
import d9m
from concurrent.futures import ThreadPoolExecutor
seeder = d9m.Seeder(0)
print(list(ThreadPoolExecutor().map(lambda job: seeder.generator(job).random(), range(9))))
print(list(ThreadPoolExecutor().map(lambda job: d9m.Seeder(1).generator(job, kind="random").random(), range(9))))
--- one generator for all jobs
import d9m
from concurrent.futures import ThreadPoolExecutor
rng = d9m.Seeder(0).generator("jobs")
print(list(ThreadPoolExecutor().map(lambda job: rng.random(), range(9))))  # finding: worker-rng
--- threads share the global streams, reseeded or not
import random, d9m
from concurrent.futures import ThreadPoolExecutor
seeder = d9m.Seeder(0)
def job(number):
    seeder.reseed(number)
    return random.random()  # finding: worker-rng
print(list(ThreadPoolExecutor().map(job, range(9))))
--- one that a pool's initializer makes
import multiprocessing, random, d9m
def start():
    global seeder
    seeder = d9m.Seeder(0)
def job(name):
    seeder.reseed(name)
    return random.random()
if __name__ == "__main__":
    print(multiprocessing.Pool(2, start).map(job, "abcd"))
--- worker_init_fn reaches a wrapped dataset's transform
import random, d9m, numpy as np
from torch.utils.data import DataLoader, Dataset, Subset
class Jitter:
    def __init__(self):
        self.rng = np.random.default_rng(0)
    def __call__(self):
        return self.rng.random() + random.random()
class Noise(Dataset):
    def __init__(self, transforms):
        self.transforms = transforms
    def __getitem__(self, index):
        return [transform() for transform in self.transforms]
seeder = d9m.Seeder(0)
print(list(DataLoader(Subset(Noise([Jitter()]), [0]), num_workers=2, worker_init_fn=seeder.worker_init_fn)))
--- registering a dataset does not tell its workers apart
import d9m, numpy as np
from torch.utils.data import DataLoader, Dataset
class Noise(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)
    def __getitem__(self, index):
        return self.rng.random()  # finding: worker-rng
seeder = d9m.Seeder(0)
seeder.reseed(0)
print(list(DataLoader(seeder.register(Noise()), num_workers=2)))
--- Lightning's callback seeds training, and not the model made before it
import random, d9m, lightning as L, torch
class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)  # finding: late-seed
    def training_step(self, batch):
        return self.layer(batch) * random.random()
L.Trainer(accelerator="cpu", callbacks=[d9m.Seeder(0).lightning_callback()]).fit(Model())
--- Keras
import d9m, keras
d9m.enable()
seeder = d9m.Seeder(0)
seeder.reseed("weights")
model = keras.Sequential([keras.layers.Dense(1), keras.layers.Dropout(0.5)])
model.fit([[0]], [0], callbacks=[seeder.keras_callback()])
--- NVIDIA's seeder for PyTorch
import random, numpy as np, torch
import fwr13y.seeder.pyt as seeder
rng = random.Random()
seeder.init(master_seed=1, ngpus=1, local_rank=0)
seeder.register_generator(rng.seed)
seeder.reseed(0, 0)
print(random.random(), np.random.rand(), torch.rand(1), rng.random())
--- NVIDIA's init seeds nothing
import random
from fwr13y.seeder import pyt
pyt.init(1, 1, 0)
print(random.random())  # finding: unseeded-rng
--- NVIDIA's seeder with no seed
import argparse, random
import fwr13y.seeder.tf as seeder
parser = argparse.ArgumentParser()
parser.add_argument("--seed", default=None, type=int)
seeder.init(master_seed=parser.parse_args().seed, ngpus=1, local_rank=0)  # finding: entropy-seed
seeder.reseed(0, 0)
print(random.random())
--- NVIDIA's seeder for TensorFlow leaves PyTorch alone
import tensorflow as tf, torch
from fwr13y.seeder.tf import Seeder
Seeder(1, 1, 0).reseed(0, 0)
print(tf.random.normal([1]))
print(torch.rand(1))  # finding: unseeded-rng
"""

CONVOLUTION = """
import keras
{start}
model = keras.Sequential([keras.layers.Conv2D(1, 1)]){mark}
model.fit([[0]], [0])
"""


@pytest.mark.parametrize("program", **cases(PROGRAMS))
def test_programs(tmp_path, program):
    assert_findings(tmp_path, program)


@pytest.mark.parametrize("module", ["fwr13y.d9m.tensorflow", "fwd9m.tensorflow", "tfdeterminism"])
@pytest.mark.parametrize(
    ("calls", "rule"),
    [
        ("enable_determinism(); keras.utils.set_random_seed(0)", ""),
        ("enable_determinism()", "unseeded-rng"),
        ("keras.utils.set_random_seed(0)", "determinism-off"),
    ],
)
def test_enable_determinism_turns_the_mode_on_and_seeds_nothing(tmp_path, module, calls, rule):
    start = f"from {module} import enable_determinism\n{calls}"
    assert_findings(tmp_path, CONVOLUTION.format(start=start, mark=rule and f"  # finding: {rule}"))


@pytest.mark.parametrize("keywords", ["mode='warn'", "allow=['put_']", "preview=True, mode='raise', allow=()"])
@pytest.mark.parametrize("start", ["d9m.enable(0, {})\nif True:", "with d9m.guard(seed=0, {}):"])
def test_a_guard_with_options_is_a_guard(tmp_path, start, keywords):
    train = "    torch.nn.Conv2d(1, 1, 1).cuda()(torch.rand(1, 1, 1, 1)).sum().backward()"
    assert_findings(tmp_path, f"import d9m, torch\n{start.format(keywords)}\n{train}\n")


@pytest.mark.parametrize("start", ["", "torch.distributed.init_process_group()\n"])
def test_the_fix_gives_every_rank_one_seed(tmp_path, start):
    write(tmp_path, f"import d9m, torch\n{start}seeder = d9m.Seeder()\nseeder.reseed(0)\nprint(torch.rand(1))\n")
    assert sorted(fix(tmp_path)) == ["+SEED = 42", "+seeder = d9m.Seeder(SEED)", "-seeder = d9m.Seeder()"]


def test_seeders_made_in_a_loop_are_not_given_one_seed(tmp_path):
    program = "import d9m\nfor _ in range(3):\n    print(d9m.Seeder().generator().random())"
    assert_findings(tmp_path, f"{program}  # finding: unseeded-generator\n")
    assert fix(tmp_path) == []


@pytest.mark.parametrize(
    ("workers", "remedy"),
    [
        ("futures.ThreadPoolExecutor().map(Noise().__getitem__, range(9))", "generator(task)"),
        ("futures.ProcessPoolExecutor().map(Noise().__getitem__, range(9))", "reseed(task)"),
        ("data.DataLoader(Noise(), num_workers=2)", "worker_init_fn"),
    ],
)
def test_findings_offer_a_seeder(tmp_path, workers, remedy):
    write(
        tmp_path,
        f"""
        import random
        from concurrent import futures
        from torch.utils import data
        class Noise(data.Dataset):
            def __init__(self):
                self.rng = random.Random(0)
            def __getitem__(self, index):
                return self.rng.random()
        print(list({workers}))
        """,
    )
    assert [each["code"] for each in json.loads(d9mlint(tmp_path, "--output-format", "json").out)] == ["worker-rng"]
    assert f"d9m.Seeder(seed).{remedy}" in d9mlint(tmp_path).out
