"""Fixes by their whole output. Each case is the program, a line `>>>`, and what it becomes."""

import pytest
from harness import cases, d9mlint, fix, write
from hypothesis import given, settings
from hypothesis import strategies as st

CASES = '''
--- after the docstring and __future__
#!/usr/bin/env python
"""Doc."""
from __future__ import annotations

from sklearn.utils import shuffle

# Mix the rows.
print(shuffle([1, 2]))
>>>
#!/usr/bin/env python
"""Doc."""
from __future__ import annotations

import random

import numpy as np
from sklearn.utils import shuffle

SEED = 42
random.seed(SEED)
np.random.seed(SEED)

# Mix the rows.
print(shuffle([1, 2]))
--- new imports share a blank line, and a comment stays apart from a new line
import keras

# The model.
model = keras.Sequential([keras.layers.Conv2D(1, 1)])
print(model.fit(1, 2).history)
# file: requirements.txt
tensorflow==1.15.0
keras==2.2.4
>>>
import os
import random

import keras
import numpy as np

SEED = 42
random.seed(SEED)
np.random.seed(SEED)

os.environ["TF_CUDNN_DETERMINISTIC"] = "1"

# The model.
model = keras.Sequential([keras.layers.Conv2D(1, 1)])
print(model.fit(1, 2).history)
--- before a decorated definition
import functools
import random


@functools.cache
def draw():
    return random.random()


print(draw())
>>>
import functools
import random

SEED = 42
random.seed(SEED)


@functools.cache
def draw():
    return random.random()


print(draw())
--- the author's alias and constant
from numpy import random as npr

SEED = 7


def main():
    """Train."""
    print(npr.rand())


if __name__ == "__main__":
    main()
>>>
from numpy import random as npr

SEED = 7


def main():
    """Train."""
    npr.seed(SEED)
    print(npr.rand())


if __name__ == "__main__":
    main()
--- a name that is taken
from random import shuffle

random = [1, 2]
shuffle(random)
>>>
import random as _random
from random import shuffle

SEED = 42
_random.seed(SEED)
random = [1, 2]
shuffle(random)
--- the project's helper is completed
import random

import numpy as np


def set_seed(value):
    np.random.seed(value)  # For the data.


set_seed(1)
print(random.random())
>>>
import random

import numpy as np


def set_seed(value):
    np.random.seed(value)  # For the data.
    random.seed(value)


set_seed(1)
print(random.random())
--- a helper that nobody calls
import random


def set_seed(value):
    random.seed(value)


if __name__ == "__main__":
    print(random.random())
>>>
import random

SEED = 42


def set_seed(value):
    random.seed(value)


if __name__ == "__main__":
    set_seed(SEED)
    print(random.random())
--- a body on the line of its header
import random
if __name__ == "__main__": print(random.random())
>>>
import random
SEED = 42
if __name__ == "__main__": random.seed(SEED); print(random.random())
--- a call over several lines
from scipy.stats import qmc

engine = qmc.Sobol(
    d=2,  # Rate and decay.
)
print(engine.random(4))
>>>
from scipy.stats import qmc

SEED = 42
engine = qmc.Sobol(
    d=2,  # Rate and decay.
    rng=SEED,
)
print(engine.random(4))
--- two generators get two seeds
import random

SEED = 1
taken = random.Random(2)
a, b = random.Random(), random.Random()
print(taken.random(), a.random(), b.random())
>>>
import random

SEED = 1
taken = random.Random(2)
a, b = random.Random(SEED), random.Random(f"{SEED}-1")
print(taken.random(), a.random(), b.random())
--- a function that is called twice is not given a seed
import random


def trial(seed=None):
    if seed is not None:
        random.seed(seed)
    return random.random()


print(trial(), trial())
>>>
import random

SEED = 42
random.seed(SEED)


def trial(seed=None):
    if seed is not None:
        random.seed(seed)
    return random.random()


print(trial(), trial())
--- recursion is repetition
import random


def sample(depth):
    return [random.Random().random(), *(sample(depth - 1) if depth else [])]


print(sample(2))
>>>
import random

SEED = 42
random.seed(SEED)


def sample(depth):
    return [random.Random(random.getrandbits(32)).random(), *(sample(depth - 1) if depth else [])]


print(sample(2))
--- a call in an assertion is a second call
import random


def sample():
    return random.Random().random()


first = sample()
assert sample() != first
print(first)
>>>
import random

SEED = 42
random.seed(SEED)


def sample():
    return random.Random(random.getrandbits(32)).random()


first = sample()
assert sample() != first
print(first)
--- a seed does not move above what fills it in
import random

config = {}
print(random.random())
config["seed"] = 3
random.seed(config["seed"])
>>>
import random

SEED = 42
random.seed(SEED)
config = {}
print(random.random())
config["seed"] = 3
random.seed(config["seed"])
--- a scratch name goes on varying
import os
import random

os.mkdir(f"run-{random.randrange(999)}")
print(random.random())
>>>
import os
import random

SEED = 42
random.seed(SEED)
os.mkdir(f"run-{random.SystemRandom().randrange(999)}")
print(random.random())
--- a suppressed stream is left alone
import random

import numpy as np

print(random.random())  # d9mlint: ignore[unseeded-rng]
print(np.random.rand())
>>>
import random

import numpy as np

SEED = 42
np.random.seed(SEED)
print(random.random())  # d9mlint: ignore[unseeded-rng]
print(np.random.rand())
--- futures that the loop removes
from concurrent.futures import ThreadPoolExecutor, as_completed

futures, rows = {ThreadPoolExecutor().submit(abs, n): n for n in range(9)}, []
for future in as_completed(futures):
    rows.append(futures.pop(future))
print(rows)
>>>
from concurrent.futures import ThreadPoolExecutor

futures, rows = {ThreadPoolExecutor().submit(abs, n): n for n in range(9)}, []
for future in list(futures):
    rows.append(futures.pop(future))
print(rows)
--- an iterator that is taken in parts stays one
import glob
import itertools

paths = glob.iglob("*")
print(list(itertools.islice(paths, 2)), list(paths))
>>>
import glob
import itertools

paths = iter(sorted(glob.iglob("*")))
print(list(itertools.islice(paths, 2)), list(paths))
--- a generator that reseeds itself from entropy
import torch

noise = torch.Generator()
noise.seed()
print(torch.rand(1, generator=noise))
>>>
import torch

SEED = 42
noise = torch.Generator()
noise.manual_seed(SEED)
print(torch.rand(1, generator=noise))
--- MPI ranks
import random

from mpi4py import MPI

print(MPI.COMM_WORLD.reduce(random.random()))
>>>
import random

from mpi4py import MPI

SEED = 42
random.seed(SEED + MPI.COMM_WORLD.Get_rank())
print(MPI.COMM_WORLD.reduce(random.random()))
--- ranks get seeds of their own
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
print(torch.rand(1))
>>>
import random

import torch
import torch.distributed as dist

SEED = 42
dist.init_process_group("gloo")
seed = SEED + dist.get_rank()
random.seed(seed)
torch.manual_seed(seed)
print(torch.rand(1))
--- one subcommand's option is not read for another
import argparse
import random

parser = argparse.ArgumentParser()
parser.add_subparsers().add_parser("train").add_argument("--seed", type=int, default=1)
args = parser.parse_args()
print(random.random())
>>>
import argparse
import random

SEED = 42
random.seed(SEED)
parser = argparse.ArgumentParser()
parser.add_subparsers().add_parser("train").add_argument("--seed", type=int, default=1)
args = parser.parse_args()
print(random.random())
--- a setting that comes through a dict
import optuna

SEARCH = {"n_trials": 9, "n_jobs": 4}
optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0)).optimize(print, **SEARCH)
>>>
import optuna

SEARCH = {"n_trials": 9, "n_jobs": 1}
optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0)).optimize(print, **SEARCH)
--- listings that are iterators
import os
from pathlib import Path

print(next(Path().glob("*")))
print([entry.name for entry in os.scandir()])
>>>
import os
from pathlib import Path

print(next(iter(sorted(Path().glob("*")))))
print([entry.name for entry in sorted(os.scandir(), key=lambda entry: entry.name)])
--- a walk
import os

paths = []
for root, _, files in os.walk("."):
    paths.extend(files)
print(paths)
>>>
import os

paths = []
for root, folders, files in os.walk("."):
    folders.sort()
    files.sort()
    paths.extend(files)
print(paths)
'''

UNFIXED = """
--- sorted is not the built-in
import os
sorted = True
print(os.listdir()[0])
--- the file has its own `sorted`
print(list({"a", None} | {"b"}), sorted := 0)
--- objects in a set that is used as one
class Node:
    pass
nodes = {Node(), Node()}
nodes.add(Node())
print(list(nodes)[0])
--- a seed call in a function that runs repeatedly
import random
def batch(seed=0):
    if seed:
        random.seed(seed)
    return random.random()
print(batch(), batch())
--- the global streams are rewound in the loop
import random, numpy as np
for _ in range(3):
    random.seed(0)
    np.random.seed(0)
    print(np.random.default_rng().random())
--- an optional dependency
try:
    import numpy as np
except ImportError:
    np = None
print(np and np.random.rand())
"""


@pytest.mark.parametrize("case", **cases(CASES))
def test_whole_output(tmp_path, case):
    before, after = case.split(">>>\n")
    write(tmp_path, before)
    fix(tmp_path)
    assert (tmp_path / "main.py").read_text() == after
    assert d9mlint(tmp_path).status == 0


@pytest.mark.parametrize("program", **cases(UNFIXED))
def test_a_finding_stays_where_a_fix_would_do_harm(tmp_path, program):
    write(tmp_path, program)
    assert fix(tmp_path) == []
    assert d9mlint(tmp_path).status == 1


def test_the_seed_flag(tmp_path):
    write(tmp_path, "import random\nprint(random.random())\n")
    assert fix(tmp_path, "--seed", "7") == ["+SEED = 7", "+random.seed(SEED)"]


BEFORE = (
    "import os\nimport random\ndef main():\n>é = 'ü'; names = os.listdir(é)  # ß\n>print(random.choice(names))\nmain()"
)
AFTER = BEFORE.replace("os.listdir(é)", "sorted(os.listdir(é))").replace(
    "def main", "SEED = 42\nrandom.seed(SEED)\ndef main"
)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    indent=st.sampled_from(["\t", "  ", "    "]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "latin-1"]),
    ending=st.booleans(),
    header=st.sampled_from(["", "\f\n", '"""Doc\fstring."""\n']),
)
def test_a_file_keeps_its_form(tmp_path_factory, newline, indent, encoding, ending, header):
    def saved(text):
        text = "# coding: latin-1\n" * (encoding == "latin-1") + header + text + "\n" * ending
        return text.replace(">", indent).replace("\n", newline).encode(encoding)

    folder = tmp_path_factory.mktemp("form")
    (folder / "main.py").write_bytes(saved(BEFORE))
    fix(folder)
    assert (folder / "main.py").read_bytes() == saved(AFTER.replace("SEED =", "\nSEED ="))


@pytest.mark.parametrize("above", ["\n", "\r\n", "\f\n", " # Indented.\n"])
def test_a_coding_line_stays_on_the_second_line(tmp_path, above):
    head = f"{above}# coding: latin-1\n".encode()
    (tmp_path / "main.py").write_bytes(head + b"from numpy.random import rand\nprint('\xe9', rand())\n")
    assert fix(tmp_path) == ["+import numpy as np", "+SEED = 42", "+np.random.seed(SEED)"]
    assert (tmp_path / "main.py").read_bytes().startswith(head)


def test_a_comment_does_not_move_up_to_become_a_coding_line(tmp_path):
    write(
        tmp_path,
        "import time\n\n# Label encoding: one-hot.\nimport random\nrandom.seed(time.time())\nprint(random.random())",
    )
    assert fix(tmp_path, "--unsafe-fixes") == ["-random.seed(time.time())", "+SEED = 42", "+random.seed(SEED)"]


def test_an_f_string_over_several_lines_is_treated_alike_with_any_line_end(tmp_path_factory):
    def changes(newline):
        folder = tmp_path_factory.mktemp("form")
        (folder / "main.py").write_text('import os\nprint(f"""a\n{os.listdir()[0]}""")\n', newline=newline)
        return fix(folder)

    assert changes("\n") == changes("\r\n") == changes("\r")
