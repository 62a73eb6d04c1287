"""One line on a terminal that says how far the runs have got."""

import os
import shutil
from typing import TextIO


class Progress:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._is_shown = stream.isatty() and os.environ.get("TERM") != "dumb"
        self._line = ""

    def show(self, run: str, step: int, expected: int | None, seconds: float) -> None:
        steps = f", step {step}" + (f" of {expected}" if expected and expected >= step else "") if step else ""
        self._draw(f"{run}{steps}, {int(seconds) // 60}:{int(seconds) % 60:02}")

    def clear(self) -> None:
        self._draw("")

    def _draw(self, line: str) -> None:
        if self._is_shown and line != self._line:
            self._line = line
            self._stream.write(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}")
            self._stream.flush()
