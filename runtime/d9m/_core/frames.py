"""Find the line of the user's own code that led to a call or an error."""

import enum
import functools
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from traceback import FrameSummary, walk_stack, walk_tb
from types import FrameType, ModuleType
from typing import Any, NamedTuple

_QUOTED_FRAME = re.compile(r'File "([^"\n]+)", line (\d+), in (\S+)')
_GENERATED = re.compile(
    r"^<(?!stdin>|string>|i?python-input)|__autograph_generated_file|torchinductor_|[/\\]c[a-z2-7]{51}\.py$"
)
_INSTALLED = frozenset({"site-packages", "dist-packages"})
_FRAMEWORKS = frozenset({"cupy", "keras", "tensorflow", "tf_keras", "torch", "triton"})


class Owner(enum.Enum):
    """Whose code a file holds."""

    USER = enum.auto()
    LIBRARY = enum.auto()  # Installed. It may be the user's own program.
    PLUMBING = enum.auto()  # A framework, the standard library, generated code, or ours.


class Site(NamedTuple):
    """A line of the user's."""

    file: str
    line: int
    function: str
    called: tuple[str, ...] = ()  # The functions that were running inside that line, the innermost first.

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        try:
            return f"{Path(self.file).relative_to(os.getcwd())}:{self.line}"
        except (OSError, ValueError):
            return f"{self.file}:{self.line}"


def stack() -> Iterator[FrameType]:
    """The running functions, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def callers() -> Iterator[str]:
    """The module of each running function but ours, the innermost first."""
    return (name for name in map(module_of, stack()) if not name.startswith("d9m."))


def users_modules() -> dict[str, dict[str, Any]]:
    """The variables of the main module and of each that is not installed, by file, in the order of their names."""
    found: dict[str, dict[str, Any]] = {}
    for name, module in sorted(sys.modules.copy().items()):
        if type(module) is ModuleType and name.partition(".")[0] not in sys.stdlib_module_names:
            file = str(vars(module).get("__file__") or "<none>")
            if name == "__main__" or ("-packages" not in file and owner(file) is Owner.USER):
                found.setdefault(file, vars(module))
    return found


def here(frame: FrameType | None = None) -> Site | None:
    """The user's line that is running. This reads no file, and takes a few microseconds."""
    frame = frame or sys._getframe(1)
    called: list[str] = []
    installed = None
    while frame is not None:
        code = frame.f_code
        kind = owner(code.co_filename)
        if kind is Owner.USER:
            return Site(code.co_filename, frame.f_lineno, code.co_name, tuple(called))
        if kind is Owner.LIBRARY and installed is None:
            installed = Site(code.co_filename, frame.f_lineno, code.co_name, tuple(called))
        called.append(code.co_name)
        frame = frame.f_back
    return installed


def site_among(frames: Sequence[FrameSummary]) -> Site | None:
    """The user's line in a stack that has its outermost frame first.

    If the whole program is installed, it is the innermost outside the framework.
    """
    inner = frames[::-1]
    for kind in Owner.USER, Owner.LIBRARY:
        for depth, frame in enumerate(inner):
            if owner(frame.filename) is kind:
                return Site(frame.filename, frame.lineno or 0, frame.name, tuple(each.name for each in inner[:depth]))
    return None


def leading_to(error: BaseException) -> list[FrameSummary]:
    """The frames that led to `error`, outermost first."""
    live = list(walk_tb(error.__traceback__))
    if live and (caller := live[0][0].f_back) is not None:
        live[:0] = reversed(list(walk_stack(caller)))
    frames = [FrameSummary(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in live]

    # An op in a TensorFlow graph, or in a worker, fails far from its line. The error then quotes that stack as text.
    text = str(error)
    if type(error.__cause__).__name__.endswith("RemoteTraceback"):
        text += str(error.__cause__)
    return frames + quoted_in(text)


def quoted_in(text: str) -> list[FrameSummary]:
    return [FrameSummary(file, int(line), name) for file, line, name in _QUOTED_FRAME.findall(text)]


@functools.lru_cache(maxsize=4096)
def owner(filename: str) -> Owner:
    path = Path(filename)
    if _GENERATED.search(filename) or path.is_relative_to(Path(__file__).parents[1]):
        return Owner.PLUMBING
    if not _INSTALLED.isdisjoint(path.parts):
        return Owner.LIBRARY if _FRAMEWORKS.isdisjoint(path.parts) else Owner.PLUMBING
    if path.is_relative_to(sysconfig.get_path("stdlib")) or path.parent == Path(sysconfig.get_path("scripts")):
        return Owner.PLUMBING
    return Owner.USER
