"""The `full` and `concise` formats, diffs and the closing summary."""

import difflib
import io
import os
import re
import unicodedata
from collections.abc import Sequence
from typing import TextIO

from d9mlint.checks.finding import Finding
from d9mlint.report.location import range_of
from d9mlint.source.files import SourceFile, display, split_lines

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_BOLD, _RED, _GREEN, _BLUE, _CYAN = "1", "1;31", "32", "1;34", "1;36"


def plain(text: str) -> str:
    """Text from a file, with nothing in it that a terminal would obey."""
    return _CONTROL.sub("?", re.sub(r"\s*[\r\n]\s*", " ", text))


class Terminal:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._coloured = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"

    def finding(self, finding: Finding, *, full: bool, is_fixable: bool) -> None:
        place = range_of(finding.site)
        where = self._paint(plain(f"{display(finding.site.file.path)}:{place.row}:{place.column}:"), _BOLD)
        mark = f" [{self._paint('*', _CYAN)}]" if is_fixable else ""
        self._write(f"{where} {self._paint(finding.rule, _RED)}{mark} {plain(finding.message)}")
        if not full:
            return
        line = finding.site.file.lines[place.row - 1].rstrip("\r\n")
        end = place.end_column - 1 if place.end_row == place.row else len(line)
        before, marked = (_width(line[:stop]) for stop in (place.column - 1, end))
        gutter = " " * len(str(place.row))
        self._write(self._paint(f"{gutter} |", _BLUE))
        self._write(f"{self._paint(f'{place.row} |', _BLUE)} {plain(line.expandtabs(4))}")
        self._write(
            f"{self._paint(f'{gutter} |', _BLUE)} {' ' * before}{self._paint('^' * max(marked - before, 1), _RED)}"
        )
        self._write(f"{self._paint(f'{gutter} =', _BLUE)} {self._paint('help:', _CYAN)} {plain(finding.help)}\n")

    def diff(self, old: SourceFile, new: SourceFile) -> None:
        name = display(old.path) + "\t" * (" " in display(old.path))  # `patch` needs the tab to find a name's end.
        mark = "\ufeff" * (old.encoding == "utf-8-sig")
        before, after = (split_lines(mark + file.text) for file in (old, new))
        for number, line in enumerate(difflib.unified_diff(before, after, f"a/{name}", f"b/{name}")):
            ending = "" if line.endswith(("\n", "\r")) else "\n\\ No newline at end of file\n"
            if self._stream.isatty():
                text, colour = plain(line.rstrip("\r\n")), {"+": _GREEN, "-": "31", "@": "36"}.get(line[0])
                self._stream.write((self._paint(text, colour) if colour else text) + (ending or "\n"))
            elif isinstance(self._stream, io.TextIOWrapper):  # A patch must have the file's own bytes.
                encoding = "utf-8" if number < 2 else old.encoding.removesuffix("-sig")
                self._stream.buffer.write((line + ending).encode(encoding, errors="surrogateescape"))
            else:
                self._stream.write(line + ending)

    def summary(self, mended: Sequence[Finding], left: int, fixable: int, unsafe: int, *, written: bool) -> None:
        found = len(mended) + left
        if not found:
            self._write(self._paint("No nondeterminism found.", _GREEN))
            return
        counts = f" ({len(mended)} {'fixed' if written else 'would be fixed'}, {left} left)" if mended else ""
        self._write(self._paint(f"Found {found} problem{'s' * (found != 1)}{counts}.", _BOLD))
        if fixable:
            self._write(f"[{self._paint('*', _CYAN)}] {fixable} fixable with `--fix`.")
        if unsafe:
            self._write(f"{unsafe} more fixable with `--fix --unsafe-fixes`.")
        notes = (note for finding in mended for fix in finding.fixes for note in fix.note.splitlines())
        for note in dict.fromkeys(notes):
            self._write(f"{self._paint('note:', _CYAN)} {note}")

    def _paint(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self._coloured else text

    def _write(self, line: str) -> None:
        print(line, file=self._stream)


def _width(text: str) -> int:
    cells = (
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in text.expandtabs(4)
    )
    return sum(cells)
