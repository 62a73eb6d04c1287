"""The conditions of a safe fix. Each case is a project, a line `>>>`, and the lines that `--fix` changes or the reason
for which it changes none."""

import json

import pytest
from harness import cases, d9mlint, fix, output, write

from d9mlint.checks.shared.requests import Made
from d9mlint.engine.repairs import repair

FIXED = """
--- a new option in the parser's manner, through the function that parses
import argparse
import random
def options():
    parser = argparse.ArgumentParser()
    parser.add_argument('--rate', help='step size')
    return parser.parse_args()
if __name__ == '__main__':
    args = options()
    print(random.random())
>>>
+    parser.add_argument('--seed', type=int, default=42, help='random seed')
+    random.seed(args.seed)
--- no new option where the options become keywords
import argparse
import random
def train(rate):
    print(random.random())
parser = argparse.ArgumentParser()
parser.add_argument("--rate")
args = parser.parse_args()
train(**vars(args))
>>>
+SEED = 42
+random.seed(SEED)
--- an option with no default gets one
import argparse
import random
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
args = parser.parse_args()
print(random.Random().random())
>>>
-parser.add_argument("--seed", type=int)
+parser.add_argument("--seed", type=int, default=42)
-print(random.Random().random())
+print(random.Random(args.seed).random())
--- an absl flag
import random
from absl import app, flags
FLAGS = flags.FLAGS
flags.DEFINE_integer("seed", 0, "")
def main(_):
    print(random.random())
if __name__ == "__main__":
    app.run(main)
>>>
+    random.seed(FLAGS.seed)
--- a Trainer whose options are written after the model
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
model = GPT2LMHeadModel(GPT2Config())
arguments = TrainingArguments("out", seed=7)
Trainer(model, arguments).train()
>>>
-from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
+from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
+SEED = 7
+set_seed(SEED)
-arguments = TrainingArguments("out", seed=7)
+arguments = TrainingArguments("out", seed=SEED)
--- a stream that only a library draws from
import pandas as pd
print(pd.DataFrame({"a": [1, 2]}).sample(1))
>>>
+import random
+import numpy as np
+SEED = 42
+random.seed(SEED)
+np.random.seed(SEED)
--- a global stream does not repeat a generator that has the seed
import numpy as np
SEED = 3
train = np.random.RandomState(SEED).rand(3)
print(train, np.random.rand(3))
>>>
+np.random.seed([SEED, 1])
--- an import further down makes a name local
import random
def main():
    print(random_rows())
    import random
    print(random.random())
def random_rows():
    return random.random()
if __name__ == "__main__":
    main()
>>>
+SEED = 42
+    import random
+    random.seed(SEED)
--- a library is loaded after the line that configures it
import os
def main():
    os.environ["KERAS_BACKEND"] = "jax"
    from work import go
    go()
if __name__ == "__main__":
    main()
# file: work.py
import keras
def go():
    print(keras.random.normal((2,)))
>>>
+SEED = 42
+    import keras
+    keras.utils.set_random_seed(SEED)
--- imports that a try only explains
try:
    import numpy as np
except ImportError:
    raise SystemExit("Install NumPy.")
print(np.random.rand())
>>>
+SEED = 42
+np.random.seed(SEED)
--- a file that runs on either TensorFlow
import tensorflow.compat.v1 as tf
print(tf.random.uniform([2]))
>>>
+import random
+import numpy as np
+SEED = 42
+random.seed(SEED)
+np.random.seed(SEED)
+tf.set_random_seed(SEED)
--- a star has taken the library's name
from net import *
print(make().get_weights())
# file: net.py
from keras import backend as keras
from keras import Input, Sequential, layers
def make():
    return Sequential([Input((2,)), layers.Dense(2)])
>>>
+from keras.utils import set_random_seed
+SEED = 42
+set_random_seed(SEED)
--- ranks agree on a split
import torch
import torch.distributed as dist
dist.init_process_group("gloo")
train, held = torch.utils.data.random_split(range(9), [6, 3])
print(held.indices, torch.randn(1))
>>>
+import random
+SEED = 42
-train, held = torch.utils.data.random_split(range(9), [6, 3])
+seed = SEED + dist.get_rank()
+random.seed(seed)
+torch.manual_seed(seed)
+train, held = torch.utils.data.random_split(range(9), [6, 3], generator=torch.Generator().manual_seed(SEED))
--- spawned ranks on several nodes
import sys
import torch
def work(gpu, node):
    torch.distributed.init_process_group("gloo", rank=2 * node + gpu)
    print(torch.randn(2))
if __name__ == "__main__":
    torch.multiprocessing.spawn(work, args=(int(sys.argv[1]),), nprocs=2)
>>>
+import random
+SEED = 42
+    seed = SEED + torch.distributed.get_rank()
+    random.seed(seed)
+    torch.manual_seed(seed)
--- ranks that only the world's size shows
import os
import random
print(os.environ["WORLD_SIZE"], random.random())
>>>
+SEED = 42
+random.seed(SEED + int(os.environ.get("RANK", 0)))
--- a loop that has ended before the script starts
import random
print(random.random())
# file: run.sh
for folder in a b; do mkdir $folder; done
python main.py
for folder in a b; do
  ls $folder
done
>>>
+SEED = 42
+random.seed(SEED)
--- a Makefile that starts the script once
import random
print(random.random())
# file: Makefile
%.csv: %.raw
\tsort $< > $@
train:
\tpython main.py
>>>
+SEED = 42
+random.seed(SEED)
--- an array job
import os
import random
print(os.environ["SLURM_ARRAY_TASK_ID"], random.random())
>>>
+SEED = 42
+random.seed(SEED + int(os.environ.get("SLURM_ARRAY_TASK_ID", 0)))
--- a run's name in another file
import random
from names import folder
print(random.random(), file=open(folder() + "/out.txt", "w"))
# file: names.py
import os
import random
def folder():
    path = f"runs/{random.randrange(10**9)}"
    os.makedirs(path)
    return path
>>>
+SEED = 42
+random.seed(SEED)
-    path = f"runs/{random.randrange(10**9)}"
+    path = f"runs/{random.SystemRandom().randrange(10**9)}"
--- a stream that is reseeded again and again goes on instead
import random
for _ in range(3):
    random.seed()
    print(random.random())
>>>
+SEED = 42
+random.seed(SEED)
-    random.seed()
--- an optional seed that is set before there are ranks
import argparse, torch
import torch.distributed as dist
def work(gpu, args):
    if args.ranks > 1:
        dist.init_process_group("gloo", rank=args.first + gpu, world_size=args.ranks)
    print(torch.rand(2))
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=None)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--spawn", action="store_true")
    args = parser.parse_args()
    if args.seed is not None:
        torch.manual_seed(args.seed)
    if args.spawn:
        torch.multiprocessing.spawn(work, args=(args,), nprocs=2)
    else:
        work(0, args)
if __name__ == "__main__":
    main()
>>>
+import random
+    rank = dist.get_rank() if dist.is_initialized() else 0
+    random.seed(args.seed + rank)
+    torch.manual_seed(args.seed + rank)
-    parser.add_argument("--seed", type=int, default=None)
+    parser.add_argument("--seed", type=int, default=42)
--- a port in an option's default, and an id made of random bits
import argparse, random, uuid
parser = argparse.ArgumentParser()
parser.add_argument("--master-port", default=random.randint(10000, 20000))
key = uuid.UUID(int=random.getrandbits(128))
print(random.random())
>>>
+SEED = 42
+random.seed(SEED)
-parser.add_argument("--master-port", default=random.randint(10000, 20000))
-key = uuid.UUID(int=random.getrandbits(128))
+parser.add_argument("--master-port", default=random.SystemRandom().randint(10000, 20000))
+key = uuid.UUID(int=random.SystemRandom().getrandbits(128))
--- a result that is only logged
import logging, random
def train():
    return random.random()
loss = train()
logging.warning("loss %s", loss)
>>>
+SEED = 42
+random.seed(SEED)
--- a loader is no id, whatever becomes of the loss
import time, torch
def load():
    loader = torch.utils.data.DataLoader([1, 2], shuffle=True)
    return loader
def train(loader):
    return sum(loader)
time.sleep(train(load()))
print(torch.rand(1))
>>>
+import random
+SEED = 42
+random.seed(SEED)
+torch.manual_seed(SEED)
--- the tasks of joblib
import random
from joblib import Parallel, delayed
def trial(rate):
    return rate * random.random()
random.seed(0)
print(Parallel(2)(delayed(trial)(rate) for rate in [1, 1]))
>>>
+def run_seeded(seed, function, /, *args, **kwargs):
+    \"""Seed a task, so that its numbers do not depend on which worker runs it.\"""
+    random.seed(seed)
+    return function(*args, **kwargs)
-print(Parallel(2)(delayed(trial)(rate) for rate in [1, 1]))
+print(Parallel(2)(delayed(run_seeded)(random.getrandbits(32), trial, rate) for rate in [1, 1]))
--- a PyDataset whose draws are elsewhere gets one worker
import keras, numpy as np
def noise():
    return np.random.rand(8, 4)
class Noisy(keras.utils.PyDataset):
    def __getitem__(self, index):
        return noise(), noise()
keras.utils.set_random_seed(0)
print(keras.Sequential().fit(Noisy(workers=2)).history)
>>>
-print(keras.Sequential().fit(Noisy(workers=2)).history)
+print(keras.Sequential().fit(Noisy(workers=1)).history)
--- an environment that a lambda makes
import gymnasium as gym, numpy as np
def train(make):
    np.random.seed(0)
    env, held = make(), make()
    print(env.reset(), held.reset())
train(lambda: gym.make("CartPole-v1"))
>>>
+    env.reset(seed=np.random.randint(2**31))
+    held.reset(seed=np.random.randint(2**31))
"""

UNSAFE = """
--- a launcher's loop
import subprocess
for _ in range(3):
    subprocess.run(["python", "train.py"])
# file: train.py
import random
print(random.random())
>>>
main.py:3 starts `train.py` more than once
--- a launcher's helper, called in a loop
import subprocess
def launch():
    subprocess.run(["python", "train.py"])
def main():
    for _ in range(3):
        launch()
main()
# file: train.py
import random
if __name__ == "__main__":
    print(random.random())
>>>
main.py:3 starts `train.py` more than once
--- a launcher's helper, handed to a pool
import subprocess
from concurrent.futures import ThreadPoolExecutor
def launch(number):
    subprocess.run(["python", "-m", "train"])
ThreadPoolExecutor().map(launch, range(3))
# file: train.py
import random
if __name__ == "__main__":
    print(random.random())
>>>
main.py:4 starts `train.py` more than once
--- launches in one process
import random
if __name__ == "__main__":
    print(random.random())
# file: repeat.py
import runpy
for _ in range(3):
    runpy.run_module("main", run_name="__main__")
>>>
repeat.py:3 starts `main.py` more than once
--- a shell function that is called again
import random
print(random.random())
# file: all.sh
member() {
  python main.py > "$1"
}
member a
member b
>>>
all.sh starts `main.py` more than once
--- the clock's number serves a loop
import random, time
now = time.time()
for _ in range(2):
    print(random.Random(now).random())
>>>
calls that share `now` would get different seeds
--- the clock's number serves two generators
import random, time
now = time.time()
print(random.Random(now).random(), random.Random(now).random())
>>>
calls that share `now` would get different seeds
--- a shell script's loop
import random
print(random.random())
# file: scripts/repeat.sh
for i in 1 2 3; do
  python main.py --out $i
done
>>>
repeat.sh starts `main.py` more than once
--- a pattern rule of Make's
import random
print(random.random())
# file: Makefile
member%.txt: main.py
\tpython main.py > $@
>>>
Makefile starts `main.py` more than once
--- a launch for each line
import random
print(random.random())
# file: all.sh
seq 3 | xargs -n1 python main.py
>>>
all.sh starts `main.py` more than once
--- a sweep of Hydra's
import random
print(random.random())
# file: all.sh
python main.py -m repeat=1,2,3
>>>
all.sh starts `main.py` more than once
--- jobs that an option numbers
import argparse, random
parser = argparse.ArgumentParser()
parser.add_argument("--shard", type=int, default=0)
print(parser.parse_args().shard, random.random())
>>>
jobs that differ only in `--shard`
--- trials whose number is declared as text
import argparse, random
parser = argparse.ArgumentParser()
parser.add_argument("--trial", type=str, default="0")
print(parser.parse_args().trial, random.random())
>>>
jobs that differ only in `--trial`
--- jobs that an argument numbers
import random, sys
run = int(sys.argv[1])
print(run, random.random())
>>>
jobs that differ only in `run`
--- a process that is forked by hand
import os
import numpy as np
os.fork()
print(np.random.default_rng().random())
>>>
the process that main.py:3 forks
--- a seed that is a number only by default
import argparse, random
import numpy as np
parser = argparse.ArgumentParser()
parser.add_argument("--seed", default=1)
args = parser.parse_args()
random.seed(args.seed)
print(random.random(), np.random.rand())
>>>
`--seed` is not read as an `int`
--- a seed that the environment gives as text
import os, random
import numpy as np
seed = os.environ.get("SEED", 1)
random.seed(seed)
print(random.random(), np.random.rand())
>>>
`seed` is not read as an `int`
--- a rank that an option may give instead of the environment
import argparse, os, torch
parser = argparse.ArgumentParser()
parser.add_argument("--rank", type=int, default=-1)
parser.add_argument("--ranks", type=int, default=1)
args = parser.parse_args()
if args.ranks > 1:
    if args.rank < 0:
        args.rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", rank=args.rank)
print(torch.rand(2))
>>>
ranks that only `--rank` tells apart
--- a picked number that names the folder
import os
import numpy as np
number = np.random.choice(10**9)
os.mkdir(f"run{number}")
print(number)
>>>
each run would overwrite the last
--- a job that adds rows to a database
import random, sqlite3
with sqlite3.connect("samples.db") as base:
    base.execute("INSERT INTO samples VALUES (?)", (random.random(),))
>>>
main.py:3 adds to the output of earlier runs
--- a seed that names the folder
import os, time
import numpy as np
seed = int(time.time())
np.random.seed(seed)
np.save(os.path.join("runs", str(seed)), np.random.rand(3))
>>>
each run would overwrite the last
--- an app
import random
import streamlit as st
print(st.title("Dice"), random.randint(1, 6))
>>>
serves requests with `streamlit`
--- a job that appends
import random
with open("samples.txt", "a") as file:
    print(random.random(), file=file)
>>>
adds to the output of earlier runs
--- a job that reads its output and writes it back
import json, os, random
items = []
if os.path.exists("items.json"):
    items = json.load(open("items.json"))
json.dump([*items, random.random()], open("items.json", "w"))
>>>
adds to the output of earlier runs
--- an estimator that is fitted for an error bar
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import cross_val_score
forest = RandomForestClassifier()
print([cross_val_score(forest, [[0]], [0], n_jobs=2) for _ in range(5)])
>>>
every fit would be alike
--- a split that takes no seed of its own
import os
import numpy as np
rank = os.environ["RANK"]
order = np.random.permutation(9)
train, valid = order[:6], order[6:]
print(train, valid)
>>>
the ranks would not agree on the split at main.py:4
--- a rank that only an option holds
import sys, torch
model = torch.nn.Linear(2, 2)
torch.distributed.init_process_group("gloo", rank=int(sys.argv[1]))
print(model(torch.randn(2)))
>>>
the rank is not known before main.py:3
--- a draw before the user's seed is known
import argparse, random
rows = random.sample(range(9), 9)
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int, default=1)
args = parser.parse_args()
random.seed(args.seed)
print(rows, random.random())
>>>
a constant beside it would not follow it
--- a library that only one branch loads
import sys
def main():
    if sys.argv[1:]:
        import torch
        print(torch.rand(1))
if __name__ == "__main__":
    main()
>>>
loads `torch` on some paths only
"""


@pytest.mark.parametrize("case", **cases(FIXED))
def test_the_lines_that_change(tmp_path, case):
    project, lines = case.split(">>>\n")
    write(tmp_path, project)
    assert fix(tmp_path, "--ignore", "determinism-off") == lines.splitlines()
    assert d9mlint(tmp_path, "--ignore", "determinism-off").status == 0


@pytest.mark.parametrize("case", **cases(UNSAFE))
def test_the_help_says_why_a_fix_is_unsafe(tmp_path, case):
    project, reason = case.split(">>>\n")
    write(tmp_path, project)
    assert fix(tmp_path) == []
    assert reason.strip() in d9mlint(tmp_path).out
    assert json.loads(d9mlint(tmp_path, "--output-format", "json").out)[0]["fix"]["applicability"] == "unsafe"


def test_an_option_that_feeds_two_generators_keeps_them_apart(tmp_path):
    parser = 'import argparse, random\nparser = argparse.ArgumentParser()\nparser.add_argument("--seed", type=int)\n'
    draws = "print(random.Random(args.seed).random(), random.Random(args.seed).random())\n"
    write(tmp_path, f"{parser}args = parser.parse_args()\n{draws}")
    assert output(tmp_path) != output(tmp_path)
    fix(tmp_path)
    assert output(tmp_path) == output(tmp_path)
    assert len(set(output(tmp_path).split())) == 2


def test_a_fix_is_not_made_without_the_edit_that_it_needs_in_another_file(tmp_path):
    write(tmp_path, next(case for case in cases(FIXED)["argvalues"] if "names.py" in case).split(">>>")[0])
    assert fix(tmp_path, "main.py") == []


def test_the_summary_names_each_change_and_what_it_costs(tmp_path):
    search = "optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0)).optimize(print, n_jobs=4)"
    write(tmp_path, f"import os, optuna, random\nprint(random.random())\nprint(os.listdir()[0])\n{search}\n")
    lines = d9mlint(tmp_path, "--fix").out.splitlines()
    text = (tmp_path / "main.py").read_text().splitlines()
    rows = [int(line.split(":")[1]) for line in lines[:3]]
    for row, word in zip(rows, ("random.seed(", "sorted(", "n_jobs=1"), strict=True):
        assert word in text[row - 1]
    assert f"note: This work is no longer done in parallel, so it may take longer (main.py:{rows[2]})." in lines
    assert lines[-1].endswith("`d9mlint verify -- python main.py`.")


def test_a_generator_of_a_library_with_no_table_is_seeded_on_request(tmp_path):
    write(tmp_path, "import dice\nfor _ in range(2):\n    print(dice.Die(6).roll())\n")
    script = tmp_path / "main.py"
    repaired = repair(script, generators=[Made(script, 3)])
    assert not repaired.after and "no edit" in repaired.refused[0]  # Which of the calls makes it is not known.
    write(tmp_path, "import dice\nfor _ in range(2):\n    die = dice.Die(6)\n    print(die.roll())\n")
    text = repair(script, generators=[Made(script, 3, "seed")]).after[script.resolve()].text
    assert "dice.Die(6, seed=random.getrandbits(32))" in text and "random.seed(SEED)" in text
    assert "seed" not in script.read_text()


SPLIT_ELSEWHERE = """
import os, sys
import torch
from rows import Rows
{seeding}
rows = Rows()
rows.setup()
print(os.environ["RANK"], rows.held_out, torch.rand(1))
# file: rows.py
import random, torch
class Rows:
    def setup(self):
        self.held_out = {split}
"""
OPTIONAL_SEED = """
import argparse, {module}
parser = argparse.ArgumentParser()
parser.add_argument("--seed", type=int)
args = parser.parse_args()
if args.seed is not None:
    {module}.{function}(args.seed)
"""


@pytest.mark.parametrize("asked", ["seed_entry", "seeded_guard"])
def test_seeds_for_each_rank_on_request_leave_all_ranks_one_split(tmp_path, asked):
    def repaired(seeding="", split="list(torch.utils.data.random_split(range(9), [6, 3])[1])"):
        write(tmp_path, SPLIT_ELSEWHERE.format(seeding=seeding, split=split))
        found = repair(tmp_path / "main.py", **{asked: True})
        return {path.name: file.text for path, file in found.after.items()}, " ".join(found.refused)

    files, _ = repaired()
    assert 'SEED + int(os.environ.get("RANK", 0))' in files["main.py"]
    assert "[6, 3], generator=torch.Generator().manual_seed(42))" in files["rows.py"]
    files, _ = repaired(OPTIONAL_SEED.format(module="lightning", function="seed_everything"))
    assert 'manual_seed(int(os.getenv("PL_GLOBAL_SEED", 42)))' in files["rows.py"]
    for files, refused in (
        repaired(OPTIONAL_SEED.format(module="torch", function="manual_seed")),  # The split would not follow `--seed`.
        repaired(split="random.sample(range(9), 3)"),
    ):
        assert not files and "the ranks would not agree on the split at" in refused


@pytest.mark.parametrize(
    ("parameter", "seed", "argument"),
    [
        ("seed", "seed", "given.seed"),
        ("seed", "seed", "**vars(given)"),
        ("cfg", "cfg.seed", "given"),
        ("cfg", "cfg['seed']", "vars(given)"),
    ],
)
def test_trials_that_take_a_seed_of_none_go_on_differing(tmp_path, parameter, seed, argument):
    source = f"import argparse, random\ndef trial({parameter}):\n    return random.Random({seed}).random()\n"
    source += "parser = argparse.ArgumentParser()\nparser.add_argument('--seed', type=int)\n"
    source += f"given = parser.parse_args()\nfor _ in range(3):\n    print(trial({argument}))\n"
    write(tmp_path, source)
    assert d9mlint(tmp_path, "--fix").status == 0
    first, second = (output(tmp_path) for _ in range(2))
    assert first == second and len(set(first.split())) == 3


def test_a_script_that_is_launched_once_is_seeded(tmp_path):
    source = "import subprocess\ndef launch():\n    subprocess.run(['python', 'train.py'])\n"
    source += "def main():\n    launch()\nmain()\n# file: train.py\nimport random\nprint(random.random())\n"
    write(tmp_path, source + "# file: all.sh\ngo() {\n  python train.py\n}\ngo\n")
    assert d9mlint(tmp_path, "--fix").status == 0
    assert "random.seed(SEED)" in (tmp_path / "train.py").read_text()


@pytest.mark.parametrize(
    ("work", "is_fixed"),
    [
        ("for _ in range(3):\n    print(fresh())\n    np.random.seed(0)", True),
        ("for _ in range(3):\n    np.random.seed(0)\n    print(fresh())", True),
        ("np.random.seed(0)\nprint(fresh())\nnp.random.seed(0)\nprint(fresh(), fresh())", True),
        ("for _ in range(3):\n    np.random.seed(0)\n    np.random.seed()\n    print(np.random.rand())", True),
        ("for i in (0, 1, 0):\n    np.random.seed(i % 2)\n    np.random.seed()\n    print(np.random.rand())", False),
        ("np.random.seed(0)\nprint(np.random.RandomState().rand())\n" * 3, True),
        ("for _ in range(3):\n    print(fresh())\nfor _ in range(3):\n    np.random.seed(0); random.seed(0)", True),
        ("n = len(__file__)\nfor _ in range(3):\n    np.random.seed(n)\n    print(fresh())", False),
        ("for _ in range(3):\n    random.seed(0)\n    random.seed()\n    print(random.random())", False),
        ("for _ in range(3):\n    print(fresh())\n    np.random.seed(0)\n    random.seed(0)", False),
    ],
)
def test_what_escaped_a_rewound_stream_goes_on_differing(tmp_path, work, is_fixed):
    head = "import random\nimport numpy as np\ndef fresh():\n    return np.random.default_rng().random()\n"
    write(tmp_path, f"{head}{work}\n")
    assert (d9mlint(tmp_path, "--fix").status == 0) == is_fixed
    first, second = (output(tmp_path) for _ in range(2))
    assert (first == second) == is_fixed and len(set(first.split())) == 3
