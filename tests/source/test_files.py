"""Links, limits, and writes that are cut short."""

import errno
import os
import subprocess
import sys

import pytest
from harness import d9mlint, findings, write
from notebooks import notebook

from d9mlint.source import disk
from d9mlint.source.parser import MAX_CODE, MAX_DEPTH

FLAKY = "import random\nprint(random.random())\n"
FIXED = FLAKY.replace("print", "SEED = 42\nrandom.seed(SEED)\nprint")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links and signals")


@posix
def test_links(tmp_path):
    write(tmp_path, FLAKY)
    targets = {"again.py": "main.py", "up": ".", "loop.py": "loop.py", "lost.ipynb": "gone", ".#main.py": "emacs"}
    for name, target in targets.items():
        (tmp_path / name).symlink_to(target)
    status, out, err = d9mlint(tmp_path, "--fix")
    assert (status, out.splitlines()[1]) == (2, "Found 1 problem (1 fixed, 0 left).")
    assert err.splitlines() == [
        f"error: loop.py: cannot read: {os.strerror(errno.ELOOP)}",
        f"error: lost.ipynb: cannot read: {os.strerror(errno.ENOENT)}",
    ]
    assert (tmp_path / "again.py").is_symlink()
    assert os.strerror(errno.ELOOP) in d9mlint(tmp_path, "loop.py").err
    (tmp_path / "pyproject.toml").symlink_to("pyproject.toml")
    assert d9mlint(tmp_path).err == f"error: pyproject.toml: cannot read: {os.strerror(errno.ELOOP)}\n"


@posix
def test_a_lock_file_that_cannot_be_reached_is_passed_over(tmp_path):
    write(tmp_path, FLAKY)
    (tmp_path / "uv.lock").symlink_to("x" * 300)  # It fails as a forbidden folder does, and for root too.
    assert findings(tmp_path) == [("main.py", 2, "unseeded-rng")]


def test_a_read_only_file_is_fixed_only_by_a_user_who_may_write_it(tmp_path):
    write(tmp_path, FLAKY)
    path = tmp_path / "main.py"
    path.chmod(0o444)
    status, out, err = d9mlint(tmp_path, "--fix")
    if os.access(path, os.W_OK):  # As root, which is usual in a container.
        assert (status, err) == (0, "")
        assert "seed" in path.read_text()
    else:
        assert (status, err) == (2, "error: main.py: not fixed: the file is read-only\n")
        assert "main.py:2:7: unseeded-rng" in out
        assert path.read_text() == FLAKY
    assert path.stat().st_mode & 0o777 == 0o444


@posix
def test_a_teammate_s_file_keeps_its_group(tmp_path, monkeypatch):
    def as_member(_, user, group):
        if user != -1:
            raise PermissionError
        groups.append(group)

    write(tmp_path, FLAKY)
    groups = []
    monkeypatch.setattr(os, "chown", as_member)
    assert d9mlint(tmp_path, "--fix").status == 0
    assert groups == [(tmp_path / "main.py").stat().st_gid]


@posix
@pytest.mark.parametrize("step", ["chown", "chmod"])
def test_a_file_system_without_owners_or_modes(tmp_path, monkeypatch, step):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    write(tmp_path, FLAKY)
    (tmp_path / "main.py").chmod(0o600)  # The mode that the new file gets too.
    monkeypatch.setattr(os, step, refuse)
    assert d9mlint(tmp_path, "--fix").err == ""
    assert (tmp_path / "main.py").read_text() == FIXED


@posix
def test_a_working_directory_that_comes_unresolved_as_on_windows(tmp_path, monkeypatch):
    def outputs():
        d9mlint(folder, str(folder), "--baseline", "b.json", "--write-baseline")
        formats = [("--diff",), ("--output-format", "sarif"), ("--output-format", "github")]
        return [(folder / "b.json").read_text(), *(d9mlint(folder, str(folder), *flags) for flags in formats)]

    folder = tmp_path / "real"
    write(folder, FLAKY)
    expected = outputs()
    (tmp_path / "mapped").symlink_to(folder)
    getcwd = os.getcwd
    monkeypatch.setattr(os, "getcwd", lambda: getcwd().replace(str(folder), str(tmp_path / "mapped")))
    assert outputs() == expected


def test_a_name_that_looks_like_a_flag(tmp_path):
    write(tmp_path, f"# file: --fix.py\n{FLAKY}")
    assert findings(tmp_path, "--", "--fix.py") == [("--fix.py", 2, "unseeded-rng")]


@pytest.mark.parametrize(
    "code",
    ["print 'a'", "if x: print x", "try: f()\nexcept IOError, e: pass", "raise E, 'a'", "os.chmod(f, 0755)", "x = 1L"],
)
def test_python_2_is_named(tmp_path, code):
    write(tmp_path, code)
    result = d9mlint(tmp_path)
    assert "looks like Python 2" in result.err or (sys.version_info >= (3, 14) and "except" in code)


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"\xef\xbb\xbf[tool.d9mlint]\r\n\tignore = [\n'unseeded-rng']  # \xc3\xa9", ""),
        (b"[tool.d9mlint]\n# \xe9\n", "pyproject.toml:2: wrong encoding: byte 0xe9"),
        ("[tool.d9mlint]".encode("utf-16"), "pyproject.toml:1: wrong encoding: the file is in UTF-16"),
        (b"[tool.d9mlint]\n\x0c\n", "pyproject.toml: not valid TOML"),
    ],
)
def test_settings_as_people_save_them(tmp_path, data, error):
    write(tmp_path, FLAKY)
    (tmp_path / "pyproject.toml").write_bytes(data)
    result = d9mlint(tmp_path)
    assert result.status == (2 if error else 0)
    assert error in result.err


def chain(length):
    return "x = y" + ".a" * length


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("big.py", "#" * (MAX_CODE + 1), "larger than the limit of 4 MiB"),
        ("big.ipynb", notebook("#" * (MAX_CODE + 1)), "larger than the limit of 4 MiB"),
        ("deep.py", chain(MAX_DEPTH), "nested too deeply"),
        ("deep.py", "x = 1" + " + y" * 100_000, "nested too deeply"),
        ("deep.py", "x = " + "not " * 10_000 + "y", "nested too deeply"),
        ("deep.py", "if a: b\n" + "elif a: b\n" * MAX_DEPTH, "nested too deeply"),
        ("deep.ipynb", "[" * 200_000, "not a notebook"),
    ],
    ids=["file", "notebook", "chain", "sum", "prefix", "elif", "json"],
)
def test_past_a_limit_that_file_alone_is_refused(tmp_path, name, text, cause):
    write(tmp_path, FLAKY)
    (tmp_path / name).write_text(text, encoding="utf-8")
    status, out, err = d9mlint(tmp_path, "--no-cache")
    assert (status, "Found 1 problem" in out) == (2, True)
    assert err.startswith(f"error: {name}") and cause in err


def test_within_the_limit_a_file_is_checked_and_fixed(tmp_path):
    terms = " + y" * (MAX_DEPTH - 20)
    write(tmp_path, f"import os\n{chain(MAX_DEPTH - 20)}\nprint(os.listdir()[0]{terms})\n")
    assert d9mlint(tmp_path, "--fix").status == 0
    assert "sorted(os.listdir())" in (tmp_path / "main.py").read_text()


@pytest.mark.parametrize("step", ["fsync", "chmod", "replace"])
def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch, step):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write(tmp_path, FLAKY)
    monkeypatch.setattr(disk.os, step, fail)
    status, out, err = d9mlint(tmp_path, "--fix", "--no-cache")
    assert (status, err) == (2, f"error: main.py: not fixed: cannot write: {os.strerror(errno.ENOSPC)}\n")
    assert "Found 1 problem." in out
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"main.py": FLAKY}


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_under_the_report_is_an_error(tmp_path):
    write(tmp_path, FLAKY)
    with open("/dev/full", "w") as full:
        done = subprocess.run([sys.executable, "-m", "d9mlint"], cwd=tmp_path, stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr.decode()) == (2, f"error: {os.strerror(errno.ENOSPC)}\n")


KILLER = """
import itertools, os, pathlib, sys
from d9mlint.source import disk

old = disk.read_source(pathlib.Path("main.py").resolve())
new = type(old)(old.path, sys.argv[1])
for steps in itertools.count():
    old.path.write_text(old.text)
    if not os.fork():
        left = itertools.count(steps, -1)
        sys.setprofile(lambda _, event, __: event == "c_return" and not next(left) and os.kill(os.getpid(), 9))
        disk.write_source(old, new)
        os._exit(0)
    status = os.wait()[1]
    print({old.text: "old", new.text: "new"}.get(old.path.read_text(), "damaged"))
    if not os.WIFSIGNALED(status):
        break
"""


@posix
def test_a_kill_after_any_call_leaves_the_old_file_or_the_new(tmp_path):
    write(tmp_path, FLAKY)
    done = subprocess.run(
        [sys.executable, "-c", KILLER, FIXED], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    states = done.stdout.split()
    assert states == ["old"] * states.count("old") + ["new"] * states.count("new")
    assert min(states.count("old"), states.count("new")) > 1
    assert d9mlint(tmp_path).status == 0  # What the kills left lying about is not taken for code.


INTERRUPTED = """
import _thread, atexit, os, signal, sys, threading
from d9mlint.commands.main import main
from d9mlint.source import disk  # So that its exit handler runs after the one below.

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
exiting = threading.Event()
atexit.register(exiting.set)

def slow_disk(_):
    _thread.interrupt_main()
    exiting.wait(60)
    threading.Event().wait(0.2)

os.fsync = slow_disk
sys.exit(main(["--fix", "--no-cache"]))
"""


def test_ctrl_c_during_a_write_leaves_no_temporary_file(tmp_path):
    write(tmp_path, FLAKY)
    assert subprocess.run([sys.executable, "-c", INTERRUPTED], cwd=tmp_path, timeout=120).returncode == 130
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"main.py": FIXED}
