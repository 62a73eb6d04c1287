"""After any edits, a run with the cache prints what a run without it does."""

import ast
import os
import shutil
import sys
from typing import NamedTuple

import pytest
from harness import d9mlint, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from notebooks import notebook

from d9mlint.analysis import parts

PROJECT = """
# file: pyproject.toml
[tool.d9mlint]
extend-libraries = ["dice.toml"]
plain-fixes = false
# file: dice.toml
library = "dice"
modules = ["dice"]
[[call]]
names = ["dice.throw"]
basis = "docs"
draws = "numpy"
# file: requirements.txt
torch==2.13.0
# file: app/train.py
import random, sys, dice, hidden, seeds, tool
from lib import draws, flags
seeds.start()
sys.modules["plugin"].prepare()
print(draws.sample(), dice.roll())
# file: app/late.py
import numpy as np, seeds
print(np.random.rand())
seeds.for_numpy()
# file: app/switched.py
import random
from lib import flags
if flags.is_on():
    print(random.random())
# file: app/seeds.py
import random, numpy as np
def start():
    random.getstate()
def for_numpy():
    np.random.seed(0)
# file: app/tool.py
def prepare():
    return 1
def spare():
    return 2
# file: app/loop.py
import random
for _ in range(3):
    print(random.random())
# file: app/pool.py
import torch
x = torch.rand(1, 1, 9, 9, device="cuda", generator=make(), requires_grad=True)
torch.use_deterministic_algorithms(True)
torch.nn.AdaptiveAvgPool2d(2)(x).sum().backward()
# file: app/lib/__init__.py
# file: app/lib/draws.py
import random
def sample():
    return random.random()
# file: app/lib/flags.py
ON = False
def is_on():
    return ON
def unused():
    return 3
# file: app/lib/extras.py
import os
def names(folder):
    return [folder]
class Shelf:
    def first(self):
        return 4
# file: app/test_things.py
import random
def test_one():
    pass
for _ in range(3):
    print(random.random())
# file: other/main.py
import random
random.seed(1)
print(random.random())
"""


class Edit(NamedTuple):
    """With no `old`, the file comes or goes. Making an edit again takes it back."""

    name: str
    old: str | None
    new: str

    def toggle(self, folder):
        path = folder / self.name
        if self.old is None:
            return path.unlink() if path.exists() else path.write_text(self.new)
        if path.exists():
            status, text = path.stat(), path.read_text()
            old, new = (self.new, self.old) if self.new in text else (self.old, self.new)
            path.write_text(text.replace(old, new, 1))
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


MATTER = {
    "a called function in an imported module": Edit("app/seeds.py", "random.getstate()", "random.seed(0)"),
    "an edit of the same size and time": Edit("other/main.py", "random.seed(1)", "random.sead(1)"),
    "a module's own statement": Edit("app/lib/flags.py", "ON = False", "ON = True"),
    "a module deleted": Edit("app/lib/draws.py", None, "def sample():\n    return 0\n"),
    "a module added": Edit("app/hidden.py", None, "import random\nrandom.seed(0)\n"),
    "a module added outside its folder": Edit("hidden.py", None, "import random\nrandom.seed(0)\n"),
    "an unread function gains a call of interest": Edit("app/lib/extras.py", "[folder]", "os.listdir(folder)[0]"),
    "an unread method gains one": Edit("app/lib/extras.py", "return 4", "return os.listdir('.')[0]"),
    "an unread function imports a script": Edit("app/tool.py", "return 2", "import loop"),
    "an unread function may seed": Edit("app/tool.py", "return 1", "fix_all_the_seeds()"),
    "an unread function changes a global": Edit("app/lib/flags.py", "return 3", "global ON"),
    "an unread function rules out a fix": Edit("app/tool.py", "return 2", "return symbolic_trace"),
    "an unread function stops parsing": Edit("app/lib/flags.py", "return 3", "return 3 3"),
    "a line that a message names moves": Edit("app/seeds.py", "def start", "# Moved.\ndef start"),
    "a finding moves": Edit("app/lib/draws.py", "def sample", "# Moved.\ndef sample"),
    "a suppression": Edit("app/loop.py", "random())", "random())  # d9mlint: ignore[unseeded-rng]"),
    "a test becomes a script": Edit("app/test_things.py", "def test_one", "def one"),
    "a test stops parsing": Edit("app/test_things.py", "    pass", "    pass pass"),
    "a setting": Edit("pyproject.toml", "plain-fixes = false", 'ignore = ["late-seed"]'),
    "a requirement": Edit("requirements.txt", "2.13.0", "1.5.0"),
    "a table": Edit("dice.toml", "dice.throw", "dice.roll"),
}
HARMLESS = {
    "an unread function": Edit("app/tool.py", "return 2", "two = 2\n    return two"),
    "an unread method": Edit("app/lib/extras.py", "return 4", "return 2 + 2"),
    "a comment between statements": Edit("app/lib/flags.py", "def is_on", "\n# Why.\ndef is_on"),
    "a test": Edit("app/test_things.py", "    pass", "    assert True"),
}


@pytest.fixture
def project(tmp_path):
    write(tmp_path, PROJECT)
    return tmp_path


def check(folder, *arguments):
    result = d9mlint(folder, *arguments)
    assert result == d9mlint(folder, "--no-cache", *arguments)
    assert "a bug in d9mlint" not in result.err
    return result


@pytest.mark.parametrize("edit", MATTER.values(), ids=MATTER)
def test_an_edit_that_matters_shows(project, edit):
    before = d9mlint(project, "--output-format", "json")
    edit.toggle(project)
    assert check(project, "--output-format", "json") != before


@pytest.mark.parametrize("edit", HARMLESS.values(), ids=HARMLESS)
def test_a_harmless_edit_costs_no_analysis(project, analysed, edit):
    before = d9mlint(project)
    edit.toggle(project)
    assert check(project) == before
    assert len(analysed) == 1


ARGUMENTS = [(), (), ("app/seeds.py",), ("other",), ("--output-format", "json")]
STEPS = st.tuples(
    st.lists(st.sampled_from([*MATTER.values(), *HARMLESS.values()]), max_size=2), st.sampled_from(ARGUMENTS)
)


@settings(max_examples=6, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(steps=st.lists(STEPS, min_size=4, max_size=6), is_split=st.booleans())
def test_any_sequence_of_edits(project, tmp_path_factory, steps, is_split):
    folder = shutil.copytree(project, tmp_path_factory.mktemp("edits") / "project")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "LARGE", 0 if is_split else parts.LARGE)
        d9mlint(folder)
        for edits, arguments in steps:
            for edit in edits:
                edit.toggle(folder)
            check(folder, *arguments)


def test_stored_findings_give_the_same_fixes(project, analysed):
    d9mlint(project)
    assert '"edits"' in check(project, "--output-format", "json").out
    assert len(analysed) == 1
    assert "+random.seed(SEED)" in check(project, "--diff").out


def test_a_module_that_appears_just_outside_the_project(tmp_path):
    write(tmp_path, "# file: in/pyproject.toml\n# file: in/main.py\nimport random, boot\nprint(random.random())\n")
    assert check(tmp_path / "in").status == 1
    (tmp_path / "boot.py").touch()
    assert check(tmp_path / "in").status == 0


CONFIGURED = """
import hydra
@hydra.main(config_path="conf", config_name="main")
def main(settings):
    print(hydra.utils.instantiate(settings.data))
main()
# file: loading.py
import random
def steady():
    return 1
def shaky():
    return random.random()
# file: conf/main.yaml
defaults: [data: a]
# file: conf/data/a.yaml
_target_: loading.steady
"""


@pytest.mark.parametrize("name", ["a.yaml", "b.yaml"], ids=["edited", "added"])
def test_a_configuration_file(tmp_path, name):
    write(tmp_path, CONFIGURED)
    assert check(tmp_path).status == 0
    (tmp_path / "conf/data" / name).write_text("_target_: loading.shaky\n")
    assert check(tmp_path).status == 1


def test_a_notebook_s_cells(tmp_path):
    draw, seen = "import random\nprint(random.random())", set()
    for above in ([], ["## Title"], ["%run setup.ipynb"], ["seed = ("]):
        (tmp_path / "a.ipynb").write_text(notebook(*above, draw), encoding="utf-8")
        seen.add(check(tmp_path))
    assert len(seen) == 4


def test_a_package_from_another_member_of_a_monorepo(tmp_path):
    app = "import random, shared\nshared.start()\nprint(random.random())\n"
    shared = "import random\ndef start():\n    pass\n"
    write(tmp_path, f"# file: .git/HEAD\n# file: a/pyproject.toml\n# file: a/main.py\n{app}# file: b/pyproject.toml\n")
    for text, status in ((shared, 1), (shared.replace("pass", "random.seed(0)"), 0)):
        (tmp_path / "b/shared.py").write_text(text)
        assert check(tmp_path).status == status


def test_messages_follow_the_working_directory(project):
    assert check(project).out != check(project / "app", "..").out


@pytest.mark.parametrize(("module", "name"), [("d9mlint", "checks/new.py"), ("d9mlint_rules", "libraries/new.toml")])
def test_a_change_in_d9mlint_itself(project, tmp_path_factory, monkeypatch, analysed, module, name):
    d9mlint(project)  # Its code and tables are loaded by now.
    copy = tmp_path_factory.mktemp("own")
    (copy / name).parent.mkdir()
    monkeypatch.setattr(sys.modules[module], "__file__", str(copy / "__init__.py"))
    for text in ("a = 1", "a = 1", "a = 2"):
        (copy / name).write_text(text)
        d9mlint(project)
    assert len(analysed) == 3


def test_another_python_or_another_installed_version(project, tmp_path_factory, monkeypatch, analysed):
    site = tmp_path_factory.mktemp("site")
    monkeypatch.syspath_prepend(site)
    d9mlint(project)
    (site / "torch-1.13.0.dist-info").mkdir()
    d9mlint(project)
    (site / "torch-1.13.0.dist-info").rmdir()
    monkeypatch.setattr(sys, "version", sys.version + "+")
    d9mlint(project)
    assert len(analysed) == 3


def test_a_file_for_which_memory_ran_out_is_tried_again(project, monkeypatch, analysed):
    parse = ast.parse

    def short_of_memory(text, *arguments, **keywords):
        if "def sample" in text:
            raise MemoryError
        return parse(text, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(ast, "parse", short_of_memory)
        first, second = d9mlint(project), d9mlint(project)
    assert (first.status, second, len(analysed)) == (2, first, 1)
    assert check(project).status == 1
    assert "memory ran out" in first.err
