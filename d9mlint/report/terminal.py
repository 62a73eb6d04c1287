"""The `full` and `concise` formats, diffs, statistics and the closing summary."""

import io
import os
import shlex
import unicodedata
from collections.abc import Sequence
from typing import TextIO

from d9mlint.analysis.doubts import Reason
from d9mlint.checks.finding import Change, Finding
from d9mlint.report.outcome import Outcome, Tally
from d9mlint.report.text import counted, plain
from d9mlint.source.files import Site, SourceFile, display
from d9mlint.source.location import range_of

_BOLD, _RED, _GREEN, _BLUE, _CYAN, _YELLOW = "1", "1;31", "32", "1;34", "1;36", "1;33"
_WIDEST = 240
_MOST_NAMED = 3


def place_of(site: Site) -> str:
    place = range_of(site)
    return f"{site.file.place(place.row)}:{place.column}"


def sentence_of(finding: Finding) -> str:
    """All that a finding says, for a format that has one message and knows no cells."""
    cell, row, _ = finding.site.file.line(range_of(finding.site).row)
    return f"{f'Cell {cell}, line {row}: ' if cell else ''}{finding.message}. {finding.help}."


class Terminal:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._coloured = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"

    def finding(self, finding: Finding, *, full: bool, is_fixable: bool) -> None:
        where = self._paint(plain(f"{place_of(finding.site)}:"), _BOLD)
        mark = f" {self._star}" if is_fixable else ""
        self._write(f"{where} {self._paint(finding.rule, _RED)}{mark} {plain(finding.message)}")
        if full:
            self._excerpt(finding)

    def _excerpt(self, finding: Finding) -> None:
        place = range_of(finding.site)
        _, row, line = finding.site.file.line(place.row)
        end = place.end_column - 1 if place.end_row == place.row else len(line)
        line, start, end = _window(line, place.column - 1, end)
        before, marked = _width(line[:start]), _width(line[:end])
        gutter, carets = " " * len(str(row)), self._paint("^" * max(marked - before, 1), _RED)
        self._write(self._paint(f"{gutter} |", _BLUE))
        self._write(f"{self._paint(f'{row} |', _BLUE)} {plain(line.expandtabs(4))}")
        self._write(f"{self._paint(f'{gutter} |', _BLUE)} {' ' * before}{carets}")
        self._write(f"{self._paint(f'{gutter} =', _BLUE)} {self._paint('help:', _CYAN)} {plain(finding.help)}\n")

    def statistics(self, tallies: Sequence[Tally]) -> None:
        for rule, found, fixable in tallies:
            count = self._paint(str(found).rjust(len(str(tallies[0].found))), _BOLD)
            name = rule.ljust(max(len(tally.rule) for tally in tallies)) if fixable else rule
            mark = f"\t{self._star} {fixable} fixable" if fixable else ""
            self._write(f"{count}\t{self._paint(name, _RED)}{mark}")

    def diff(self, old: SourceFile, new: SourceFile) -> None:
        from d9mlint.report import patch  # Most runs have no need of difflib.

        for line in patch.header(old.path):
            self._diff_line(line, "utf-8")
        for line in patch.hunks(old, new):
            self._diff_line(line, old.encoding.removesuffix("-sig"))

    def _diff_line(self, line: str, encoding: str) -> None:
        if self._stream.isatty():
            text, colour = plain(line.rstrip("\r\n")), {"+": _GREEN, "-": "31", "@": "36"}.get(line[0])
            self._write(self._paint(text, colour) if colour else text)
        elif isinstance(self._stream, io.TextIOWrapper):  # A patch must have the file's own bytes.
            self._stream.buffer.write(line.encode(encoding, errors="backslashreplace"))
        else:
            self._stream.write(line)

    def summary(self, outcome: Outcome, *, written: bool) -> None:
        mended, left = outcome.mended, outcome.left
        for change in outcome.changes:
            self._write(f"{self._paint(plain(f'{change.place}:'), _BOLD)} {plain(change.title)}")
        if mended or left:
            counts = f" ({len(mended)} {'fixed' if written else 'would be fixed'}, {len(left)} left)" if mended else ""
            self._write(self._paint(f"Found {counted(len(mended) + len(left), 'problem')}{counts}.", _BOLD))
        elif outcome.unchecked:
            self._write(self._paint(f"No {'new ' * bool(outcome.known)}problem found in what could be checked.", _BOLD))
        else:
            self._write(self._paint(f"No {'new ' * bool(outcome.known)}nondeterminism found.", _GREEN))
        if fixable := sum(reported.is_fixable for reported in left):
            self._write(f"{self._star} {fixable} fixable with `--fix`.")
        if unsafe := sum(reported.needs_unsafe_fixes for reported in left):
            self._write(f"{unsafe} more fixable with `--fix --unsafe-fixes`.")
        if outcome.known:
            self._write(f"The baseline hides {counted(outcome.known, 'known problem')}.")
        if outcome.gone:
            gone = counted(outcome.gone, "problem")
            self._write(f"The baseline lists {gone} now gone; `--write-baseline` updates it.")
        self._notes(outcome.changes)
        self.unchecked(outcome.unchecked)
        if outcome.changes and written:
            scripts = (finding.entry for finding in mended if finding.entry and finding.entry.suffix == ".py")
            command = next((f"python {shlex.quote(display(script))}" for script in sorted(scripts)), "COMMAND")
            self._write(f"To see whether two runs agree, run `d9mlint verify -- {plain(command)}`.")

    def _notes(self, changes: Sequence[Change]) -> None:
        places: dict[str, dict[str, None]] = {}
        for change in changes:
            for note in change.note.splitlines():
                places.setdefault(note, {})[change.place] = None
        for note, found in places.items():
            rest = f" and {len(found) - _MOST_NAMED} more" * (len(found) > _MOST_NAMED)
            where = ", ".join(list(found)[:_MOST_NAMED]) + rest
            self._write(f"{self._paint('note:', _CYAN)} {plain(note.removesuffix('.'))} ({plain(where)}).")

    def unchecked(self, doubts: Sequence[Finding]) -> None:
        """A line for each reason, with its first few subjects."""
        doubts = sorted(doubts, key=lambda doubt: doubt.is_minor)
        by_reason: dict[str, dict[str, Finding]] = {}
        for doubt in doubts:
            reason, _, subject = doubt.subject.partition(" ")
            by_reason.setdefault(reason, {}).setdefault(subject, doubt)
        for reason, heading in ((r.name, r.value) for r in Reason if r.name in by_reason):
            named = [f"`{subject}` ({doubt.site.place})" for subject, doubt in by_reason[reason].items()]
            rest = f" and {len(named) - _MOST_NAMED} more" * (len(named) > _MOST_NAMED)
            self._write(
                f"{self._paint('unchecked:', _YELLOW)} {heading}: {plain(', '.join(named[:_MOST_NAMED]))}{rest}"
            )
        if doubts:
            self._write(f"{plain(doubts[0].help)}. `--strict` lists each place.")

    @property
    def _star(self) -> str:
        return f"[{self._paint('*', _CYAN)}]"

    def _paint(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self._coloured else text

    def _write(self, line: str) -> None:
        print(line, file=self._stream)


def _window(line: str, start: int, end: int) -> tuple[str, int, int]:
    """The part of a very long line that is around a mark, and the mark's columns in it."""
    if len(line) <= _WIDEST:
        return line, start, end
    cut = max(start - _WIDEST // 4, 0)
    shown = "..." * bool(cut) + line[cut : cut + _WIDEST] + "..." * (cut + _WIDEST < len(line))
    shift = cut - 3 * bool(cut)
    return shown, start - shift, min(end, cut + _WIDEST) - shift


def _width(text: str) -> int:
    cells = (
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in text.expandtabs(4)
    )
    return sum(cells)
