"""Several `pyproject.toml` files in one repository."""

import sys

import pytest
from harness import commit_all, d9mlint, findings, fix, write

from d9mlint.checks import RULES
from d9mlint.source.project import open_projects
from d9mlint.tables.index import Tables

FLAKY = "import os, random\nprint(os.listdir()[0], random.random())\n"
MEMBERS = f"""\
{FLAKY}# file: pyproject.toml
[tool.d9mlint]
ignore = ["unsorted-listing"]
exclude = ["heir/old", "vendored"]
entry-points = ["heir/jobs.py:go", "tasks:go"]
# file: tasks.py
def go(): pass
# file: own/pyproject.toml
tool.d9mlint.ignore = ["unseeded-rng"]
# file: own/a.py
{FLAKY}# file: vendored/pyproject.toml
tool.d9mlint.seed = 1
# file: vendored/a.py
{FLAKY}# file: heir/pyproject.toml
# file: heir/old/a.py
{FLAKY}# file: heir/jobs.py
import os, random
def go():
    print(os.listdir()[0], random.random())
"""
SIBLINGS = """
# file: app/pyproject.toml
project = { name = "app", dependencies = ["common"] }
# file: app/train.py
import common
print(common.sample())
# file: libs/common/pyproject.toml
project.name = "common"
# file: libs/common/src/common/__init__.py
from common.data import sample
# file: libs/common/src/common/data.py
import os, random
def sample():
    return random.choice(os.listdir())
"""


def test_a_file_has_its_nearest_settings_however_it_is_named(tmp_path):
    write(tmp_path, MEMBERS)
    expected = [
        ("heir/jobs.py", 3, "unseeded-rng"),
        ("main.py", 2, "unseeded-rng"),
        ("own/a.py", 2, "unsorted-listing"),
    ]
    assert findings(tmp_path) == expected
    assert findings(tmp_path, "main.py", "own/a.py", "heir/jobs.py", "heir/old/a.py") == expected
    assert findings(tmp_path / "heir") == [("jobs.py", 3, "unseeded-rng")]


def test_one_members_bad_settings_do_not_stop_the_others(tmp_path):
    write(tmp_path, MEMBERS.replace("tool.d9mlint.ignore", "tool.d9mlint.ignor"))
    result = d9mlint(tmp_path)
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert result.err.startswith("error: own/pyproject.toml")
    assert "Found 2 problems" in result.out


def test_a_member_reads_the_sibling_that_it_imports(tmp_path):
    write(tmp_path, SIBLINGS)
    commit_all(tmp_path)
    data = "libs/common/src/common/data.py"
    assert findings(tmp_path) == [(data, 3, "unseeded-rng"), (data, 3, "unsorted-listing")]
    assert (data, 3, "unseeded-rng") in findings(tmp_path, "app/train.py")
    assert "+random.seed(SEED)" in fix(tmp_path)
    assert findings(tmp_path) == []


def test_one_fix_settles_every_member(tmp_path):
    draw = "import numpy as np\ndef sample():\n    return np.random.default_rng().random()\n"
    write(tmp_path, SIBLINGS[: SIBLINGS.index("import os")] + draw)
    assert d9mlint(tmp_path, "--fix").status == 0
    assert findings(tmp_path) == []


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_a_file_that_is_linked_into_another_member_is_fixed_once(tmp_path):
    write(tmp_path, f"{FLAKY}# file: app/pyproject.toml\n")
    (tmp_path / "app" / "link.py").symlink_to("../main.py")
    assert "Found 2 problems (2 fixed, 0 left)." in d9mlint(tmp_path, "--fix").out


def test_members_share_one_baseline(tmp_path):
    write(tmp_path, SIBLINGS)
    commit_all(tmp_path)
    for paths in ((), ("libs",), ("app",)):
        assert "Wrote 2 problems" in d9mlint(tmp_path, *paths, "--baseline", "b.json", "--write-baseline").out
    assert d9mlint(tmp_path, "--baseline", "b.json").out.endswith("found.\nThe baseline hides 2 known problems.\n")


@pytest.mark.parametrize(
    ("top", "own", "version"),
    [("[tool.uv.workspace]", "torch<3", (2, 5)), ("", "torch==1.13", (1, 13)), ("", "", (2, 5))],
)
def test_a_members_version_of_torch(tmp_path, top, own, version):
    lock = '# file: uv.lock\n[[package]]\nname = "torch"\nversion = "2.5.1"\n'
    member = f"# file: a/pyproject.toml\n# file: a/requirements.txt\n{own}\n# file: a/a.py\n"
    write(tmp_path, f"# file: pyproject.toml\n{top}\n{lock}{member}")
    (project,) = open_projects([str(tmp_path / "a")], {}, RULES, pytest.fail)
    assert Tables(project).version("torch")[:2] == version


def test_a_member_in_the_hook_of_a_linked_worktree(tmp_path, monkeypatch):
    write(tmp_path, "# file: .gitignore\nout/\n# file: own/pyproject.toml\n# file: own/a.py\nprint(1)\n")
    commit_all(tmp_path)
    write(tmp_path, f"# file: own/out/old.py\n{FLAKY}")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(tmp_path / ".git/index"))
    assert findings(tmp_path, "own") == []
