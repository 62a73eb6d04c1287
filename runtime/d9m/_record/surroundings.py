"""What a process does besides training: the files that it writes and reads, and the names that it makes up."""

import contextlib
import os
import stat
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import PurePath
from typing import Any

from d9m._core.frames import Owner, owner
from d9m._core.patches import intercept, intercepting
from d9m._core.recorder import Recorder

_MOST_LEFTOVERS = 50
_MOST_READ = 100_000
_MOST_SETTINGS = 500  # More are a data set.
_STARRED = 0b1100  # The flags of a function with `*args` and `**kwargs`.
_CODE = (".py", ".pyc", ".so", ".pyd")
_SETTINGS = (".json", ".toml", ".yaml", ".yml")
_LOOKS = "the files that the program looks for"
_SYSTEM = ("/dev/", "/proc/", "/sys/")
_COMPILED_WRITERS = {  # These make a file or a folder that no audit event tells of.
    "h5py": ["File.__init__"],
    "lightgbm": ["Booster.save_model"],
    "polars": ["DataFrame.write_csv", "DataFrame.write_ipc", "DataFrame.write_parquet"],
    "pyarrow.parquet": ["ParquetWriter.__init__"],
    "tensorflow.python.lib.io.file_io": ["_pywrap_file_io.CreateDir", "_pywrap_file_io.RecursivelyCreateDir"],
    "xgboost": ["Booster.save_model"],
}
_AUDITS = "kernels-v"  # The folder of the guard's verdicts on kernels, which change no result.


class Files:
    """A file that was written between the two times in `earlier` is the work of an earlier run."""

    def __init__(self, recorder: Recorder, began: int, earlier: Sequence[int] | None) -> None:
        self._recorder = recorder
        self._log = recorder.log
        self._began = began
        self._earlier = earlier
        self._seen: set[tuple[str, str]] = set()
        self._leftovers = self._settings = 0
        self._used: dict[str, int] = {}  # When each file that was read had been written, or 0 for one appended to.
        self._asking: set[int] = set()  # The threads that have sent a request, and written no file since.

    def start(self) -> None:
        listeners: dict[str, Callable[..., None]] = {
            "open": self._opened,
            "os.mkdir": self._making_folder,
            "os.rename": self._moving,
            "os.remove": lambda path, folder: self._consumed(_name(path) if folder == -1 else None),
            "shutil.rmtree": self._removing_folder,
            "os.link": lambda _, path, *__: self.wrote(path),
            "os.symlink": lambda _, path, *__: self.wrote(path),
            "sqlite3.connect": partial(self.wrote, replaces=False),
            "socket.connect": self._connected,
            "http.client.send": lambda *_: self._asking.add(threading.get_ident()),
            "tempfile.mkstemp": self._temporary,
            "tempfile.mkdtemp": self._temporary,
        }
        listeners = {event: self._log.careful(listener) for event, listener in listeners.items()}

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in listeners:
                listeners[event](*arguments)

        sys.addaudithook(hook)
        self._recorder.watch("os", partial(self._watch_looks, "os", "path", "isfile"), _LOOKS)
        self._recorder.watch("pathlib", partial(self._watch_looks, "pathlib", "Path", "is_file"), _LOOKS)
        for module in _COMPILED_WRITERS:
            covers = f"the files that `{module.partition('.')[0]}` makes"
            self._recorder.watch(module, partial(self._watch_writers, module), covers)
        for number in 1, 2:  # A shell may have made the file that takes what is printed.
            with contextlib.suppress(OSError):
                self._note("wrote", os.readlink(f"/proc/self/fd/{number}"), new=not os.fstat(number).st_size)

    def _watch_writers(self, module: str, recorder: Recorder, undo: ExitStack) -> None:
        intercepting(dict.fromkeys(_COMPILED_WRITERS[module], self._make))(sys.modules[module], undo)

    def _make(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = {name: _status(name) for name in map(_name, (*args, *kwargs.values())) if name}
        result = original(*args, **kwargs)
        for name, old in before.items():
            self._log.careful(self._made)(name, old)
        return result

    def _made(self, name: str, old: os.stat_result | None) -> None:
        if (now := _status(name)) and stat.S_ISDIR(now.st_mode):
            self._note("folder", None if old else name)
        elif now and (old is None or old.st_mtime_ns != now.st_mtime_ns):
            self._note("wrote", name, start=0, new=old is None, own=self._is_saved_by_user(name))

    def _watch_looks(self, module: str, owner: str, test: str, recorder: Recorder, undo: ExitStack) -> None:
        for name in "exists", test:
            intercept(getattr(sys.modules[module], owner), name, self._look, undo)

    def wrote(self, path: Any, start: int = 0, source: str | None = None, *, replaces: bool = True) -> None:
        """`start` is the size of a file that is appended to, and `source` the old name of one that is moved."""
        name = _name(path)
        if replaces:
            self._consumed(name, source)
        is_new = bool(name) and _status(name or "") is None
        is_own = bool(name) and self._is_saved_by_user(name or "")
        act = "appended" if start else "wrote"
        self._note(act, name, start=start, new=is_new, source=source, own=is_own, anew=replaces)

    def read(self, path: Any) -> None:
        name = _name(path)
        if not self._earlier or not name or name.endswith(_CODE) or self._leftovers >= _MOST_LEFTOVERS:
            return
        status = _status(name)
        if status and self._earlier[0] <= status.st_mtime_ns < self._earlier[1] and status.st_size:
            if stat.S_ISREG(status.st_mode) and not os.path.basename(os.path.dirname(name)).startswith(_AUDITS):
                self._leftovers += self._note("leftover", name)

    def _opened(self, path: Any, mode: Any, flags: int) -> None:
        if not (name := _name(path)):
            return
        status = None if flags & os.O_TRUNC or name.endswith(_CODE) else _status(name)
        has_room = flags & os.O_APPEND or len(self._used) < _MOST_READ
        if status and status.st_size and has_room and ("wrote", name) not in self._seen:
            self._used.setdefault(name, 0 if flags & os.O_APPEND else status.st_mtime_ns)
        if not flags & (os.O_WRONLY | os.O_TRUNC):
            self.read(name)
            if name.endswith(_SETTINGS) and (self._recorder.replay or self._settings < _MOST_SETTINGS):
                self._settings += self._note("settings", name)
        if flags & (os.O_WRONLY | os.O_RDWR):
            if name.endswith(".py"):
                self._log.generated.add(name)
            status = _status(name) if flags & os.O_APPEND else None
            self.wrote(name, status.st_size if status else 0, replaces=bool(flags & os.O_TRUNC))
            if threading.get_ident() in self._asking and not name.endswith(".lock"):
                self._asking.discard(threading.get_ident())
                self._note("download", name)
        elif not name.endswith(_CODE) and status is None and self._is_asked_by_user():
            self._note("missed", name)

    def _consumed(self, *names: str | None) -> None:
        """What such a file held may live on only in one that the run makes."""
        for name in filter(None, names):
            if (modified := self._used.pop(name, None)) is not None:
                self._note("consumed", name, modified=modified)

    def _moving(self, old: Any, path: Any, *_: Any) -> None:
        """A folder brings along the files that the run has written in it."""
        source, name = _name(old), _name(path)
        if source and name and os.path.isdir(source) and not os.path.islink(source):
            self._making_folder(name)
            for file in sorted(os.path.join(top, each) for top, _, names in os.walk(source) for each in names):
                if (status := _status(file)) and status.st_mtime_ns >= self._began:
                    self.wrote(name + file.removeprefix(source), source=file)
        self.wrote(path, source=source)

    def _removing_folder(self, path: Any, *_: Any) -> None:
        folder = f"{_name(path)}{os.sep}"
        self._consumed(*(name for name in list(self._used) if name.startswith(folder)))

    def _look(self, original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        """A file that the user's own code looks for, and then writes, is its cache or its checkpoint."""
        found = original(*args, **kwargs)
        if not found and args and self._is_asked_by_user():
            self._log.careful(self._note)("missed", args[0])
        return found

    def _is_saved_by_user(self, name: str) -> bool:
        """Or by a call of the user's that was given the file or a folder above it, such as `savefig`."""
        if self._is_asked_by_user():
            return True
        frame: Any = sys._getframe(1)
        while frame.f_back and owner(frame.f_back.f_code.co_filename) is not Owner.USER:
            frame = frame.f_back
        code = frame.f_code
        values: list[Any] = []
        count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & _STARRED).bit_count()
        for value in map(frame.f_locals.get, code.co_varnames[:count]):
            values += value.values() if type(value) is dict else value if type(value) is tuple else [value]
        paths = (_name(os.path.expanduser(each)) for each in values if issubclass(type(each), str | PurePath))
        return any(f"{name}{os.sep}".startswith(f"{each}{os.sep}") for each in paths)

    def _is_asked_by_user(self) -> bool:
        """Directly, or through a loader such as `np.load`."""
        frame: Any = sys._getframe(1)
        packages = "d9m", "numpy", "pathlib", "torch"
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] in packages:
            frame = frame.f_back
        return frame is not None and owner(frame.f_code.co_filename) is Owner.USER

    def _making_folder(self, path: Any, *_: Any) -> None:
        if (name := _name(path)) and _status(name) is None:
            self._note("folder", name)
        if name and self._is_saved_by_user(name):
            self._note("place", name)

    def _connected(self, socket: Any, address: Any) -> None:
        if isinstance(address, tuple):
            self._asking.add(threading.get_ident())

    def _temporary(self, path: Any) -> None:
        self._log.write("name", kind="temporary", name=os.path.basename(os.fsdecode(path)))

    def _note(self, act: str, path: Any, **fields: Any) -> bool:
        name = _name(path)
        if not name or (act, name) in self._seen:
            return False
        self._seen.add((act, name))
        self._log.write("file", act=act, path=name, site=self._log.place(), step=self._recorder.step, **fields)
        return True


def watch_uuids(recorder: Recorder, undo: ExitStack) -> None:
    def make(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        made = original(*args, **kwargs)
        recorder.log.write("name", kind="uuid", name=made.hex)
        return made

    for name in {"uuid1", "uuid4", "uuid6", "uuid7"}.intersection(vars(sys.modules["uuid"])):
        intercept(sys.modules["uuid"], name, make, undo)


def separate_output(recorder: Recorder, shared: str) -> None:
    """Give each rank and worker its own files for what it prints, since timing decides how their lines mix."""
    ours = {stream: [_status(os.path.join(shared, stream))] for stream in ("stdout", "stderr")}

    def separate() -> None:
        for number in 1, 2:
            for stream, files in ours.items():
                if (now := _status(number)) and any(each and os.path.samestat(each, now) for each in files):
                    if (file := recorder.log.companion(stream)) is not None:
                        files.append(os.fstat(file))
                        os.dup2(file, number)
                        os.close(file)
                    break

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=separate)
    is_rank = any(name in os.environ for name in ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK"))
    if is_rank or "--multiprocessing-fork" in sys.orig_argv or any("loky" in each for each in sys.orig_argv[:3]):
        separate()


def _name(path: Any) -> str | None:
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    try:
        name = os.path.abspath(os.fsdecode(path))
    except OSError:  # The working directory is gone.
        return None
    return None if name.startswith(_SYSTEM) or "__pycache__" in name or "d9m-arrivals-" in name else name


def _status(file: str | int) -> os.stat_result | None:
    try:
        return os.stat(file)
    except (OSError, ValueError):
        return None
