"""Note the files that this run reads and an earlier run wrote: checkpoints and caches."""

import os
import stat
import sys
from typing import Any

from d9m._record.recorder import Recorder

_MOST = 20
_CODE = (".py", ".pyc", ".so", ".pyd")
_SYSTEM = ("/dev/", "/proc/", "/sys/")
_AUDITS = "kernels-v"  # The folder of the guard's verdicts on kernels, which change no result.


def watch(recorder: Recorder, since_ns: int, until_ns: int) -> None:
    seen: set[str] = set()

    def opened(path: Any, mode: Any, flags: int) -> None:
        if isinstance(path, int) or flags & (os.O_WRONLY | os.O_TRUNC) or len(seen) >= _MOST:
            return
        name = os.fsdecode(path)
        if name in seen or name.endswith(_CODE) or name.startswith(_SYSTEM):
            return
        if os.path.basename(os.path.dirname(name)).startswith(_AUDITS):
            return
        try:
            status = os.stat(name)
        except (OSError, ValueError):
            return
        if since_ns <= status.st_mtime_ns < until_ns and stat.S_ISREG(status.st_mode) and status.st_size:
            seen.add(name)
            log.write("leftover", file=log.relative(name), site=log.place(), step=recorder.step)

    log = recorder.log
    note = log.careful(opened)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            note(*arguments)

    sys.addaudithook(hook)
