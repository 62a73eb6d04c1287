"""Run the command once, and gather its trace."""

import contextlib
import os
import platform
import re
import shlex
import shutil
import signal
import stat
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from d9m import _startup
from d9mlint.verify import logs, outputs, processes
from d9mlint.verify.isolation import isolated
from d9mlint.verify.masking import Masks
from d9mlint.verify.progress import Progress
from d9mlint.verify.traces import Trace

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
    masks: Masks | None = None  # None for a trace from a file.

    def printed(self) -> list[str]:
        return [line for line, _ in outputs.printed(self.trace.folder / "stdout", self.masks)] if self.masks else []


class Runner:
    def __init__(self, command: Sequence[str], output_names: Sequence[str], folder: Path, progress: Progress) -> None:
        self.count = 0
        self._command = list(command)
        self._output_names = output_names
        self._folder = folder
        self._progress = progress
        self._first_began: int | None = None
        self._length: int | None = None
        self._input_offset = _input_offset()

    def run(self, name: str, steps: int | None, *, replay: int | None = None, hash_seed: int | None = None) -> Run:
        self.count += 1
        folder = self._folder / f"{self.count:03}"
        own, log_folder = folder / "run", folder / "logs"
        own.mkdir(parents=True)
        log_folder.mkdir()
        began = folder.stat().st_mtime_ns  # Files are stamped by a coarser clock than `time`'s.
        settings: dict[str, Any] = {"folder": str(log_folder), "root": os.getcwd(), "steps": steps, "replay": replay}
        if self._first_began is None:
            self._first_began = began
        elif replay is None:
            settings["earlier"] = [self._first_began, began + 1]
        environment = _startup.environment(isolated(os.environ, folder / "caches"), "d9m._record:start", settings)
        if hash_seed is not None:
            environment["PYTHONHASHSEED"] = str(hash_seed)
        paths = {each: Path(each.replace("{run}", str(own))) for each in self._output_names}
        stamps = {each: outputs.stamps(path) for each, path in paths.items()}

        command = [each.replace("{run}", str(own)) for each in self._command]
        clock = time.time()
        status = self._execute(name, command, environment, folder, steps or self._length)
        masks = Masks(clock, time.time(), str(own))
        if status:
            raise RunFailed(f"`{shlex.join(self._command)}` {_ending(status)} in {name}", _last_words(folder))

        trace = Trace(folder, self._command, steps if status is None else None, _hardware())
        details = logs.collect(log_folder, trace)
        if details.faults:
            raise RunFailed(f"{name} could not be recorded; this is a fault in d9mlint", details.faults[0])
        if status is not None:
            trace.add_lines(digest for _, digest in outputs.printed(folder / "stdout", masks))
            for each, path in paths.items():
                trace.outputs[each] = outputs.written(each, path, stamps[each], masks)
            self._length = trace.length
        for each_folder in own, folder / "caches", log_folder:  # Eight runs' checkpoints could fill the disk.
            shutil.rmtree(each_folder, ignore_errors=True)
        return Run(name, trace, details, masks)

    def _execute(
        self, name: str, command: list[str], environment: dict[str, str], folder: Path, expected: int | None
    ) -> int | None:
        """The exit status, or None if the run was stopped at its last step."""
        watch = logs.Watch(folder / "logs")
        began = moved = time.monotonic()
        if self._input_offset is not None:
            os.lseek(0, self._input_offset, os.SEEK_SET)
        stdin = subprocess.DEVNULL if self._input_offset is None else 0
        with contextlib.ExitStack() as stack:
            stack.callback(self._progress.clear)
            stdout, stderr = (stack.enter_context((folder / each).open("wb")) for each in ("stdout", "stderr"))
            process = stack.enter_context(
                processes.started(command, environment, folder / "logs", stdin, stdout, stderr)
            )
            while True:
                self._progress.show(name, watch.step, expected, time.monotonic() - began)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(0.1)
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
    printed, error = _tail(folder / "stdout"), _tail(folder / "stderr")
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
