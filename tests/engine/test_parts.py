"""A large project in parts, and the parts in several processes."""

import os
import re
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest.mock import Mock

import pytest
from check_shapes import call_lattice, import_cycle
from harness import cases, d9mlint, findings, fix, write

from d9mlint.analysis import parts
from d9mlint.checks import RULES
from d9mlint.engine import workers
from d9mlint.engine.workers import Job
from d9mlint.source.files import SourceFile
from d9mlint.source.project import open_projects
from d9mlint.source.search import matches

DRAW = "import random\nprint(random.random())  # finding: unseeded-rng\n"
THREE = f"# file: pyproject.toml\n# file: a/one.py\n{DRAW}# file: b/two.py\n{DRAW}# file: c/three.py\n{DRAW}"


@pytest.fixture(autouse=True)
def every_project_is_large(monkeypatch):
    monkeypatch.setattr(parts, "LARGE", 0)


def split(folder):
    (folder / "pyproject.toml").touch()
    (project,) = open_projects([str(folder)], {}, RULES, pytest.fail)
    return sorted(sorted(path.name for path in part.files) for part in parts.parts_of(project))


@pytest.mark.parametrize(
    "code",
    **cases("""
--- plain
import os, shared as s
--- from
from shared import x
--- in a function, after another statement
def f(): x = 1; from shared import (x)
--- continued
import os, \\
    shared
--- continued before the keyword
from shared \\
    import x
--- by its folder
import b.shared
--- relative
from ..b import shared
--- relative, without spaces
from..b.shared import*
"""),
)
def test_an_import_joins_two_folders(tmp_path, code):
    write(tmp_path, f"# file: a/user.py\n{code}# file: b/shared.py\nx = 1\n# file: c/apart.py\nimport os\n")
    assert split(tmp_path) == [["apart.py"], ["shared.py", "user.py"]]


def test_each_folder_means_its_own_module_of_a_name(tmp_path):
    write(tmp_path, "".join(f"# file: {x}/{x}.py\nimport util\n# file: {x}/util.py\n" for x in "ab"))
    assert split(tmp_path) == [["a.py", "util.py"], ["b.py", "util.py"]]


def test_code_stays_with_all_below_it_unless_it_is_tooling(tmp_path):
    write(tmp_path, "# file: setup.py\n# file: a/train.py\n# file: a/models/net.py\n# file: b/other.py\n")
    assert split(tmp_path) == [["net.py", "train.py"], ["other.py"], ["setup.py"]]


def test_only_the_edited_part_is_analysed_again(tmp_path, analysed):
    expected = write(tmp_path, THREE)
    assert findings(tmp_path) == expected
    analysed.clear()
    (tmp_path / "b/two.py").write_text("print(2)\n")
    assert findings(tmp_path) == expected[::2]
    assert analysed == [["two.py"]]


def test_only_the_parts_with_a_named_file_are_analysed(tmp_path, analysed):
    expected = write(tmp_path, THREE)
    assert findings(tmp_path, "a") == expected[:1]
    assert analysed == [["one.py"]]


def test_parts_are_fixed_together(tmp_path):
    write(tmp_path, THREE)
    assert fix(tmp_path).count("+random.seed(SEED)") == 3


@pytest.mark.parametrize("start", [workers.START, *["spawn"] * (sys.version_info >= (3, 11))])
def test_a_worker_finds_what_one_process_does(tmp_path, monkeypatch, start):
    cell = '{"cells": [{"cell_type": "code", "source": "import random\\nprint(random.random())"}]}'
    others = f"# file: d/n.ipynb\n{cell}\n# file: e/bad.py\n1 1\n# file: e/test_bad.py\ndef test_it(:\n"
    write(tmp_path, f"{THREE}{others}# file: f/pickle.py\nopen('ran', 'w')\n")
    serial = d9mlint(tmp_path / "f", "..", "--no-cache", "--output-format", "json")
    assert serial.out.count('"unseeded-rng"') == 4 and serial.err.count("syntax error") == 2
    # A new Python would take `pickle.py` from a relative entry, and would run pytest's own script again.
    monkeypatch.setattr(sys, "path", list(filter(os.path.isabs, sys.path)))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
    monkeypatch.setattr(workers, "START", start)
    monkeypatch.setenv("PYTHONSAFEPATH", "")

    def run_all_in_a_worker(jobs):
        taken = workers._shared_flags(len(jobs))
        with workers._start(dict(enumerate(jobs)), taken) as pipe:
            assert pipe.poll(120)
            for number, result in pipe.recv().items():
                jobs[number].result = result

    monkeypatch.setattr(workers, "run", run_all_in_a_worker)
    assert d9mlint(tmp_path / "f", "..", "--output-format", "json") == serial
    assert not (tmp_path / "f/ran").exists()


@pytest.mark.parametrize("fault", ["raise ValueError", "os._exit(1)"])
def test_a_job_that_fails_in_a_worker_is_done_here(monkeypatch, tmp_path, fault):
    monkeypatch.setattr(workers, "cores", lambda: 2)
    monkeypatch.setattr(workers, "PER_WORKER", 1)
    mark = tmp_path / "tried"
    code = f"import os\nif os.getpid() != {os.getpid()}:\n    open({str(mark)!r}, 'w').close()\n    {fault}"
    wait = f"import os, time\nfor _ in range(3000):\n    os.path.exists({str(mark)!r}) or time.sleep(0.01)"
    jobs = [Job(partial(exec, wait, {}), 2), Job(partial(eval, f"exec({code!r}) or 'done'", {}), 1)]
    workers.run(jobs)
    assert (mark.exists(), jobs[1].result, jobs[1].error) == (True, "done", None)


@pytest.mark.parametrize("step", ["_shared_flags", "_start"])
def test_jobs_are_done_here_if_no_worker_can_start(monkeypatch, step):
    monkeypatch.setattr(workers, "count_for", lambda _: 2)
    monkeypatch.setattr(workers, step, Mock(side_effect=OSError))
    jobs = [Job(partial(str, size), size) for size in range(3)]
    workers.run(jobs)
    assert [job.outcome() for job in jobs] == ["0", "1", "2"]


def test_the_results_that_die_with_a_worker_are_made_again(monkeypatch):
    parent = os.getpid()

    def action(size):
        if size % 5 == 0 and os.getpid() != parent:
            os._exit(1)
        return size

    monkeypatch.setattr(workers, "count_for", lambda _: 3 * (workers.START == "fork"))
    start = workers._start
    monkeypatch.setattr(workers, "_start", lambda *given: (pipe := start(*given)).poll(60) and pipe)
    jobs = [Job(partial(action, size), size) for size in range(20)]
    workers.run(jobs)
    assert [job.outcome() for job in jobs] == list(range(20))


@pytest.mark.parametrize(("shape", "size"), [(call_lattice, 150), (import_cycle, 200)])
def test_tangled_calls_and_imports_come_to_an_end(tmp_path, shape, size):
    shape(tmp_path, size)
    assert [rule for _, _, rule in findings(tmp_path)] == ["unseeded-rng"]


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (r"\bjit\.script|\bto_torchscript\b", "m.to_torchscript()"),
        (r"\bprepare_(qat_)?fx\b", "prepare_fx"),
        (r"colou?r_of|x{0,2}yz", "color_of"),
        (r"longest*|other", "longes"),
        (r"[|(]longword|b", "b"),
        (r"a[]bcdef]g", "a]g"),
        (r"(?i)SEED", "seed"),
        (r"\x41bcdef", "Abcdef"),
        (r"(?!longer)a\b", "a"),
        (r"a{1000}|b", "a" * 1000),
    ],
)
def test_the_quick_test_before_a_search_loses_no_match(pattern, text):
    assert matches(re.compile(pattern), SourceFile(Path("a.py"), text))
    assert not matches(re.compile(pattern), SourceFile(Path("a.py"), "# None."))


def test_a_small_project_starts_no_worker(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(workers, "cores", lambda: 8)
    monkeypatch.setattr(workers, "_start", lambda *_: started.append(1))
    assert write(tmp_path, THREE) == findings(tmp_path)
    assert not started
