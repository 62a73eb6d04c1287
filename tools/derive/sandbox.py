"""Running a library's code in a scratch folder, with no network and with limits on time and memory.

It guards against accidents of a trusted library that is called with made-up arguments. It is no defence against malice.
"""

import json
import os
import resource
import select
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

_MEMORY = 2 << 30  # Beyond what the imports took.
_SILENCE = 120  # Seconds after which a worker that has said nothing is stuck where no signal reaches it.
_NETWORK = ("socket.", "urllib.", "http.", "ftplib.", "webbrowser.")
_PROCESSES = ("subprocess.", "os.system", "os.exec", "os.fork", "os.posix_spawn", "os.spawn", "os.kill")
_CHANGES = {"os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.truncate", "os.chmod", "shutil.rmtree"}


class Interrupted(BaseException):
    """A call has had its time, or has shown enough. No library catches it by accident."""


def environment(scratch: Path) -> dict[str, str]:
    folders = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(scratch))
    offline = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "NO_ALBUMENTATIONS_UPDATE")
    threads = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS", "TF_NUM_INTRAOP_THREADS")
    others = {"PYTHONHASHSEED": "0", "CUDA_VISIBLE_DEVICES": "", "MPLBACKEND": "agg", "KERAS_BACKEND": "tensorflow"}
    return {**os.environ, **folders, **dict.fromkeys((*offline, *threads), "1"), **others}


def refuse_network() -> None:
    def hook(event: str, _: tuple[Any, ...]) -> None:
        if event.startswith(_NETWORK) and event != "socket.gethostname":
            raise PermissionError(f"{event} is not allowed")

    sys.addaudithook(hook)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """The limit is on CPU time, so that a busy machine gets the same answers. A sleeping call gets far longer."""

    def stop(_: int, frame: FrameType | None) -> None:
        while frame and "importlib" not in frame.f_code.co_filename:
            frame = frame.f_back
        if frame is None:  # A module that is stopped as it loads stays broken.
            raise Interrupted

    for number in (signal.SIGPROF, signal.SIGALRM):
        signal.signal(number, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds, seconds)
    signal.setitimer(signal.ITIMER_REAL, 15 * seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)


def confined(function: Callable[[T], Any], items: Sequence[T]) -> Iterator[Any]:
    """Each item's result, by way of JSON, from a forked worker. It is None for one that killed or hung the worker."""
    done = 0
    while done < len(items):
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            _work(function, items[done:], writer)
        os.close(writer)
        pending = b""
        while select.select([reader], [], [], _SILENCE)[0] and (chunk := os.read(reader, 1 << 16)):
            *lines, pending = (pending + chunk).split(b"\n")
            done += len(lines)
            yield from map(json.loads, lines)
        os.close(reader)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        if done < len(items):
            done += 1
            yield None


def _work(function: Callable[[T], Any], items: Sequence[T], writer: int) -> None:
    try:
        _confine(Path.cwd())
        for item in items:
            result = None
            with suppress(Exception, Interrupted):
                result = function(item)
            os.write(writer, json.dumps(result).encode() + b"\n")
    finally:
        os._exit(0)


def _confine(scratch: Path) -> None:
    taken = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (taken + _MEMORY, taken + _MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event.startswith(_PROCESSES):
            raise PermissionError(f"{event} is not allowed")
        if event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            for name in arguments[: 2 if event == "os.rename" else 1]:
                path = scratch if isinstance(name, int) else Path(os.fsdecode(name)).resolve()
                if not (path.is_relative_to(scratch) or str(path) == os.devnull):
                    raise PermissionError(f"{path} is outside the scratch folder")

    sys.addaudithook(hook)
