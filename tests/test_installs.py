"""d9mlint as users get it: a wheel, a git URL and a pre-commit hook. These need the package index."""

import os
import shutil
import subprocess
import sys
import venv

import pytest
from harness import ROOT, SEEDED_ELSEWHERE, commit_all, git, write
from notebooks import notebook

GUARDED = """
import random, d9m
draws = []
for _ in range(2):
    with d9m.guard(seed=0):
        draws.append(random.random())
assert draws[0] == draws[1] != random.random()
"""


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("d9mlint", "rules", "runtime"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", ".pre-commit-hooks.yaml"):
        shutil.copy(ROOT / name, folder)
    commit_all(folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_fixes_and_guards(tmp_path, repository, source):
    target = f"git+{repository.as_uri()}"
    if source == "wheel":
        succeed(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", repository)  # By way of the sdist.
        (target,) = (tmp_path / "dist").glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    scripts = tmp_path / "env" / ("Scripts" if sys.platform == "win32" else "bin")
    succeed(scripts / "python", "-m", "pip", "install", target)
    project = shutil.copytree(ROOT / "examples" / "regression", tmp_path / "project")

    def train():
        return succeed(scripts / "python", "-B", "train.py", cwd=project)

    assert train() != train()
    succeed(scripts / "d9mlint", "--fix", cwd=project)
    assert train() == train()
    assert succeed(scripts / "d9mlint", "rule", "late-seed").startswith("# late-seed")
    succeed(scripts / "python", "-c", GUARDED, cwd=project)


def test_the_pre_commit_hooks(tmp_path, repository):
    project = tmp_path / "project"
    revision = git(repository, "rev-parse", "HEAD").strip()
    config = (
        f"repos:\n- repo: {repository.as_uri()}\n  rev: {revision}\n  hooks: [{{id: d9mlint}}, {{id: d9mlint-fix}}]\n"
    )
    write(project, f"{SEEDED_ELSEWHERE}# file: .pre-commit-config.yaml\n{config}")
    commit_all(project)

    def commit(hook, name, text):
        (project / name).write_text(text)
        git(project, "add", name)
        env = os.environ | {"PRE_COMMIT_HOME": str(tmp_path / "home")}
        return run(sys.executable, "-m", "pre_commit", "run", hook, cwd=project, env=env)

    passed = commit("d9mlint", "data.py", "import random\ndef sample():\n    return random.gauss(0, 1)\n")
    assert (passed.returncode, "Passed" in passed.stdout) == (0, True), passed.stdout
    git(project, "commit", "-qm", "Draw from a normal")

    failed = commit("d9mlint", "seeds.py", "def start():\n    pass\n")
    assert failed.returncode == 1
    assert "data.py:3:12: unseeded-rng" in failed.stdout
    git(project, "reset", "-q", "--hard")

    seed = "yaml.safe_load(open('a.yml'))['seed']"
    (project / "run.py").write_text(f"import random, yaml\nprint(random.Random({seed}).random())\n")
    git(project, "add", "run.py")
    git(project, "commit", "-qm", "Read the seed from a file")
    assert "a.yml:1:7: entropy-seed" in commit("d9mlint", "a.yml", "seed: null\n").stdout
    git(project, "reset", "-q", "--hard")

    # The hook's environment has no torch, so the fix must not import d9m.
    fixed = commit("d9mlint-fix", "gpu.py", "import torch\ntorch.nn.Conv2d(1, 1, 1).cuda()(0).backward()\n")
    assert "files were modified by this hook" in fixed.stdout
    text = (project / "gpu.py").read_text()
    assert "torch.manual_seed(SEED)\n" in text
    assert "torch.use_deterministic_algorithms(True)\n" in text
    assert "d9m" not in text

    draw = "print(random.random())"
    failed = commit("d9mlint", "a b.ipynb", notebook("import random", "!ls", draw, ensure_ascii=True))
    assert "a b.ipynb:cell 3:1:7: unseeded-rng" in failed.stdout
    git(project, "add", "gpu.py")
    fixed = commit("d9mlint-fix", "a b.ipynb", notebook("import random", "!ls", draw, ensure_ascii=True))
    assert "files were modified by this hook" in fixed.stdout
    expected = notebook("import random", "!ls", f"SEED = 42\nrandom.seed(SEED)\n{draw}", ensure_ascii=True)
    assert (project / "a b.ipynb").read_text() == expected


def test_the_readmes_demo():
    assert succeed(sys.executable, ROOT / "examples" / "demo.py").endswith("and agree after it.\n")
