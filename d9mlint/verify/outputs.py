"""Digests of what a run prints and of the files that it writes."""

import gzip
import hashlib
import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from d9mlint.source.errors import InputError
from d9mlint.verify.masking import Masks

_CHUNK = 1 << 20


def printed(path: Path, masks: Masks) -> Iterator[tuple[str, str]]:
    """Each line that is compared: as it was printed, and its digest."""
    with path.open(encoding="utf-8", errors="surrogateescape", newline="\n") as file:
        for line in file:
            if masked := masks.apply(line):
                yield line.rstrip("\r\n"), hashlib.sha256(masked.encode(errors="surrogateescape")).hexdigest()[:16]


def stamps(path: Path) -> dict[Path, tuple[int, ...]]:
    """What changes when a file, or a file in a folder, is written."""
    found: dict[Path, tuple[int, ...]] = {}
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file():
            status = file.stat()
            found[file] = status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
    return found


def written(name: str, path: Path, before: dict[Path, tuple[int, ...]], masks: Masks) -> dict[str, str]:
    """The digests of the files that the run wrote under one `--output`. An older file would always be identical."""
    try:
        files = [file for file, stamp in stamps(path).items() if before.get(file) != stamp]
        if not files:
            raise InputError(f"--output {name}: the command did not write it")
        names = (name if file == path else f"{name.rstrip('/')}/{file.relative_to(path).as_posix()}" for file in files)
        return {masks.apply(each) or each: _file(file, masks) for each, file in zip(names, files, strict=True)}
    except OSError as error:
        raise InputError(f"--output {name}: cannot read {error.filename}: {error.strerror}") from None


def _file(path: Path, masks: Masks) -> str:
    """An archive holds the time at which it was made, so it is judged by its contents."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                digest = hashlib.sha256()
                for member in archive.infolist():
                    with archive.open(member) as file:
                        digest.update(f"{masks.apply(member.filename)} {_contents(file, masks)}".encode())
                return digest.hexdigest()[:16]
        if path.suffix == ".gz":
            with gzip.open(path) as unpacked:
                return _contents(unpacked, masks)
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError):
        pass
    with path.open("rb") as file:
        return _contents(file, masks)


def _contents(file: IO[bytes] | gzip.GzipFile, masks: Masks) -> str:
    digest = hashlib.sha256()
    is_text = _is_text(file.read(4096))
    file.seek(0)
    while data := file.readline(_CHUNK) if is_text else file.read(_CHUNK):
        if is_text:
            data = f"{masks.apply(data.decode(errors='surrogateescape')) or ''}\n".encode(errors="surrogateescape")
        digest.update(data.replace(os.fsencode(masks.folder), b"{run}"))  # A checkpoint may hold its own path.
    return digest.hexdigest()[:16]


def _is_text(start: bytes) -> bool:
    return b"\0" not in start and "\ufffd" not in start.decode(errors="replace")[:-1]
