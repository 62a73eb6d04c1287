"""The analysis's only way to what is not among the project's Python files. The cache asks the same questions again."""

import contextlib
import os
from pathlib import Path
from typing import Any

_LARGEST = 2**20  # Bytes. A larger file is data, not settings.


class Disk:
    def __init__(self) -> None:
        self.answers: dict[tuple[str, str], Any] = {}

    def is_file(self, path: Path | str) -> bool:
        return bool(self.ask("is-file", str(path)))

    def text(self, path: Path) -> str | None:
        """None for a file that is missing, unreadable or large."""
        text: str | None = self.ask("text", str(path))
        return text

    def names(self, folder: Path) -> list[str]:
        """What a folder holds, in order. Hidden names and `__pycache__` are left out."""
        return list(self.ask("names", str(folder)) or ())

    def ask(self, question: str, path: str) -> Any:
        key = (question, path)
        if key not in self.answers:
            self.answers[key] = None
            with contextlib.suppress(OSError, ValueError):
                self.answers[key] = _QUESTIONS[question](path)
        return self.answers[key]


def _text(path: str) -> str | None:
    is_small = os.path.isfile(path) and os.path.getsize(path) <= _LARGEST
    return Path(path).read_text(encoding="utf-8-sig", errors="replace") if is_small else None


def _names(folder: str) -> list[str]:
    return sorted(name for name in os.listdir(folder) if not name.startswith(".") and name != "__pycache__")


_QUESTIONS = {"is-file": os.path.isfile, "text": _text, "names": _names}
