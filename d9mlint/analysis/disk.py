"""The analysis's only way to what is not among the project's Python files. The cache asks the same questions again."""

import contextlib
import os
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from d9mlint.source.disk import read_bytes
from d9mlint.source.documents import MAX_DOCUMENT, Document, Documents
from d9mlint.source.errors import InputError


class Disk:
    def __init__(self, documents: Documents | None = None) -> None:
        self.answers: dict[tuple[str, str], Any] = {}
        self._documents = documents or Documents()
        self._questions: dict[str, Callable[[str], object]] = {
            "is-file": os.path.isfile,
            "names": _names,
            "text": lambda path: read_bytes(Path(path), MAX_DOCUMENT).decode("utf-8-sig", errors="replace"),
            "documents": self._matching,
            "document": lambda path: self._documents[Path(path)].content,
        }

    def is_file(self, path: Path | str) -> bool:
        return bool(self.ask("is-file", str(path)))

    def text(self, path: Path) -> str | None:
        """None for a file that is missing, unreadable or large."""
        text: str | None = self.ask("text", str(path))
        return text

    def names(self, folder: Path) -> list[str]:
        """What a folder holds, in order. Hidden names and `__pycache__` are left out."""
        return list(self.ask("names", str(folder)) or ())

    def documents(self, pattern: str) -> list[Path]:
        """The project's settings files whose whole paths match. A `*` stands for any text, and nothing else does."""
        return list(self.ask("documents", pattern))

    def document(self, path: Path) -> Document:
        """Raises `InputError` for one that cannot be read."""
        self.ask("document", str(path))
        return self._documents[path]

    def ask(self, question: str, subject: str) -> Any:
        key = (question, subject)
        if key not in self.answers:
            self.answers[key] = None
            with contextlib.suppress(OSError, ValueError, InputError):
                self.answers[key] = self._questions[question](subject)
        return self.answers[key]

    def _matching(self, pattern: str) -> list[Path]:
        pattern = pattern.replace("[", "[[]").replace("?", "[?]")
        return [path for path in self._documents.paths if fnmatchcase(path.as_posix(), pattern)]


def _names(folder: str) -> list[str]:
    return sorted(name for name in os.listdir(folder) if not name.startswith(".") and name != "__pycache__")
