"""Clocks that move on by a set time at each reading, so that what a program measures with them follows that pace."""

import functools
import sys
import time
from collections import Counter
from collections.abc import Callable

from d9m._core.log import Log

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
_BEHIND = 500_000_000  # Seconds. A clock that got ahead would make files seem old, and a program may remove those.


def set_pace(log: Log, seconds: float) -> None:
    """The user's code has one clock, and each library its own, since a progress bar reads a faster one more often.

    The standard library keeps the true time, for its timeouts.
    """
    origin = time.time() - _BEHIND
    readings: Counter[str] = Counter()

    def read(original: Callable[[], float], in_nanoseconds: bool) -> float:
        frame = sys._getframe().f_back
        package = frame.f_globals.get("__name__", "").partition(".")[0] if frame else "d9m"
        reader = "" if frame and log.source(frame.f_code.co_filename) else package
        if reader == "d9m" or reader in sys.stdlib_module_names:
            return original()
        readings[reader] += 1
        if not reader or readings[reader] == 1:
            log.write("clock", library=reader)
        now = origin + readings[reader] * seconds
        return int(now * 1e9) if in_nanoseconds else now

    for name in (each + ending for each in _CLOCKS for ending in ("", "_ns")):
        original = getattr(time, name)
        setattr(time, name, staticmethod(functools.wraps(original)(functools.partial(read, original, "_ns" in name))))
