"""The digests of output in a trace of version 1. They are that format, so nothing here may change."""

import gzip
import hashlib
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

_CHUNK = 1 << 20
_NUMBER = r"(?<![\w.])(?P<number>\d+(?:\.\d+)?(?:e-\d+)?)"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_UNIT = r"(?P<unit>[nuµm]s|s|sec(?:ond)?s?|min(?:ute)?s?|h(?:ours?|rs?)?)\b"
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_CLOCK = r"\d{1,2}:[0-5]\d:[0-5]\d(?:[.,]\d+)?(?: ?[AP]M)?(?:Z|[+-]\d\d:?\d\d)?"
_OF = r"(?:batch|cpu|data|elapsed|epoch|eval|fit|iter|load|run|step|total|train|training|wall)"
_ALWAYS = re.compile(
    "|".join(
        [
            rf"(?<!\d)20\d\d[-/]\d\d[-/]\d\d(?:[T _](?:{_CLOCK}|\d\d[-:]\d\d(?:-\d\d)?))?",
            r"(?<![\d.])20\d\d[01]\d[0-3]\d[-_T]?[0-2]\d[0-5]\d[0-5]\d(?!\d)",
            rf"\b(?:[A-Z][a-z]{{2}},? )?(?:{_MONTH} +\d{{1,2}},?|\d{{1,2}} {_MONTH}) (?:20\d\d )?{_CLOCK}(?: 20\d\d)?",
            rf"\b[IWEF]\d{{4}} {_CLOCK} +\d+",  # absl and glog, with a thread's id.
            rf"(?<![\d:])(?:\d\d/\d\d/(?:20)?\d\d )?{_CLOCK}",
            r"(?<=[\[<])\d\d:[0-5]\d\b",  # tqdm.
            r"(?<![\w.]) *\d+(?:\.\d+)? ?[A-Za-zµ]*/(?:s|sec|second|it|step|epoch|batch)\b",
            r"(?i:\b(?:eta|throughput|\w+_per_sec(?:ond)?|pid)\b)['\"]?[:= ]+[\d.:]+",
            r"\bat 0x[0-9a-fA-F]{6,}",
            r'"shared_object_id": \d+',  # An address too, in a saved Keras model.
            r"\b[0-9a-f]{8}-[0-9a-f]{4}-[14][0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}\b",
            re.escape(tempfile.gettempdir()) + r"[/\\]tmp[\w-]{6,}",
        ]
    )
)
_DURATION = re.compile(rf" *{_NUMBER} ?{_UNIT}")
_LABEL = rf"(?:\b(?:took|elapsed|duration|latency|runtime|seconds|secs|{_OF}[ _]?time)|(?<![a-z][ _])\btime)"
_LABELLED = re.compile(
    rf"(?i)(?P<label>{_LABEL}(?:(?:_| ?[(\[])(?-i:{_UNIT})[)\]]?|\b)['\"]?[:= ]+"
    rf"|\b(?:completed|done|finished|trained) in (?=\d+\.\d+\W*$)){_NUMBER}"
)
_EPOCH = re.compile(r"(?<![\w.])\d{10}(?:\.\d+|\d{3}|\d{9})?(?![\w.])")
_BLANK = re.compile(r"(?:<>|\s)*")
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_UNFINISHED_BAR = re.compile(
    r" *(\d+)/(?!\1\b)(?:\d+|Unknown) +(?:━|\[[=>.]{5})"
)  # Keras draws as many as time allows.


@dataclass(frozen=True)
class Masks:
    began: float
    ended: float
    folder: str  # The one that `{run}` stood for.

    def apply(self, line: str) -> str | None:
        """The line as it is compared, or None if it is not."""
        line = _ESCAPE.sub("", line.rstrip("\r\n")).replace(self.folder, "{run}")
        if "\r" in line and ("%|" in line or "━" in line or "\b" in line):  # Only a bar's last state is certain.
            line = line.rpartition("\r")[2]
        if _UNFINISHED_BAR.match(line):
            return None
        line = _ALWAYS.sub("<>", line)
        line = _DURATION.sub(self._duration, line)
        line = _LABELLED.sub(self._labelled, line)
        line = _EPOCH.sub(self._moment, line)
        return None if _BLANK.fullmatch(line) else line

    def _duration(self, match: re.Match[str]) -> str:
        return "<>" if self._could_take(match) else match[0]

    def _labelled(self, match: re.Match[str]) -> str:
        return f"{match['label']}<>" if self._could_take(match) else match[0]

    def _moment(self, match: re.Match[str]) -> str:
        return "<>" if self.began - 2 <= int(match[0][:10]) <= self.ended + 2 else match[0]

    def _could_take(self, match: re.Match[str]) -> bool:
        unit = match["unit"] or "s"
        return float(match["number"]) * (_SECONDS.get(unit) or _SECONDS[unit[0]]) <= self.ended - self.began + 1


def printed(path: Path, masks: Masks) -> Iterator[tuple[str, str]]:
    """Each line that is compared: as it was printed, and its digest."""
    with path.open(encoding="utf-8", errors="surrogateescape", newline="\n") as file:
        for line in file:
            if masked := masks.apply(line):
                yield line.rstrip("\r\n"), hashlib.sha256(masked.encode(errors="surrogateescape")).hexdigest()[:16]


def file_digest(path: Path, masks: Masks) -> str:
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
