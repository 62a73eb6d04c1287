"""Start a command so that all of it can be ended, and end it."""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from d9mlint.source.errors import InputError

_GRACE = 3.0  # Seconds in which the command may tidy up.
_PYTHON = re.compile(r"(?:^|/)python[\d.]*$")
_HELPER = re.compile(r"(?:site|dist)-packages/|d9mlint/commands/|loky|/condabin/|/bin/(?:conda|poetry|pipenv|pdm)$")


@contextlib.contextmanager
def started(
    command: Sequence[str], environment: Mapping[str, str], logs: Path, stdin: int, stdout: IO[bytes], stderr: IO[bytes]
) -> Iterator["subprocess.Popen[bytes]"]:
    """The running command. However the block ends, none of its processes is left."""
    process = None
    try:
        with signals_held():
            try:
                process = subprocess.Popen(
                    command, env=environment, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True
                )
            except OSError as error:
                raise InputError(f"cannot run `{command[0]}`: {error.strerror}{_advice(command)}") from None
        yield process
    finally:
        if process is not None:
            with signals_held():
                _end(process, logs)


def pythons(process: "subprocess.Popen[bytes]") -> dict[int, str]:
    """The command's running Pythons that could be training, each with its script. Only Linux lists them."""
    found = {}
    lines = {pid: _command_line(pid) for pid in _descendants(process)}
    for pid, line in lines.items():
        if not line or not _PYTHON.search(line[0]) or list(lines.values()).count(line) > 1:  # A fork has the same.
            continue
        flags = list(itertools.takewhile(lambda each: each.startswith("-") and each != "-m", line[1:]))
        script = " ".join(line[len(flags) + 1 :][: 1 + ("-m" in line[len(flags) + 1 :][:1])])
        if script and "-c" not in flags and not _HELPER.search(script):
            found[pid] = " ".join([os.path.basename(line[0]), *flags, script])
    return found


def _command_line(pid: int) -> list[str]:
    try:
        return os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")[:-1]
    except OSError:
        return []


def _descendants(process: "subprocess.Popen[bytes]") -> list[int]:
    """Those that are not Python too, where the system lists them."""
    found = [process.pid] if process.poll() is None else []
    for pid in found:
        with contextlib.suppress(OSError):
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                found += map(int, children.read_text().split())
    return found


def _advice(command: Sequence[str]) -> str:
    if len(command) == 1 and " " in command[0]:
        return "; give the command without quotes, or pass it to `sh -c`"
    return "; put `python` before it" if command[0].endswith(".py") else ""


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Treat a request to end as Ctrl-C. The command is in a session of its own, where neither reaches it."""
    with _handling(("SIGTERM", "SIGHUP"), signal.default_int_handler):
        yield


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    received: list[int] = []
    with _handling(("SIGINT", "SIGTERM", "SIGHUP"), lambda number, frame: received.append(number)):
        yield
    if received:
        raise KeyboardInterrupt


@contextlib.contextmanager
def _handling(names: Sequence[str], handler: Any) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name in names if threading.current_thread() is threading.main_thread() else ():
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) not in (signal.SIG_IGN, None):  # `nohup` is to be obeyed.
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


if sys.platform == "win32":

    def _end(process: "subprocess.Popen[bytes]", logs: Path) -> None:
        if process.poll() is None:
            subprocess.run(["taskkill", "/T", "/F", "/PID", str(process.pid)], capture_output=True, check=False)
            process.kill()
        process.wait()

else:
    import fcntl

    def _end(process: "subprocess.Popen[bytes]", logs: Path) -> None:
        # `torchrun` gives each rank a session of its own, so one group is not all.
        groups = {process.pid} | _groups([*_descendants(process), *_recording(logs)])
        _send(groups, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE
        while (process.poll() is None or any(_recording(logs))) and time.monotonic() < deadline:
            time.sleep(0.02)
        _send(groups | _groups(list(_recording(logs))), signal.SIGKILL)
        process.wait()
        deadline = time.monotonic() + _GRACE
        while any(_recording(logs)) and time.monotonic() < deadline:  # The next run may need their ports and GPUs.
            time.sleep(0.02)

    def _recording(logs: Path) -> Iterator[int]:
        """The Python processes that are alive. Each holds a lock on its log."""
        for path in logs.glob("*.log"):
            with contextlib.suppress(OSError), path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    yield int(path.stem.rpartition("-")[2])

    def _groups(pids: list[int]) -> set[int]:
        groups = set()
        for pid in pids:
            with contextlib.suppress(OSError):
                groups.add(os.getpgid(pid))
        return groups - {os.getpgrp()}

    def _send(groups: set[int], number: int) -> None:
        for group in groups:
            with contextlib.suppress(OSError):
                os.killpg(group, number)
