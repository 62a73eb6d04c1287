"""Run the command once, and gather its trace."""

import contextlib
import itertools
import math
import os
import platform
import re
import shlex
import shutil
import signal
import stat
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from d9m import _host
from d9mlint.verify import logs, processes, sources
from d9mlint.verify.harvest import Harvest
from d9mlint.verify.isolation import isolated
from d9mlint.verify.masks import Evidence, Measure
from d9mlint.verify.outside import Outside
from d9mlint.verify.progress import Progress
from d9mlint.verify.traces import Trace, Version1
from d9mlint.verify.workspace import Workspace

_PATIENCE = 20.0  # Seconds without a step, after one process has stopped, before the rest are given up.
_MOST_SHOWN = 1 << 16  # Bytes of the command's error.
_LINES_SHOWN = 10  # Of its standard output, when it wrote to both.


class RunFailed(Exception):
    """The command failed, or could not be recorded."""

    def __init__(self, message: str, shown: str) -> None:
        super().__init__(message)
        self.shown = shown


@dataclass
class Run:
    name: str
    trace: Trace
    details: logs.Details


@dataclass(frozen=True)
class Job:
    """What is run, and which of its output counts."""

    command: Sequence[str]
    outputs: Sequence[str] = ()
    ignore: Sequence[str] = ()
    for_version_1: bool = False  # Whether a trace of that version is to be compared with it.
    notebook: Path | None = None

    @property
    def scripts(self) -> list[Path]:
        """The user's that the command names. A run shows those that a launcher starts."""
        modules = [name.replace(".", "/") for flag, name in itertools.pairwise(self.command) if flag == "-m"]
        names = [*self.command, *(name + ending for name in modules for ending in (".py", "/__main__.py"))]
        found = [Path(name).resolve() for name in names if name.endswith(".py") and os.path.isfile(name)]
        return [self.notebook] if self.notebook else found[:1]


class Runner:
    """Each run finds the same folders under the same names, and finds them as the first did."""

    def __init__(self, job: Job, workspace: Workspace, folder: Path, progress: Progress) -> None:
        self.count = 0
        self.job = job
        self.own = folder / "run"
        self.measures: frozenset[Measure] = frozenset()  # Masked in every run from now on.
        self.accumulates = False  # Whether what each run writes stays beside the others'.
        self.pause = 0.0  # Seconds to wait before each run.
        self._workspace = workspace
        self._outside = Outside(workspace.root, folder)
        self._folder = folder
        self._progress = progress
        self._first_began: int | None = None
        self._length: int | None = None
        self._longest = 0.0
        self._input_offset = _input_offset()

    def start_over(self) -> None:
        """The program has been edited, so what its earlier runs made no longer counts."""
        self._first_began, self.measures, self.pause = None, frozenset(), 0.0
        with processes.signals_held():
            self._workspace.start_over()

    def run(
        self,
        name: str,
        steps: int | None,
        *,
        replay: int | None = None,
        variables: Mapping[str, str] | None = None,
        is_warm: bool = False,
        resuming: Sequence[str] | None = None,
        pace: float | None = None,
    ) -> Run:
        """A warm run finds the last one's files. `resuming` are further arguments, in a test of a resume.

        With `pace`, the program's clocks move on by that many seconds at each reading.
        """
        self.count += 1
        time.sleep(self.pause)
        folder, caches = self._folder / f"{self.count:03}", self._folder / "caches"
        if not is_warm:
            with processes.signals_held():
                self._workspace.clear()
            shutil.rmtree(self.own, ignore_errors=True)
        shutil.rmtree(caches, ignore_errors=True)
        (folder / "logs").mkdir(parents=True)
        self.own.mkdir(exist_ok=True)
        began = folder.stat().st_mtime_ns  # Files are stamped by a coarser clock than `time`'s.
        settings: dict[str, Any] = {"folder": str(folder / "logs"), "root": os.getcwd(), "caches": str(caches)}
        settings |= {"steps": steps, "replay": replay, "resuming": resuming is not None, "began": began, "pace": pace}
        if self.job.notebook is not None:
            settings["cells"] = sources.cells(self.job.notebook)
        environment = isolated(os.environ, caches)
        if not self.job.for_version_1:
            settings["output"] = str(folder)
            environment.setdefault("COLUMNS", "200")  # Or the width of a time would decide where a line wraps.
        if self._first_began is None:
            self._first_began = began
        elif replay is None:
            settings["earlier"] = [self._first_began, began + 1]
        environment = _host.environment(environment, "d9m._record:start", settings)
        environment |= variables or {}
        command = [each.replace("{run}", str(self.own)) for each in [*self.job.command, *(resuming or ())]]
        harvest = Harvest(self._workspace, self.own, folder, self.job.outputs)

        trace, pythons, clock = Trace(folder, machine=_hardware()), dict[int, str](), time.time()
        limit = 3 * self._longest + _PATIENCE if pace else math.inf  # It may wait for a time that never comes.
        try:
            status = self._execute(name, command, environment, folder, steps or self._length, pythons, limit)
        finally:
            with processes.signals_held():
                span = clock, time.time()
                details = logs.collect(folder / "logs", trace)
                written = self._workspace.written(details, began)
        if status:
            hint = "; if an earlier run left something in its way, give each a folder with `{run}`"
            hint *= "earlier" in settings and resuming is None and replay is None
            shown = shlex.join([*self.job.command, *(resuming or ())])
            raise RunFailed(f"`{shown}` {_ending(status)} in {name}{hint}", _last_words(folder))
        if details.faults:
            raise RunFailed(f"{name} could not be recorded; this is a fault in d9mlint", details.faults[0])
        details.unrecorded = [line for pid, line in pythons.items() if pid not in details.processes]
        details.has_caches = bool(self._workspace.caches)
        trace.seconds = round(span[1] - span[0], 3)
        self._longest = max(self._longest, trace.seconds)
        trace.outputs.patterns = self.job.ignore
        if status is None:
            trace.stopped_at = steps
        else:
            self._length = trace.length
        if status is not None or resuming is not None:
            harvest.gather(trace, details, written, self._outside.written(command, details, began), span)
            trace.outputs.evidence |= Evidence(measures=self.measures)
            self.accumulates |= details.accumulates
        if self.job.for_version_1:
            trace.version1 = harvest.version_1(span) if status is not None else Version1()
        shutil.rmtree(folder / "logs", ignore_errors=True)
        return Run(name, trace, details)

    def _execute(
        self,
        name: str,
        command: list[str],
        environment: dict[str, str],
        folder: Path,
        expected: int | None,
        pythons: dict[int, str],
        limit: float,
    ) -> int | None:
        """The exit status, or None if the run was stopped at its last step. `pythons` gets those that are seen."""
        watch = logs.Watch(folder / "logs")
        began = moved = time.monotonic()
        if self._input_offset is not None:
            os.lseek(0, self._input_offset, os.SEEK_SET)
        stdin = subprocess.DEVNULL if self._input_offset is None else 0
        with contextlib.ExitStack() as stack:
            stack.callback(self._progress.clear)
            stdout, stderr = (stack.enter_context((folder / each).open("ab")) for each in ("stdout", "stderr"))
            process = stack.enter_context(
                processes.started(command, environment, folder / "logs", stdin, stdout, stderr)
            )
            while True:
                self._progress.show(name, watch.step, expected, time.monotonic() - began)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(min(0.005 + (time.monotonic() - began) / 5, 0.1))
                pythons |= processes.pythons(process)
                if time.monotonic() - began > limit:
                    raise RunFailed(f"{name} did not end", "")
                if watch.look():
                    moved = time.monotonic()
                if watch.all_have_stopped or (watch.has_stopped and time.monotonic() - moved > _PATIENCE):
                    return None


def _input_offset() -> int | None:
    """Where standard input stands, if it is a file. A pipe or a terminal cannot give every run the same."""
    try:
        return os.lseek(0, 0, os.SEEK_CUR) if stat.S_ISREG(os.fstat(0).st_mode) else None
    except OSError:
        return None


def _ending(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"


def _last_words(folder: Path) -> str:
    """The reason may have been printed, while standard error holds only warnings."""
    printed, error = (
        "\n".join(filter(None, map(_tail, [folder / stream, *sorted(folder.glob(f"logs/*.{stream}"))])))[-_MOST_SHOWN:]
        for stream in ("stdout", "stderr")
    )
    return "\n".join([*printed.splitlines()[-_LINES_SHOWN:], error]) if error else printed


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _MOST_SHOWN, 0))
        return file.read().decode(errors="replace").rstrip()


def _hardware() -> dict[str, str]:
    model = None
    with contextlib.suppress(OSError):
        model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {"system": f"{platform.system()} {platform.machine()}", "cpu": model[1] if model else platform.processor()}
