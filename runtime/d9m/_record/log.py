"""One process's events, a line of JSON each, written as they happen."""

import contextlib
import functools
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec

from d9m._core.frames import here

_P = ParamSpec("_P")

Place = tuple[str, int]

_APPENDING = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
_encode = json.JSONEncoder(check_circular=False).encode


class Log:
    _file: int
    _identity: tuple[str | None, int | None, int | None]

    def __init__(self, folder: str, root: str) -> None:
        self._folder = folder
        self._root = os.path.join(root, "")
        self._paths: dict[str, str] = {}
        self.has_failed = False
        self._open()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reopen)

    def write(self, kind: str, /, **fields: Any) -> None:
        if self._file < 0:
            return
        identity: tuple[Any, ...] = _identity()
        text = _encode({"type": kind, **fields}) + "\n"
        with self._lock:
            if identity[1] is None:  # A rank keeps its number when its process group has been destroyed.
                identity = identity[0], self._identity[1], self._identity[2]
            if identity != self._identity:
                self._identity = identity
                name, rank, world = identity
                text = _encode({"type": "process", "name": name, "rank": rank, "world": world}) + "\n" + text
            data = text.encode()
            while data:
                data = data[os.write(self._file, data) :]

    def companion(self, suffix: str) -> int | None:
        """A new file beside this process's log, or None if the run is over."""
        try:
            return os.open(f"{self._stem}.{suffix}", _APPENDING, 0o600)
        except FileNotFoundError:
            return None

    def place(self, frame: FrameType | None = None) -> Place | None:
        """The user's line that is running."""
        site = here(frame or sys._getframe(1))
        return site and (self.path(site.file), site.line)

    def path(self, filename: str) -> str:
        if filename not in self._paths:
            self._paths[filename] = self.relative(filename)
        return self._paths[filename]

    def relative(self, filename: str) -> str:
        return filename if filename.startswith("<") else os.path.abspath(filename).removeprefix(self._root)

    def careful(self, hook: Callable[_P, object]) -> Callable[_P, None]:
        """A fault of ours must neither stop the program nor pass for a clean record."""

        @functools.wraps(hook)
        def guarded(*args: _P.args, **kwargs: _P.kwargs) -> None:
            try:
                hook(*args, **kwargs)
            except Exception:
                if not self.has_failed:
                    self.has_failed = True
                    with contextlib.suppress(OSError):
                        self.write("fault", error=traceback.format_exc())

        return guarded

    def _open(self) -> None:
        """The name sorts by age, and the lock tells the parent that the process id in it is still ours."""
        self._lock = threading.RLock()
        self._identity = (None, None, None)
        self._stem = os.path.join(self._folder, f"{time.time_ns():020}-{os.getpid()}")
        self._file = -1  # The audit hook writes nothing about the log itself.
        file = self.companion("log")
        self._file = os.open(os.devnull, os.O_WRONLY) if file is None else file
        if file is not None and sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _reopen(self) -> None:
        identity = self._identity
        _launchers_rank.cache_clear()
        with contextlib.suppress(OSError):
            os.close(self._file)
        self._open()
        self._identity = (None, *identity[1:])


def _identity() -> tuple[str, int | None, int | None]:
    """The name that `multiprocessing` gave this process, its rank, and the number of ranks."""
    current = getattr(sys.modules.get("multiprocessing.process"), "_current_process", None)
    name = "" if current is None or current.name == "MainProcess" else current.name
    group = getattr(getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None), "default_pg", None)
    if group is not None:
        return name, group.rank(), group.size()
    return name, *_launchers_rank()


@functools.cache
def _launchers_rank() -> tuple[int | None, int | None]:
    for pair in ("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"):
        rank, world = (os.environ.get(name, "") for name in pair)
        if rank.isdecimal() and world.isdecimal():
            return int(rank), int(world)
    return None, None
