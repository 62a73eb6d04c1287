"""Programs made from parts are fixed and then run: a safe fix makes runs agree, and leaves the experiment as it was.

`FIX_EXAMPLES=200 pytest tests/fixes/test_experiment.py` is the long run.
"""

import os
import random
import re
import subprocess
import sys
import textwrap

import pytest
from harness import d9mlint, fix

pytest.importorskip("numpy")

METHODS = ["fork", "fork", "spawn"] if sys.platform == "linux" else ["spawn"] * 3
IMPORTS = ("import random", "import numpy as np")
TASKS = """
def task(number):
    {imports}
    return {draw}


def other_task(number):
    {imports}
    return {draw}


def fresh():
    {imports}
    return np.random.default_rng().random()
"""
DRAWS = ["random.random()", "np.random.rand()", "np.random.default_rng().random()", "random.Random().random()"]
DRAWS += ["np.random.RandomState().rand()", "fresh()"]
STEPS = [
    "out.append({draw})",
    "out.append({draw})",
    "for _ in range(2):\n    out.append({draw})",
    "if len(sys.argv) < 9:\n    out.append({draw})",
    "first, second = np.random.default_rng(), np.random.default_rng()\nout += [first.random(), second.random()]",
    "np.random.seed(time.time_ns() % 2**32)\nout.append(np.random.rand())",
    "for _ in range(2):\n    random.seed()\n    out.append(random.random())",
    "print(file=open(f'log-{{random.getrandbits(60)}}.name', 'w'))",
]
POOLS = [
    "with spawned.Pool(2) as pool:\n    out += pool.map(task, range(3))",
    "with spawned.Pool(1) as pool:\n    out += pool.map(task, range(2)) + pool.map(other_task, range(2))",
    "with spawned.Pool(2) as pool:\n    for _ in range(2):\n        out += pool.imap(task, [0, 0])",
    "with spawned.Pool(2) as pool:\n    out += pool.starmap(task, [(0,), (0,)])",
    "with spawned.Pool(2) as pool:\n    out += [pool.apply_async(task, (0,)).get() for _ in range(2)]",
    "with ProcessPoolExecutor(2, spawned) as pool:\n    out += [pool.submit(task, 0).result() for _ in range(2)]",
]
PARSER = 'parser = argparse.ArgumentParser()\nparser.add_argument("--size", type=int, default=1)\n{}'
PARSER += "args = parser.parse_args()"
SEEDS = {
    "none": "",
    "a parser": PARSER.format(""),
    "an option": PARSER.format('parser.add_argument("--seed", type=int, default=5)\n'),
    "an option that is None": PARSER.format('parser.add_argument("--seed", type=int, default=None)\n')
    + "\nif args.seed is not None:\n    random.seed(args.seed)",
    "options passed whole": PARSER.format("") + "\n(lambda size: size)(**vars(args))",
    "a constant": "",
}


def script(rng, *, has_pool, has_ranks):
    """Its imports are at the top or inside its functions, and its work in `main()`, under the guard or at the top."""
    layout = rng.choice(["main", "guard"] if has_pool else ["main", "guard", "top"])
    is_local, seed = layout == "main" and rng.random() < 0.3, rng.choice(list(SEEDS))
    steps = [rng.choice(STEPS[:4]), *rng.sample(STEPS, rng.randint(0, 3)), *rng.sample(POOLS, has_pool)]
    rng.shuffle(steps)
    parsing, _, gate = SEEDS[seed].partition("\nif")
    body = [
        parsing,
        "out = []",
        *(IMPORTS if is_local else ()),
        gate and f"if{gate}",
        "rank = os.environ['RANK']" * has_ranks,
    ]
    body += [*(step.format(draw=rng.choice(DRAWS)) for step in steps), "print(*out)"]
    work = "\n".join(filter(None, body))
    head = ["import argparse, multiprocessing, os, sys, time", "from concurrent.futures import ProcessPoolExecutor"]
    head += [*(() if is_local else IMPORTS), "SEED = 5" * (seed == "a constant")]
    head += [f"spawned = multiprocessing.get_context({rng.choice(METHODS)!r})"]
    tasks = TASKS.format(imports="; ".join(IMPORTS) if is_local else "pass", draw=rng.choice(DRAWS[:2]))
    guard, indented = 'if __name__ == "__main__":\n', textwrap.indent(work, "    ")
    ending = {"top": work, "guard": guard + indented, "main": f"def main():\n{indented}\n\n\n{guard}    main()"}
    return "\n".join([*filter(None, head), "", tasks, "", ending[layout], ""])


def values(folder, names, ranks, *arguments):
    """What every rank of every script prints."""
    found = []
    for name, rank in ((name, rank) for name in names for rank in range(ranks)):
        env = os.environ | {"RANK": str(rank), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-B", name, *arguments]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr + (folder / name).read_text()
        found += done.stdout.split()
    return found


def with_another_seed(path):
    """Turn the one seed: the default of the option, or else the constant."""
    text = path.read_text()
    turned, count = re.subn(r'(?m)("--seed", type=int, default=|^SEED = )(\d+)', lambda m: f"{m[1]}9{m[2]}00", text)
    assert count == 1, text
    path.write_text(turned)


@pytest.mark.parametrize("number", range(int(os.environ.get("FIX_EXAMPLES", 8))))
def test_a_fix_keeps_the_experiment(tmp_path, number):
    rng = random.Random(number)
    kind = ["alone", "pool", "ranks", "two scripts"][number % 4]
    names, ranks = ["train.py", "test.py"][: 1 + (kind == "two scripts")], 1 + (kind == "ranks")
    for name in names:
        (tmp_path / name).write_text(script(rng, has_pool=kind == "pool", has_ranks=ranks > 1))
    before = values(tmp_path, names, ranks)
    logs = len(list(tmp_path.glob("*.name")))

    assert fix(tmp_path, "--no-cache")  # It also holds that a second `--fix` changes nothing.
    programs = "\n".join((tmp_path / name).read_text() for name in names)
    after = values(tmp_path, names, ranks)
    assert len(set(after)) == len(after) == len(before), programs
    assert d9mlint(tmp_path, "--no-cache").status == 0, programs
    assert values(tmp_path, names, ranks) == after != before, programs
    assert len(list(tmp_path.glob("*.name"))) == 3 * logs, programs

    for name in names:
        with_another_seed(tmp_path / name)
    assert set(values(tmp_path, names, ranks)).isdisjoint(after), programs
