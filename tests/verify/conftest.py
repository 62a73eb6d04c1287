"""`verify`, run on a project written as one string. A comment `# here` marks the line that it must name."""

import contextlib
import json
import os
import select
import subprocess
import sys
import types
from pathlib import Path

import pytest
from harness import d9mlint, write

from d9mlint.verify import processes

LIST_NEEDS = """
import gc
recorder = next(each for each in gc.get_objects() if type(each).__name__ == "Recorder")
names = [(patch.module, name) for patch in recorder.patcher.patches for name in patch.needs.split()]
open("../needs", "w").write(" ".join(module + name if name[0] == "." else name for module, name in names))
"""


class Project:
    def __init__(self, folder):
        self.folder = folder

    def run(self, source, *options, command=("main.py",)):
        if source is not None:
            write(self.folder, source)
        return d9mlint(self.folder, "verify", *options, "--", sys.executable, *command)

    def verdict(self, source, *options, **command):
        result = self.run(source, "--output-format", "json", *options, **command)
        assert result.err == ""
        verdict = json.loads(result.out)
        assert result.status == {"different": 1, "nothing-to-compare": 2, "not-recorded": 2}.get(verdict["verdict"], 0)
        return verdict

    def identical(self, source, *options, **command):
        verdict = self.verdict(source, *options, **command)
        assert verdict["verdict"] == "identical", verdict
        return verdict

    def difference(self, source, *options, **command):
        verdict = self.verdict(source, *options, **command)
        assert verdict["verdict"] == "different", verdict
        found = verdict["difference"]
        for path in self.folder.glob("*.py"):
            for row, line in enumerate(path.read_text().splitlines(), 1):
                if line.endswith("# here"):
                    assert found["location"] == {"filename": str(path), "row": row}, verdict
        return found

    def survives_renames(self, source, monkeypatch):
        """Rename in turn each private name that recording `source` needs. Returns each one's verdict."""
        self.run(source + LIST_NEEDS, "--runs", "1", "--save", "../trace")
        verdicts = {}
        for name in sorted(set((self.folder / "../needs").read_text().split())):
            monkeypatch.setenv("RENAMED", name)
            result = self.run(source, "--runs", "1", "--save", "../trace")
            assert f"lacks `{name}`" in " ".join(result.out.split()), result
            verdicts[name.rpartition(".")[2]] = result.status
        return verdicts


class Forked:
    """A run that `warm.py` has forked, with as much of `Popen` as `verify` uses."""

    def __init__(self, server, command, env, stdout, stderr, **_):
        request = {"command": command, "environment": env, "folder": os.getcwd()}
        server.stdin.write(json.dumps(request | {"stdout": stdout.name, "stderr": stderr.name}).encode() + b"\n")
        self.pid = int(server.stdout.readline())
        self._answers = server.stdout
        self._status = None

    def poll(self, timeout=0):
        if self._status is None and select.select([self._answers], [], [], timeout)[0]:
            self._status = int(self._answers.readline())
        return self._status

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired("run", timeout)
        return self._status


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (tmp_path / "project").mkdir()  # What a test's program keeps between runs goes in `..`.
    return Project(tmp_path.resolve() / "project")


@pytest.fixture(scope="module")
def server(request):
    """A process that has imported the module's `WARM`."""
    if sys.platform != "linux":
        pytest.skip("only Linux forks safely after these imports")
    command = [sys.executable, Path(__file__).with_name("warm.py"), *request.module.WARM]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        yield process
        with contextlib.suppress(OSError):
            process.stdin.close()


@pytest.fixture
def warm(project, server, monkeypatch):
    """A project whose runs skip the imports, and so share one hash seed."""
    launcher = types.SimpleNamespace(Popen=lambda command, **options: Forked(server, command, **options))
    monkeypatch.setattr(processes, "subprocess", launcher)
    return project
