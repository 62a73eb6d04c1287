"""Small projects written as one string, and the command run on them in this process.

A line `# file: name` starts another file; text before the first one is `main.py`. A comment `# finding: rule` marks a
line that must be reported, and every other line must not be.
"""

import contextlib
import difflib
import io
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from d9mlint.commands.main import main

ROOT = Path(__file__).parent.parent
SEEDED_ELSEWHERE = """
import data, seeds
seeds.start()
print(data.sample())
# file: seeds.py
import random
def start():
    random.seed(0)
# file: data.py
import random
def sample():
    return random.random()
"""
_MARK = re.compile(r"  # finding: ([\w, -]+)$", re.MULTILINE)


class Result(NamedTuple):
    status: int
    out: str
    err: str


def write(folder, text):
    """Write the files without their marks, and return the findings that the marks ask for."""
    parts = ["main.py", *re.split(r"^# file: (\S+)\n", textwrap.dedent(text).lstrip("\n"), flags=re.MULTILINE)]
    expected = []
    for name, content in zip(parts[::2], parts[1::2], strict=True):
        if content or name != "main.py":
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(_MARK.sub("", content), encoding="utf-8")
        for row, line in enumerate(content.split("\n"), 1):
            expected += [(name, row, rule) for mark in _MARK.findall(line) for rule in mark.split(", ")]
    return sorted(expected)


def d9mlint(folder, *arguments):
    out, err, previous = io.StringIO(), io.StringIO(), Path.cwd()
    os.chdir(folder)
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = main(arguments)
    finally:
        os.chdir(previous)
    return Result(status, out.getvalue(), err.getvalue())


def findings(folder, *arguments):
    result = d9mlint(folder, "--output-format", "json", *arguments)
    assert result.err == ""
    found = json.loads(result.out)
    assert result.status == bool(found)
    places = ((Path(f["filename"]).relative_to(folder.resolve()), f["location"]["row"], f["code"]) for f in found)
    return sorted((path.as_posix(), row, rule) for path, row, rule in places)


def assert_findings(folder, text):
    expected = write(folder, text)
    assert findings(folder) == expected


def sources(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*.py"))}


def fix(folder, *arguments):
    """Run `--fix` twice, check that the second changes nothing, and return the lines that the first changed."""
    before = sources(folder)
    assert d9mlint(folder, "--fix", *arguments).err == ""
    after = sources(folder)
    d9mlint(folder, "--fix", *arguments)
    assert sources(folder) == after
    changes = []
    for path, old in before.items():
        compile(after[path], path, "exec")
        lines = (data.decode("latin-1").splitlines() for data in (old, after[path]))
        changes += [line for line in list(difflib.unified_diff(*lines, n=0))[2:] if line[0] != "@" and line[1:].strip()]
    return changes


def output(folder, script="main.py"):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    done = subprocess.run([sys.executable, "-B", script], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout
    return done.stdout


def git(folder, *arguments):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    return subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def commit_all(folder):
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "Start")


def cases(text):
    """Split `--- name` sections into pytest parameters."""
    parts = re.split(r"^--- (.+)\n", text, flags=re.MULTILINE)[1:]
    return {"argvalues": parts[1::2], "ids": parts[::2]}
