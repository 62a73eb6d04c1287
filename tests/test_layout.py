"""What each package may import."""

import ast
import subprocess
import sys

import pytest
from harness import ROOT, write

FRAMEWORKS = {"jax", "keras", "numpy", "tensorflow", "torch"}


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]:
                    yield path.relative_to(ROOT / folder), name.partition(".")[0]


@pytest.mark.parametrize(("folder", "banned"), [("d9mlint", FRAMEWORKS), ("runtime", {"d9mlint", "libcst"})])
def test_import_bans(folder, banned):
    found = list(imports(folder))
    assert found
    assert [(path, name) for path, name in found if name in banned] == []


def test_only_the_fixer_imports_libcst():
    assert {path.parts[0] for path, name in imports("d9mlint") if name == "libcst"} == {"fixes"}


def test_a_check_loads_no_framework_and_runs_none_of_the_users_code(tmp_path):
    write(tmp_path, "import torch\nopen('ran', 'w')\nprint(torch.nn.Conv2d(1, 1, 1).cuda()(0).backward())\n")
    script = "import sys; from d9mlint.commands.main import main; main([]); print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Found 2 problems" in done.stdout
    assert {*FRAMEWORKS, "d9m", "libcst"}.isdisjoint(done.stderr.split())
    assert not (tmp_path / "ran").exists()


def test_guard_can_be_imported_from_d9mlint():
    import d9m
    from d9mlint import guard

    assert guard is d9m.guard
