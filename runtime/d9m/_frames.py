"""Find the line of the user's own code that led to an error."""

import os
import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from traceback import FrameSummary, walk_stack, walk_tb

_QUOTED_FRAME = re.compile(r'File "([^"\n]+)", line (\d+), in (\S+)')
_GENERATED = re.compile(r"^<(?!stdin>|string>|i?python-input)|__autograph_generated_file|torchinductor_")
_INSTALLED = frozenset({"site-packages", "dist-packages"})
_FRAMEWORKS = frozenset({"keras", "tensorflow", "tf_keras", "torch"})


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
    return frames + [FrameSummary(file, int(line), name) for file, line, name in _QUOTED_FRAME.findall(text)]


def users_frame(frames: Sequence[FrameSummary]) -> FrameSummary | None:
    """The innermost frame of the user's. If the whole program is installed, the innermost outside the framework."""
    installed = None
    for frame in reversed(frames):
        path = Path(frame.filename)
        if _GENERATED.search(frame.filename) or path.is_relative_to(Path(__file__).parent):
            continue
        if _INSTALLED.isdisjoint(path.parts):
            if not path.is_relative_to(sysconfig.get_path("stdlib")) and not _is_launcher(path):
                return frame
        elif installed is None and _FRAMEWORKS.isdisjoint(path.parts):
            installed = frame
    return installed


def short_path(filename: str) -> str:
    try:
        return str(Path(filename).relative_to(os.getcwd()))
    except (OSError, ValueError):
        return filename


def _is_launcher(path: Path) -> bool:
    return path.parent == Path(sysconfig.get_path("scripts"))
