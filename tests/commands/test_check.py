import json
import os
import subprocess
import sys

import pytest
from harness import SEEDED_ELSEWHERE, commit_all, d9mlint, findings, fix, sources, write

from d9mlint import __version__
from d9mlint.checks import RULES

FLAKY = "import random\nprint(random.random())\n"
SPLIT = f"{SEEDED_ELSEWHERE}# file: other.py\nprint(1)\n"


def test_full_output(tmp_path):
    write(tmp_path, "import random\nprint('é',\trandom.random())\n")
    assert d9mlint(tmp_path, "check") == (
        1,
        "main.py:2:12: unseeded-rng [*] `random.random()` draws from Python's `random`, which `main.py` never seeds\n"
        "  |\n"
        "2 | print('é',  random.random())\n"
        "  |             ^^^^^^^^^^^^^^^\n"
        "  = help: Call `random.seed(seed)` once, at the start of `main.py`\n"
        "\n"
        "Found 1 problem.\n"
        "[*] 1 fixable with `--fix`.\n",
        "",
    )


def test_concise_output_and_the_summary_of_a_fix(tmp_path):
    write(tmp_path, FLAKY)
    assert len(d9mlint(tmp_path, "--output-format", "concise").out.splitlines()) == 3
    assert d9mlint(tmp_path, "--fix") == (
        0,
        "main.py:3: Add `random.seed(SEED)`\n"
        "Found 1 problem (1 fixed, 0 left).\n"
        "note: Runs that should differ from each other now need different seeds (main.py:3).\n"
        "To see whether two runs agree, run `d9mlint verify -- python main.py`.\n",
        "",
    )
    assert d9mlint(tmp_path) == (0, "No nondeterminism found.\n", "")


def test_json_has_ruffs_shape(tmp_path):
    write(tmp_path, FLAKY)
    (found,) = json.loads(d9mlint(tmp_path, "--output-format", "json").out)
    assert found["code"] == "unseeded-rng"
    assert found["filename"] == str(tmp_path / "main.py")
    assert (found["location"], found["end_location"]) == ({"row": 2, "column": 7}, {"row": 2, "column": 22})
    start = {"row": 2, "column": 1}
    assert found["fix"]["applicability"] == "safe"
    assert found["fix"]["edits"] == [
        {"content": "SEED = 42\nrandom.seed(SEED)\n", "location": start, "end_location": start}
    ]


def test_a_diff_changes_nothing_and_git_can_apply_it(tmp_path):
    write(tmp_path, FLAKY.rstrip())
    before = sources(tmp_path)
    result = d9mlint(tmp_path, "--diff")
    assert (result.status, sources(tmp_path)) == (1, before)
    subprocess.run(["git", "apply"], cwd=tmp_path, input=result.out, text=True, check=True)
    assert d9mlint(tmp_path).status == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(("no_color", "is_coloured"), [("", True), ("1", False)])
def test_colour_on_a_terminal(tmp_path, no_color, is_coloured):
    write(tmp_path, FLAKY)
    reader, terminal = os.openpty()
    env = os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}
    subprocess.run([sys.executable, "-m", "d9mlint"], cwd=tmp_path, env=env, stdout=terminal, check=False)
    shown = os.read(reader, 10_000)
    os.close(reader)
    os.close(terminal)
    assert b"unseeded-rng" in shown
    assert (b"\x1b[" in shown) == is_coloured


def test_version_and_the_list_of_rules(tmp_path):
    assert [line.split()[0] for line in d9mlint(tmp_path, "rule").out.splitlines()] == list(RULES)
    done = subprocess.run([sys.executable, "-m", "d9mlint", "--version"], capture_output=True, text=True, check=True)
    assert done.stdout == f"d9mlint {__version__}\n"


@pytest.mark.parametrize(
    ("setting", "flags", "status"),
    [
        ('ignore = ["unseeded-rng"]', (), 0),
        ('select = ["late-seed"]', (), 0),
        ('select = ["late-seed"]', ("--select", "late-seed,unseeded-rng"), 1),
        ('exclude = ["main.*"]', ("main.py",), 0),
        ("", ("--ignore", "unseeded-rng"), 0),
    ],
)
def test_settings_and_flags(tmp_path, setting, flags, status):
    write(tmp_path, f"{FLAKY}# file: pyproject.toml\n[tool.d9mlint]\n{setting}\n")
    assert d9mlint(tmp_path, *flags).status == status


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("  # d9mlint: ignore[unseeded-rng]", 0),
        ("  # noqa: T201  # d9mlint: ignore[late-seed, unseeded-rng] On purpose.", 0),
        ("  # d9mlint: ignore[late-seed]", 1),
        ('; "# d9mlint: ignore[unseeded-rng]"', 1),
    ],
)
def test_a_suppressed_line_is_neither_reported_nor_fixed(tmp_path, ending, status):
    write(tmp_path, f"{FLAKY.rstrip()}{ending}\n")
    assert d9mlint(tmp_path).status == status
    assert bool(fix(tmp_path)) == status


def test_ignored_files_and_environments_are_skipped_unless_named(tmp_path):
    folders = ["scratch", "env", "lib/site-packages"]
    write(tmp_path, "print(1)\n" + "".join(f"# file: {folder}/a.py\n{FLAKY}" for folder in folders))
    (tmp_path / "env" / "pyvenv.cfg").touch()
    (tmp_path / ".gitignore").write_text("scratch/\n")
    commit_all(tmp_path)
    assert findings(tmp_path) == []
    for folder in folders:
        assert (
            findings(tmp_path, folder)
            == findings(tmp_path, f"{folder}/a.py")
            == [(f"{folder}/a.py", 2, "unseeded-rng")]
        )


def test_one_named_file_is_judged_with_the_whole_project(tmp_path):
    write(tmp_path, SPLIT)
    commit_all(tmp_path)
    assert findings(tmp_path, "data.py") == []
    (tmp_path / "seeds.py").write_text("def start():\n    pass\n")
    for name in ("main.py", "seeds.py", "data.py"):
        assert findings(tmp_path, name) == [("data.py", 3, "unseeded-rng")]
    assert findings(tmp_path, "other.py") == []


def test_a_module_that_git_ignores_may_seed(tmp_path):
    write(tmp_path, f"import local\n{FLAKY}# file: local.py\nSEED = 0\n# file: .gitignore\nlocal.py\n")
    commit_all(tmp_path)
    assert findings(tmp_path) == []


def test_a_diff_has_the_files_own_bytes(tmp_path):
    script = tmp_path / "a b.py"
    script.write_bytes(f"# coding: latin-1\r\n# é\r\n{FLAKY}".encode("latin-1"))
    diff = subprocess.run([sys.executable, "-m", "d9mlint", "--diff"], cwd=tmp_path, capture_output=True).stdout
    subprocess.run(["git", "apply"], cwd=tmp_path, input=diff, check=True)
    assert b"# \xe9\r\nimport random\nSEED = 42" in script.read_bytes()


def test_only_named_files_are_edited(tmp_path):
    write(tmp_path, SPLIT.replace("random.seed(0)", "pass"))
    assert fix(tmp_path, "data.py") == []
    assert fix(tmp_path, "main.py") == ["+import random", "+SEED = 42", "+random.seed(SEED)"]


@pytest.mark.parametrize("name", ["run", "verify", "census"])
def test_a_folder_may_have_a_commands_name(tmp_path, name):
    write(tmp_path, f"# file: {name}/main.py\nimport random\nprint(random.random())\n")
    assert "unseeded-rng" in d9mlint(tmp_path, name).out
    assert "+random.seed(SEED)" in d9mlint(tmp_path, name, "--diff").out
    with pytest.raises(SystemExit) as stopped:
        d9mlint(tmp_path, name, "--help")
    assert stopped.value.code == 0
