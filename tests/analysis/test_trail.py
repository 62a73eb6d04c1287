"""The way from an entry point to its draws, through names, registries and other scripts."""

import pytest
from harness import assert_findings, cases, d9mlint, findings, write
from notebooks import notebook

TASK = """
# file: tasks/__init__.py
# file: tasks/blank_task.py
class Blank:
    def go(self):
        return 1
# file: tasks/noisy_task.py
import random
class Noisy:
    def go(self):
        return random.random()  # finding: unseeded-rng
"""

BY_NAME = """
--- a name in a variable
import importlib
name = "tasks." + input() + "_task"
print(importlib.import_module(name).Noisy().go())
--- an option in a formatted name
import argparse, importlib
parser = argparse.ArgumentParser()
parser.add_argument("--task", default="blank")
where = "tasks.{}_task".format(parser.parse_args().task)
print(getattr(importlib.import_module(where), input())().go())
--- a home-made instantiate
import importlib
def build(spec):
    module, name = spec["target"].rsplit(".", 1)
    return getattr(importlib.import_module(module, package=None), name)(**spec.get("params", {}))
print(build({"target": "tasks.noisy_task.Noisy"}).go())
--- the same through __import__
def locate(path):
    parts = path.split(".")
    return getattr(__import__(".".join(parts[:-1]), fromlist=["_"]), parts[-1])
print(locate("tasks.noisy_task.Noisy")().go())
--- a known class of an unknown module
import importlib
print(getattr(importlib.import_module(input()), "Noisy")().go())
--- pydoc
import pydoc
print(pydoc.locate("tasks.noisy_task.Noisy")().go())
--- eval
import tasks.noisy_task
print(eval("tasks.noisy_task.%s" % "Noisy")().go())
--- a relative name
import importlib
print(importlib.import_module(".noisy_task", "tasks").Noisy().go())
"""

SCRIPTS = """
--- a script that only imports another
import train
# file: train.py
import random
print(random.random())  # finding: unseeded-rng
--- a module named like its package
# file: fit/__init__.py
# file: fit/fit.py
import random
def go():
    return random.random()  # finding: unseeded-rng
# file: fit/start.py
import fit
if __name__ == "__main__":
    print(fit.go())
--- a script that only assigns
from lib import train
result = train()
# file: lib.py
import random
def train():
    print(random.random())  # finding: unseeded-rng
--- a function of the running module
import random, sys
def noisy():
    return random.random()  # finding: unseeded-rng
print(getattr(sys.modules[__name__], input())())
--- the subclasses of a class
import random
class Base:
    pass
class Noisy(Base):
    def go(self):
        return random.random()  # finding: unseeded-rng
print({cls.__name__: cls for cls in Base.__subclasses__()}[input()]().go())
--- classes that register as they are defined
import random
KNOWN = {}
class Base:
    def __init_subclass__(cls, name, **rest):
        super().__init_subclass__(**rest)
        KNOWN[name] = cls
class Noisy(Base, name="noisy"):
    def go(self):
        return random.random()  # finding: unseeded-rng
print(KNOWN[input()]().go())
--- runpy
import random, runpy
runpy.run_path("prepare.py", run_name="__main__")
print(random.random())
# file: prepare.py
import random
if __name__ == "__main__":
    random.seed(0)
"""


@pytest.mark.parametrize("text", **cases(BY_NAME))
def test_code_that_is_picked_by_name(tmp_path, text):
    expected = write(tmp_path, text + TASK)
    assert findings(tmp_path, "--strict") == expected


@pytest.mark.parametrize("text", **cases(SCRIPTS))
def test_scripts(tmp_path, text):
    assert_findings(tmp_path, text)


@pytest.mark.parametrize("size", [30, 700])
@pytest.mark.parametrize("kind", ["functions", "classes"])
def test_a_registry_of_any_size(tmp_path, kind, size):
    if kind == "functions":
        entry, use = "@register\ndef f{}():\n    return {}\n", "KNOWN[input()]()"
    else:
        entry, use = "@register\nclass C{}:\n    def go(self):\n        return {}\n", "KNOWN[input()]().go()"
    text = "import random\nKNOWN = {}\ndef register(code):\n    KNOWN[code.__name__] = code\n    return code\n"
    text += "".join(entry.format(n, n) for n in range(size))
    text += entry.format("last", "random.random()  # finding: unseeded-rng")
    assert_findings(tmp_path, f"{text}print({use})\n")


def test_a_spent_budget_does_not_hide_a_missing_seed(tmp_path):
    text = "import numpy as np\n" + "".join(f"def g{n}():\n    return {n}\n" for n in range(4000))
    text += "def make(start):\n" + "    a = 1\n" * 15 + "    return np.random.default_rng(start).random()\n"
    text += "def main():\n" + "".join(f"    g{n}()\n" for n in range(4000)) + "    print(make(1), make(None))\n"
    write(tmp_path, f"{text}main()\n")
    assert [rule for _, _, rule in findings(tmp_path)] == ["entropy-seed"]


def test_a_summary_is_walked_again_where_less_is_seeded(tmp_path):
    seeded = "    print(draw())\n" * 20
    text = "import random\ndef draw():\n    return random.random()\ndef both():\n    return draw()\n"
    text = text.replace("random()\n", "random()  # finding: unseeded-rng\n")
    text += f"def go():\n    return both()\nif input():\n    random.seed(0)\n{seeded.replace('draw', 'go')}"
    assert_findings(tmp_path, f"{text}else:\n    print(go())\n")


@pytest.mark.parametrize(("start", "found"), [("random.seed(0)", []), ("print(1)", ["unseeded-rng"])])
def test_a_notebook_runs_a_script(tmp_path, start, found):
    write(tmp_path, f"# file: setup_run.py\nimport random\n{start}\ndef draw():\n    return random.random()\n")
    (tmp_path / "a.ipynb").write_text(notebook("%run -i ./setup_run.py --fast", "print(draw())"), encoding="utf-8")
    assert [rule for _, _, rule in findings(tmp_path, "--strict")] == found


def test_a_script_that_a_notebook_cannot_find_is_named(tmp_path):
    (tmp_path / "a.ipynb").write_text(notebook("%run gone.py", "import random\nprint(random.random())"))
    assert "`%run gone.py`" in d9mlint(tmp_path).out
