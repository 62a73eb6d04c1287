"""The cache's folder: one file of JSON for each key. Whatever goes wrong here is a miss, never an error."""

import contextlib
import hashlib
import json
import os
import re
import time
from pathlib import Path
from typing import Any

from d9mlint.source.disk import swap_in

FOLDER = ".d9mlint_cache"
_FORMAT = b"d9mlint-cache 1"
_MARKERS = {".gitignore": b"*\n", "CACHEDIR.TAG": b"Signature: 8a477f597d28d172789f06886806bc55\n"}
_OURS = re.compile(r"[0-9a-f]{32}|([0-9a-f]{32}\.|\.d9mlint-)[0-9a-f]{16}\.tmp")
_SPARE = 16  # Entries kept beyond those of the project's parts: for other branches, flags and working directories.
_ABANDONED = 3600  # Seconds, after which an unfinished entry is a killed run's.


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def digest_of_text(text: str) -> str:
    return digest(text.encode(errors="surrogatepass"))


class Store:
    """Entries from another `environment` are never found."""

    def __init__(self, root: Path, environment: str) -> None:
        self._environment = environment
        self._folder = root / FOLDER
        self._has_grown = False

    def load(self, key: str) -> Any:
        """None if there is no sound entry."""
        name = self._name_of(key)
        path = self._folder / name
        try:
            header, _, body = (path.read_bytes() if path.is_file() else b"").partition(b"\n")
            if header != _header(name, body):
                return None
            with contextlib.suppress(OSError):
                os.utime(path, follow_symlinks=not path.is_symlink())
            return json.loads(body)
        except (OSError, ValueError, RecursionError, NotImplementedError):
            return None

    def save(self, key: str, value: object) -> None:
        """A run beside this one sees the old entry or the new."""
        body = json.dumps(value, separators=(",", ":")).encode()
        name = self._name_of(key)
        with contextlib.suppress(OSError):
            self._make_folder()
            swap_in(self._folder / name, _header(name, body) + b"\n" + body, is_durable=False)
            self._has_grown = True

    def prune(self, in_use: int) -> None:
        """Remove the entries that have gone longest without use."""
        if not self._has_grown:
            return
        with contextlib.suppress(OSError):
            ours = [entry for entry in os.scandir(self._folder) if _OURS.fullmatch(entry.name)]
            ages = {entry.path: time.time() - entry.stat(follow_symlinks=False).st_mtime for entry in ours}
            finished = sorted((path for path in ages if not path.endswith(".tmp")), key=ages.__getitem__)
            abandoned = [path for path, age in ages.items() if path.endswith(".tmp") and age > _ABANDONED]
            for path in (*finished[in_use + _SPARE :], *abandoned):
                os.unlink(path)

    def _name_of(self, key: str) -> str:
        return digest_of_text(f"{self._environment} {key}")

    def _make_folder(self) -> None:
        if self._folder.is_symlink():
            raise OSError("a link in a checkout could lead anywhere")
        self._folder.mkdir(exist_ok=True)
        for name, content in _MARKERS.items():
            path = self._folder / name
            if not path.is_symlink() and not (path.is_file() and path.read_bytes() == content):
                path.write_bytes(content)


class MemoryStore:
    """For `--no-cache`: what one round of `--fix` has parsed serves the next."""

    def __init__(self) -> None:
        self._entries: dict[str, object] = {}
        self.load = self._entries.get
        self.save = self._entries.__setitem__

    def prune(self, in_use: int) -> None:
        """It lasts for one command."""


Storage = Store | MemoryStore


def _header(name: str, body: bytes) -> bytes:
    return b" ".join((_FORMAT, name.encode(), digest(body).encode()))
