"""The cause that is named, and what `--fix` does about it. The library here has no table."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from harness import d9mlint, write

LIBRARY = """
# file: ../site-packages/lab.py
import os, random, threading

class Noise:
    def __init__(self, size=1, seed=None):
        self._own = random.Random(seed)
    def __call__(self, x):
        return x + self._own.random()

def jitter(x):
    return x + random.Random().random()

def pick():
    return random.random()

def native():
    return os.urandom(8)

def labels():
    return set("abcdefghijkl")

def build(settings):
    return Noise()

def in_parallel():
    found = []
    (thread := threading.Thread(target=lambda: found.append(os.urandom(8)))).start()
    thread.join()
    return found
"""


@pytest.fixture
def lab(project, monkeypatch):
    write(project.folder, LIBRARY)
    monkeypatch.setenv("PYTHONPATH", str(project.folder.parent / "site-packages"))
    return project


@pytest.mark.parametrize(
    ("source", "cause", "library"),
    [
        ("noise = lab.Noise(3)  # here\nx = noise(1)\nprint(x)", "library-generator", "lab.Noise"),
        ("x = lab.jitter(1)  # here\nprint(x)", "library-generator", "lab.jitter"),
        ("x = lab.in_parallel()  # here\nprint(x)", "threads", None),
        ("noise = lab.Noise(seed=0)\nx = (noise(1), lab.native())  # here\nprint(x)", "unknown", None),
        ("import time\nx = time.time_ns() % 10**9  # here\nprint(x)", "clock", None),
        ("import uuid\nx = sorted(range(20), key=lambda _: uuid.uuid4())  # here\nprint(x)", "identifier", None),
    ],
)
def test_a_cause_is_named_only_on_evidence(lab, source, cause, library):
    found = lab.difference(f"import lab\n{source}")
    assert (found["cause"], found["library"]) == (cause, library)


def test_the_temporary_name_of_an_atomic_save_is_no_cause(project):
    found = project.difference("""
        import os, random, tempfile
        handle, name = tempfile.mkstemp(dir=".")
        with os.fdopen(handle, "w") as file:
            file.write(str(random.Random().random()))  # here
        os.replace(name, "score")
    """)
    assert found["file"] == "score" and "`random.Random()`" in found["why"]


def test_the_settings_line_that_names_the_class(lab):
    found = lab.difference("""
        import json, lab
        noise = lab.build(json.load(open("train.json")))  # here
        print(noise(1))
        # file: train.json
        {"rate": 1,
         "noise": "lab.Noise"}
    """)
    assert found["settings"] == {"filename": str(lab.folder / "train.json"), "row": 2}


def test_a_seed_that_the_settings_leave_out_is_the_line(project):
    found = project.difference("""
        import json, random
        settings = json.load(open("train.json"))
        if settings["seed"] is not None:
            random.seed(settings["seed"])
        print(random.random())
        # file: train.json
        {"rate": 1,
         "seed": null}
    """)
    assert found["location"] == {"filename": str(project.folder / "train.json"), "row": 2}
    assert found["path"][0]["row"] == 5


def test_another_scripts_finding_is_no_suspect(lab):
    found = lab.difference("import lab\nprint(lab.native())\n# file: other.py\nimport random\nprint(random.random())")
    assert "other.py" not in json.dumps(found)


def test_an_installed_program_has_no_line_of_the_users(lab):
    (lab.folder / "../site-packages/tool.py").write_text("import random\nopen('out', 'w').write(str(random.random()))")
    assert lab.difference(None, command=("-m", "tool"))["location"] is None


def fixed(project, source):
    result = project.run(source, "--fix", "--output-format", "json")
    return result.status, json.loads(result.out), (project.folder / "main.py").read_text()


@pytest.mark.parametrize(
    ("source", "edit"),
    [
        ("print(lab.pick())", "random.seed("),
        ("noise = lab.Noise(3)\nprint(noise(1))", "lab.Noise(3, seed="),
        ("print(lab.jitter(1))", "d9m.enable(seed="),
        ("names = lab.labels()\nprint([name for name in names])", "in sorted(names)"),
    ],
)
def test_fix_needs_no_table(lab, source, edit):
    status, verdict, text = fixed(lab, f"import lab\n\n{source}\n")
    assert (status, verdict["verdict"]) == (0, "identical") and edit in text and edit in verdict["diff"]
    plain = [subprocess.run([sys.executable, "main.py"], cwd=lab.folder, capture_output=True, timeout=60) for _ in "ab"]
    assert plain[0].stdout == plain[1].stdout != b""


def test_fix_says_each_consequence_once(lab):
    printed = lab.run("import random\n\nimport lab\n\nprint(random.random())\nprint(lab.jitter(1))\n", "--fix").out
    assert printed.count("  fixed: ") == 2 and printed.count("now need different seeds") == 1


def test_an_edit_that_removes_no_cause_is_taken_back(lab):
    status, verdict, text = fixed(lab, source := "import lab\n\nprint(lab.native())\n")
    assert (status, text, verdict["fixes"], verdict["difference"]["location"]["row"]) == (1, source, [], 3)


def test_an_edit_that_breaks_the_command_is_taken_back(project):
    source = "import random\n\nassert len(open(__file__).readlines()) == 4\nprint(random.random())\n"
    status, verdict, text = fixed(project, source)
    assert (status, text) == (1, source)
    assert any("the command fails with it: AssertionError" in note for note in verdict["notes"])


def test_a_command_that_fails_by_itself_is_left_as_it_was(project):
    result = project.run(source := "import random\nprint(random.random())\nraise ValueError('no data')\n", "--fix")
    assert result.status == 2 and "no data" in result.err
    assert (project.folder / "main.py").read_text() == source


@pytest.mark.skipif(os.name != "posix", reason="needs a shell")
def test_fix_finds_the_script_behind_a_launcher(project):
    write(
        project.folder,
        f"import random\nprint(random.random())\n# file: go.sh\n{sys.executable} main.py\n",
    )
    result = d9mlint(project.folder, "verify", "--fix", "--", "sh", "go.sh")
    assert result.status == 0 and "+++ b/main.py" in result.out and "round 2: running" in result.err


def test_a_notebook_is_located_and_fixed_and_keeps_its_outputs(project):
    pytest.importorskip("nbclient"), pytest.importorskip("ipykernel")
    stored = [{"name": "stdout", "output_type": "stream", "text": ["from another day\n"]}]
    sources = ["import random", "", "%%time\nsum(range(9))", "\ny = 1\nx = random.random()", "x"]
    cells = [
        {"cell_type": "code", "id": f"c{at}", "metadata": {}, "execution_count": 1, "outputs": stored, "source": source}
        for at, source in enumerate(sources)
    ]
    (path := project.folder / "fit.ipynb").write_text(
        json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 5})
    )
    verdict = json.loads(d9mlint(project.folder, "verify", "fit.ipynb", "--output-format", "json").out)
    assert verdict["difference"]["location"] == {"filename": str(path), "cell": 4, "row": 3}
    assert d9mlint(project.folder, "verify", "--fix", "fit.ipynb").status == 0
    assert "random.seed(" in path.read_text()
    assert [cell["outputs"] for cell in json.loads(path.read_text())["cells"]] == [stored] * 5


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc fills new memory on request")
def test_memory_that_happens_to_hold_zeros_is_no_pass(project):
    source = "import numpy as np\ncounts = np.empty(2**23)  # here\nprint(counts.sum())\n"  # It gets fresh pages.
    found = project.difference(source)
    assert (found["cause"], found["rule"], found["runs"]) == ("memory", "uninitialised-memory", ["run 2", "run 3"])
    assert project.identical(source.replace("empty", "zeros"))["runs"] == 2


def test_a_set_with_two_orders_is_no_pass_half_the_time(project):
    source = 'names = list({"cat", "dog"})  # here\nprint(names.index("cat"))\n'
    assert [project.difference(source)["cause"] for _ in range(3)] == ["hash-order"] * 3


def test_short_runs_do_not_share_a_seed_from_the_clock(project):
    found = project.difference("import random, time\nrandom.seed(int(time.time()))  # here\nprint(random.random())\n")
    assert found["rule"] == "entropy-seed"


def test_a_race_that_the_check_reports_gets_more_runs_to_show(project):
    source = """
        import os
        from concurrent.futures import ThreadPoolExecutor, as_completed

        os.mkdir(f"../{(run := len(os.listdir('..')))}")
        with ThreadPoolExecutor(2) as pool:
            print([each.result() for each in as_completed([pool.submit(abs, -1) for _ in range(2)])], run == 4)
    """
    verdict = project.verdict(source)
    assert (verdict["verdict"], verdict["runs"]) == ("different", 4)


def test_a_finding_that_the_runs_do_not_show_is_noted(project):
    source = "import os\nnames = os.listdir('data')\nprint(names[:1])\n# file: data/a\n# file: data/b\n"
    assert any("still reports main.py:2 (unsorted-listing)" in note for note in project.identical(source)["notes"])


@pytest.mark.skipif(sys.platform != "linux", reason="only glibc fills new memory on request")
def test_a_command_that_fails_on_other_memory_says_so(project):
    result = project.run("import numpy as np\ncounts = np.empty(2**23)\nprint(counts.sum())\nassert not counts.any()\n")
    assert result.status == 2 and "MALLOC_PERTURB_=192, which tests the finding at main.py:2" in result.err


@pytest.mark.parametrize(
    ("command", "is_fixed"),
    [
        ("xargs -a members -n1 PYTHON main.py", False),
        ("sh -c 'PYTHON main.py a; PYTHON main.py b'", False),
        ("sh -c 'PYTHON main.py a --seed 1; PYTHON main.py b --seed 2'", True),
    ],
)
def test_the_members_that_a_command_starts_go_on_differing(project, command, is_fixed):
    source = "import argparse, random\nparser = argparse.ArgumentParser()\nparser.add_argument('out')\n"
    source += "parser.add_argument('--seed', type=int, default=0)\nargs = parser.parse_args()\n"
    (project.folder / "main.py").write_text(source + "open(args.out, 'w').write(str(random.random()))\n")
    (project.folder / "members").write_text("a b")
    result = d9mlint(project.folder, "verify", "--fix", "--", *shlex.split(command.replace("PYTHON", sys.executable)))
    assert (project.folder / "a").read_text() != (project.folder / "b").read_text()
    assert result.status == (not is_fixed)
    assert ("on just one of them" in " ".join(result.out.split())) != is_fixed
    assert ("the command starts `main.py` more than once" in " ".join(result.out.split())) != is_fixed


@pytest.mark.parametrize(
    ("setting", "sweep", "is_fixed"),
    [("seed", "+repeat=1,2", False), ("seed", "seed=1,2", True), ("rate", "rate=1,2", True)],
)
def test_the_jobs_of_a_sweep_in_one_process_go_on_differing(project, setting, sweep, is_fixed):
    pytest.importorskip("hydra")
    source = """
        import hydra, random
        @hydra.main(version_base=None, config_path=".", config_name="config")
        def main(cfg):
            open(f"{hydra.core.hydra_config.HydraConfig.get().job.num}.txt", "w").write(str(random.random()))
        if __name__ == "__main__":
            main()
    """
    (project.folder / "config.yaml").write_text(f"{setting}: 0\n")
    result = project.run(source, "--fix", command=("main.py", "-m", sweep))
    assert (project.folder / "0.txt").read_text() != (project.folder / "1.txt").read_text()
    assert result.status == (not is_fixed)


def test_a_kernel_is_not_asked_to_shut_down_which_at_times_aborts_it(project):
    pytest.importorskip("nbclient"), pytest.importorskip("ipykernel")
    source = "import atexit\natexit.register(open, 'left', 'w')\n"
    source += "get_ipython().kernel.do_shutdown = lambda restart: open('asked', 'w')"
    cell = {"cell_type": "code", "id": "c", "metadata": {}, "execution_count": 1, "outputs": [], "source": source}
    (project.folder / "fit.ipynb").write_text(
        json.dumps({"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5})
    )
    d9mlint(project.folder, "verify", "--runs", "1", "--save", "../trace", "fit.ipynb")
    assert sorted(os.listdir(project.folder)) == ["fit.ipynb", "left"]
