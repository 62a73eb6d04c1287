"""One process's events, a line of JSON each, written as they happen."""

import contextlib
import functools
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, ParamSpec

from d9m._core.frames import Owner, owner

_P = ParamSpec("_P")

Place = tuple[str, int]

_CACHES = frozenset({".cache", "datasets_modules", "transformers_modules"})
_APPENDING = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
_encode = json.JSONEncoder(check_circular=False).encode


class Log:
    _file: int
    _identity: tuple[str | None, int | None, int | None]

    def __init__(self, folder: str, root: str, cells: Sequence[Place] = ()) -> None:
        """`cells` has the `source` of each cell that a notebook runs."""
        self._folder = folder
        self._root = os.path.join(root, "")
        self._cells = cells
        self._sources: dict[str, Place | None] = {}
        self.generated: set[str] = set()  # The code that this process has written.
        self.has_failed = False
        self.rank: Callable[[], tuple[int, int] | None] = lambda: (
            None
        )  # An adapter's: the rank, and how many there are.
        self._open()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reopen)

    def write(self, kind: str, /, **fields: Any) -> None:
        if self._file < 0:
            return
        identity: tuple[Any, ...] = (_process_name(), *(self.rank() or _launchers_rank()))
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
        frame = frame or sys._getframe(1)
        while frame is not None:
            if source := self.source(frame.f_code.co_filename):
                return source[0], source[1] + (frame.f_lineno or 0)
            frame = frame.f_back
        return None

    def source(self, filename: str) -> Place | None:
        """For code of the user's, its file and the number of rows above it. Installed and generated code has none."""
        if filename not in self._sources:
            self._sources[filename] = None  # To look may open a file, and so to ask again.
            self._sources[filename] = self._find_source(filename)
        return self._sources[filename]

    def _find_source(self, filename: str) -> Place | None:
        shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
        if self._cells and shell is not None and (named := shell.compile.format_code_name(filename)):
            count = int(named[1].strip("In[]"))
            return (self._cells[count - 1][0], self._cells[count - 1][1]) if 0 < count <= len(self._cells) else None
        path = os.path.abspath(filename)
        name = path.removeprefix(self._root)
        is_generated = path in self.generated or not _CACHES.isdisjoint(name.split(os.sep)) or filename[:1] == "<"
        return None if is_generated or owner(filename) is not Owner.USER else (name, 0)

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


def _process_name() -> str:
    """The one that `multiprocessing` gave it, or the fork of that which `datasets` uses."""
    for module in "multiprocessing.process", "multiprocess.process":
        current = getattr(sys.modules.get(module), "_current_process", None)
        if current is not None and current.name != "MainProcess":
            return str(current.name)
    return ""


@functools.cache
def _launchers_rank() -> tuple[int | None, int | None]:
    for pair in ("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"):
        rank, world = (os.environ.get(name, "") for name in pair)
        if rank.isdecimal() and world.isdecimal():
            return int(rank), int(world)
    return None, None
