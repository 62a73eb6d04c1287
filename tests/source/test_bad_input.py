"""Bad input gets one line with the place and the cause, and exit 2. Nothing is lost."""

import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from harness import d9mlint, fix, write

from d9mlint.source.disk import read_source, write_source
from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile

FLAKY = "import random\nprint(random.random())\n"
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and limits")


def assert_one_error(result, start, cause):
    assert result.status == 2
    (line,) = result.err.splitlines()
    assert line.startswith(f"error: {start}")
    assert cause in line


@pytest.mark.parametrize(
    ("content", "start", "cause"),
    [
        (b"x = 1\ndef f(:\n", "bad.py:2:", "syntax error"),
        (b"print 'two'\n", "bad.py:1:", "syntax error"),
        (b"x = 1\n\ny = '\xe9'\n", "bad.py:3:", "wrong encoding"),
        (b"# caf\xe9\n", "bad.py:1:", "wrong encoding"),
        (b"# coding: klingon\n", "bad.py:1:", "wrong encoding"),
        ("x = 1\n".encode("utf-16"), "bad.py:1:", "wrong encoding"),
        (b"x = 1\0\n", "bad.py", "null bytes"),
        (b"x = " + b"(" * 999 + b")" * 999, "bad.py:1:", "too many nested"),
        (b"x = 1  # d9mlint: ignore[late]\n", "bad.py:1:", "unknown rule `late`"),
        (b"x = 1  # d9mlint: ignore\n", "bad.py:1:", "must name its rule"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_does_not_stop_the_others(tmp_path, content, start, cause):
    write(tmp_path, FLAKY)
    (tmp_path / "bad.py").write_bytes(content)
    result = d9mlint(tmp_path, "--fix")
    assert_one_error(result, start, cause)
    assert "1 fixed" in result.out
    assert (tmp_path / "bad.py").read_bytes() == content


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="this Python knows the syntax")
def test_newer_syntax_is_not_called_an_error(tmp_path):
    write(tmp_path, "type Seed = int\n")
    assert_one_error(d9mlint(tmp_path), "main.py:1:", "needs a newer Python")


def test_a_module_that_cannot_be_read_may_seed(tmp_path):
    write(tmp_path, f"import broken\n{FLAKY}# file: broken.py\ndef f(:\n")
    assert d9mlint(tmp_path, "main.py").status == 0


@pytest.mark.parametrize(
    ("arguments", "start", "cause"),
    [
        (["missing.py"], "missing.py", "No such file"),
        (["--select", "late"], "--select", "unknown rule `late`"),
        (["--seed", "-1"], "argument --seed", "whole number"),
        (["--fix", "--diff"], "argument --diff", "not allowed"),
        (["--fixx"], "unrecognized", "--fixx"),
        (["rule", "late"], "d9mlint rule", "unknown rule `late`"),
    ],
)
def test_wrong_usage(tmp_path, arguments, start, cause):
    assert_one_error(d9mlint(tmp_path, *arguments), start, cause)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("sed = 1", "unknown setting `sed`"),
        ('seed = "1"', "`seed` must be a whole number"),
        ('ignore = ["late"]', "unknown rule `late`"),
        ('target-versions = { tourch = "2" }', "unknown library `tourch`"),
        ('entry-points = ["nowhere:main"]', "has no `nowhere:main`"),
        ('entry-points = [""]', "has no ``"),
        ("seed = ", "not valid TOML"),
    ],
)
def test_a_bad_setting(tmp_path, setting, cause):
    write(tmp_path, f"{FLAKY}# file: pyproject.toml\n[tool.d9mlint]\n{setting}\n")
    assert_one_error(d9mlint(tmp_path, "--fix"), "pyproject.toml", cause)
    assert (tmp_path / "main.py").read_text() == FLAKY


@pytest.mark.parametrize(
    ("row", "cause"),
    [('drows = "numpy"', "unknown key `drows`"), ('when = "x =="', "not valid Python"), ("at = 1", "`at` cannot be 1")],
)
def test_a_bad_table(tmp_path, row, cause):
    table = f'library = "a"\nmodules = ["a"]\n[[call]]\nnames = ["a.f"]\nbasis = "docs"\n{row}\n'
    write(
        tmp_path, f'{FLAKY}# file: a.toml\n{table}# file: pyproject.toml\ntool.d9mlint.extend-libraries = ["a.toml"]\n'
    )
    assert_one_error(d9mlint(tmp_path), "a.toml", cause)


def run_after(folder, preparation):
    """Run `--fix` in a process that first loads all that it needs, and then loses a right."""
    script = f"""
import os, resource, sys
from d9mlint.commands.main import main
sys.stdout = open(os.devnull, "w")
main(["--diff", "warm"])
print("---", file=sys.stderr)
{preparation}
sys.exit(main(["--fix"]))
"""
    write(folder, f"# file: warm/pyproject.toml\n[tool.d9mlint]\n# file: warm/a.py\n{FLAKY}")
    write(folder, "# file: pyproject.toml\ntool.d9mlint.exclude = ['warm']\n")
    done = subprocess.run([sys.executable, "-B", "-c", script], cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stderr.partition("---\n")[2].splitlines()


@posix
def test_no_permission():
    with tempfile.TemporaryDirectory() as scratch:  # pytest's own folders are closed to other users.
        folder = Path(scratch)
        for name, mode in (("closed.py", 0o000), ("locked.py", 0o444), ("open.py", 0o666)):
            (folder / name).write_text(FLAKY)
            (folder / name).chmod(mode)
        folder.chmod(0o777)
        assert run_after(folder, "os.getuid() or os.setuid(65534)  # Root may read anything.") == (
            2,
            ["error: closed.py: cannot read: Permission denied", "error: locked.py: not fixed: the file is read-only"],
        )
        assert "seed" in (folder / "open.py").read_text()


@posix
def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    write(tmp_path, FLAKY)
    result = run_after(tmp_path, "resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))")
    assert result == (2, ["error: main.py: not fixed: cannot write: File too large"])
    assert (tmp_path / "main.py").read_text() == FLAKY
    assert list(tmp_path.glob("*.tmp")) == []


def test_a_file_that_changed_meanwhile_is_left_alone(tmp_path):
    write(tmp_path, FLAKY)
    old = read_source(tmp_path / "main.py")
    old.path.write_text("edited = True\n")
    with pytest.raises(InputError, match="changed while"):
        write_source(old, SourceFile(old.path, "fixed = True\n"))
    assert old.path.read_text() == "edited = True\n"


@posix
def test_a_fix_keeps_the_mode_and_follows_a_link(tmp_path):
    write(tmp_path, f"# file: elsewhere/real.py\n{FLAKY}# file: project/pyproject.toml\n")
    target, link = tmp_path / "elsewhere" / "real.py", tmp_path / "project" / "main.py"
    target.chmod(0o750)
    link.symlink_to(target)
    assert fix(link.parent) == ["+SEED = 42", "+random.seed(SEED)"]
    assert link.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o750
