"""Take out of a line what differs between any two runs: their times, their speeds, and the names that they made up.

A mask can hide a real difference, so each needs evidence from the run. The masks are part of the trace format.
"""

import functools
import itertools
import os
import re
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import NamedTuple

MASK = "<>"
Masked = set[tuple[str, str]]  # The kind and the text of each thing that was taken out.

_DAY = 86400
_CORES = os.cpu_count() or 1
_SLACK = 2  # Seconds, for a clock that is rounded.
_FEW_IDS = 100  # Among more, six digits of a result could match the start of one by chance.
_DATES = (
    *(f"%Y{gap}%m{gap}%d" for gap in ("-", "/", "_", ".", "")),
    *(f"{day}{gap}%{year}" for gap in "-/._" for day in (f"%m{gap}%d", f"%d{gap}%m") for year in "Yy"),
    *("%a %b %d", "%a, %d %b %Y", "%b %d, %Y", "%B %d, %Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%y-%m-%d", "%y/%m/%d"),
)
_DATES_BEFORE_A_TIME = ("%b%d", "%b %d", "%d %b", "%m-%d", "%m/%d", "%m_%d", "%m%d", "%y%m%d", "%d%m%Y", "%m%d%Y")
_TIME = (
    r"(?P<hour>\d\d?){gap}(?P<minute>[0-5]\d)(?:{gap}(?P<second>[0-5]\d)(?:[.,]\d+|[_-]\d{{6}}|\d{{6}})?){optional}"
    r"(?!\d)(?P<half>[ _]?[AP]M)?(?:Z|[+-]\d\d:?\d\d| 20\d\d\b)?"
)
_NUMBER = r"(?<![\w.])(?P<number>\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\xb5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_UNIT = r"(?P<unit>[nu\xb5\u03bcm]s|s|sec(?:ond)?s?|min(?:ute)?s?|h(?:ours?|rs?)?|m(?= ?\d+(?:\.\d+)?s))(?![a-zA-Z_])"
_TIMED = "batch|compilation|cpu|data|elapsed|epoch|eval|execution|(?:re)?fit|inference|iter|load|preparation|run|score"
_LABEL = (
    rf"(?<![a-z])(?:took|elapsed|duration|latency|seconds|secs|(?:{_TIMED}|step|test|total|train|training|wall)"
    r"[ _]?time)|(?<![a-z][ _])\btime(?: taken)?"
)
_IS = r"['\"]?[:=,| ]+['\"]?"
_LOG_STAMP = re.compile(r"\b[IWEF]\d{4} \d\d:\d\d:\d+\.\d+(?: +\d+\b)?")  # Of glog and absl, with a thread's id.
_CLOCK = re.compile(r"(?<![\d:])" + _TIME.format(gap="[:_-]", optional=""))
_EPOCH = re.compile(r"(?<!\d)(?<!\d\.)\d{10}(?:\.\d+|\d{3}|\d{6}|\d{9})?(?!\d)")
_ESTIMATE = re.compile(rf"(?i)(?P<label>\b(?:eta|remaining){_IS})(?:\d+ days?, )?(?:\d+(?::\d\d)+|[\d.]+ ?[hms]\b)")
_BAR_TIMES = re.compile(r"(?<=\[)[\d:]{5,}(?:<[\d:?]+)?(?=[,\]])")
_STOPWATCH = re.compile(r"(?<![\w:.])(\d\d?):([0-5]\d):([0-5]\d(?:\.\d+)?)(?![\d:])")
_SPEED = re.compile(
    r"(?:(?<![\w.])\d[\d,]*(?:\.\d+)?|\?) ?(?:(?!(?:k?m|rad)/)[A-Za-z]*/s(?:ec(?:ond)?)?"
    r"|[mu\xb5\u03bc]?s/(?:it|step|epoch|batch|sample|trial))\b"
)
_LABELLED_SPEED = re.compile(rf"(?i)(?P<label>(?:_per_sec(?:ond)?|[a-z]/s(?:ec)?|\bfps|\bthroughput){_IS}){_NUMBER}")
_NO_LABEL = r"(?!(?<= .)=|(?<= min)[:= ] *-?\d(?![\d.]* ?s))"  # As in `loss 0.1 s=2` and `mean 0.1 min 0.0`.
_DURATION = re.compile(rf"(?:{_NUMBER}|(?<=\d[hm])(?P<part>\d+(?:\.\d+)?)) ?{_UNIT}{_NO_LABEL}")
_LABELLED_DURATION = re.compile(
    rf"(?i)(?P<label>(?:{_LABEL})(?:(?:_| ?[(\[])(?-i:{_UNIT})[)\]]?|_?\b){_IS}"
    rf"|\b(?:completed|done|finished|trained) in (?=\d+\.\d+\W*$)){_NUMBER}"
)
_ADDRESS = re.compile(r'(?P<label>\bat |"shared_object_id": )(?:0x[0-9a-fA-F]{6,}|\d{12,})')
_BARE_ADDRESS = re.compile(r"(?<![\w.])1[34]\d{13}(?![\w.])")  # An `id()`, where Linux maps memory.
_PORT = re.compile(r"(?P<label>(?:localhost|127\.0\.0\.1|::1|<>)\]?:)\d{5}\b")
_SOURCE_LINE = re.compile(r"(?P<label>\.py:)\d+(?=: \w*Warning)")
_HEX = re.compile(r"(?<![0-9a-f])(?<!\d\.)(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{6,32})(?![0-9a-f])")
_WORD = re.compile(r"[\w.-]{8,}")
_INTEGER = re.compile(r"(?P<label>(?i:pid|process|ipykernel|<>)[\W_]{1,3})?(?<!\d)(?<!\d\.)(?P<number>\d{2,7})(?!\d)")
_VERSION = re.compile(r"(?P<label>version_|v_num[=:] ?)(?P<number>\d+)(?:\.0+)?(?!\d)")
_ANY_NUMBER = re.compile(
    r"(?<![\d.])(?<!\d:)((?:(?<= )\d{1,3}(?:,\d{3})+(?![\d,])|\d+)(?:\.\d+)?(?:[eE][-+]\d{1,3})?)|(?<=\d:)[\d.]+"
)
_PADDING = re.compile(rf"[\s━╸╺]*(?:{MASK}[\s━╸╺]*)+")


class Measure(NamedTuple):
    """A number that has been seen to follow the pace of the clock."""

    shape: str  # Of its line.
    position: int  # Among that line's numbers.
    kind: str


@dataclass(frozen=True)
class Evidence:
    """What one run, or several, is known to have seen or made."""

    spans: frozenset[tuple[float, float]] = frozenset()
    seconds: frozenset[float] = frozenset()  # How long it took.
    places: frozenset[str] = frozenset()  # The project's folder, and ours.
    main_processes: frozenset[int] = frozenset()
    processes: frozenset[int] = frozenset()
    uuids: frozenset[str] = field(default=frozenset(), repr=False)
    temporary_names: frozenset[str] = frozenset()
    folders: frozenset[str] = frozenset()  # The names of those that it made.
    measures: frozenset[Measure] = frozenset()

    def __or__(self, other: "Evidence") -> "Evidence":
        return Evidence(*(getattr(self, each.name) | getattr(other, each.name) for each in fields(self)))


class Masks:
    """Two runs are compared under the evidence of both, so that a constant is never masked in only one."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._longest = max(evidence.seconds, default=0)
        self._temporary = {part for name in evidence.temporary_names for part in (name, name.rpartition(".")[0])}
        self._measures: dict[str, dict[int, str]] = {}
        for each in sorted(evidence.measures):
            self._measures.setdefault(each.shape, {})[each.position] = each.kind
        self._dates = self._spellings(_DATES)
        dates = sorted(self._dates | self._spellings(_DATES_BEFORE_A_TIME), key=len, reverse=True)
        clock = _TIME.format(gap="[:_.hm-]?", optional="?")
        dated = rf"(?<![\d])(?<!\d\.)(?P<date>{_any_of(dates)})(?:(?:[T_/-]|,? +|--|__)?{clock}|(?!\d))"
        places = _any_of(sorted(evidence.places - {os.sep}, key=len, reverse=True))
        machine = rf"{places}|(?<![A-Za-z0-9]){re.escape(socket.gethostname())}(?![A-Za-z0-9])"
        self._rules: list[tuple[str, re.Pattern[str], Callable[[re.Match[str]], object]]] = [
            ("folders", re.compile(machine), bool),
            ("temporary names", _WORD, lambda match: match[0].rstrip(".") in self._temporary),
            ("UUIDs", _HEX, self._is_uuid),
            ("times", _LOG_STAMP, bool),
            ("times", re.compile(dated), self._is_dated),
            ("times", _EPOCH, lambda match: self._is_during(int(match[0][:10]))),
            ("durations", _ESTIMATE, bool),
            ("times", _CLOCK, self._is_on_the_clock),
            ("durations", _BAR_TIMES, bool),
            ("durations", _STOPWATCH, lambda m: int(m[1]) * 3600 + int(m[2]) * 60 + float(m[3]) <= self._longest + 1),
            ("speeds", _SPEED, bool),
            ("speeds", _LABELLED_SPEED, bool),
            ("durations", _DURATION, self._could_take),
            ("durations", _LABELLED_DURATION, self._could_take),
            ("addresses", _ADDRESS, bool),
            ("addresses", _BARE_ADDRESS, lambda match: not int(match[0]) % 16),
            ("addresses", _PORT, bool),
            ("addresses", _SOURCE_LINE, bool),
            ("process ids", _INTEGER, self._is_process),
            ("folders", _VERSION, lambda match: f"version_{match['number']}" in evidence.folders),
        ]

    def apply(self, line: str, taken: Masked | None = None) -> str:
        line = self._without_measures(line, taken) if self._measures else line
        for kind, pattern, is_shown in self._rules:
            line = pattern.sub(functools.partial(_mask, kind, is_shown, taken), line)
        return _PADDING.sub(MASK, line) if MASK in line else line

    def could_all_take(self, pairs: Iterable[tuple[str, str]]) -> bool:
        """Whether the run had time for all the durations that differ. One that counts on adds what it gains."""
        last: dict[tuple[str, int], float] = {}
        spent: defaultdict[tuple[str, int], float] = defaultdict(float)
        for line, other in pairs:
            words = re.sub(r"[\W\d]+", "", line)
            for at, match in enumerate(filter(self._could_take, _LABELLED_DURATION.finditer(line))):
                spent[words, at] += max(_seconds(match) - last.get((words, at), 0), 0) * (match[0] not in other)
                last[words, at] = _seconds(match)
        return max(spent.values(), default=0) <= (self._longest + 0.5) * _CORES

    def _without_measures(self, line: str, taken: Masked | None) -> str:
        """Each becomes a zero, so that the other masks still know `1m 2.5s`."""
        if not (kinds := self._measures.get(split_numbers(line)[0])):
            return line
        positions = itertools.count()

        def zeroed(match: re.Match[str]) -> str:
            if not match[1] or (kind := kinds.get(next(positions))) is None:
                return match[0]
            if taken is not None:
                taken.add((kind, match[0]))
            return "0"

        return " ".join(_ANY_NUMBER.sub(zeroed, line).split())

    def _spellings(self, formats: tuple[str, ...]) -> set[str]:
        moments = (m for began, ended in self._evidence.spans for m in (*range(int(began), int(ended), _DAY), ended))
        days = [read(moment) for moment in moments for read in (time.localtime, time.gmtime)]
        padded = {time.strftime(each, day) for each in formats for day in days}
        return {re.sub(r"(?<=[a-z] )0", pad, each) for each in padded for pad in ("0", " ", "")}

    def _is_during(self, moment: float) -> bool:
        return any(began - _SLACK <= moment <= ended + _SLACK for began, ended in self._evidence.spans)

    def _is_dated(self, match: re.Match[str]) -> bool:
        return self._is_on_the_clock(match) if match["hour"] else match["date"] in self._dates

    def _is_on_the_clock(self, match: re.Match[str]) -> bool:
        hour = int(match["hour"]) % 12 + 12 * ("P" in match["half"]) if match["half"] else int(match["hour"])
        shown = hour * 3600 + int(match["minute"]) * 60 + int(match["second"] or 0)
        early = _SLACK if match["second"] else 60
        return any(
            (shown - offset - began + early) % _DAY <= ended - began + early + _SLACK
            for began, ended in self._evidence.spans
            for offset in (0, time.localtime(began).tm_gmtoff)
        )

    def _could_take(self, match: re.Match[str]) -> bool:
        return _seconds(match) <= (self._longest + 0.5) * (_CORES if "cpu" in match.string.lower() else 1)

    def _is_process(self, match: re.Match[str]) -> bool:
        """Workers are many, and their ids fill a range that a count could fall in."""
        return int(match["number"]) in (self._evidence.processes if match["label"] else self._evidence.main_processes)

    def _is_uuid(self, match: re.Match[str]) -> bool:
        digits = match[0].replace("-", "")
        if len(digits) < 8 and len(self._evidence.uuids) > _FEW_IDS:
            return False
        return any(each.startswith(digits) for each in self._uuid_ends.get(digits[:6], ())) or any(
            each.endswith(digits) for each in self._uuid_ends.get(digits[-6:], ())
        )

    @functools.cached_property
    def _uuid_ends(self) -> dict[str, list[str]]:
        ends: dict[str, list[str]] = {}
        for each in self._evidence.uuids:
            for end in each[:6], each[-6:]:
                ends.setdefault(end, []).append(each)
        return ends


def split_numbers(line: str) -> tuple[str, list[str]]:
    """A line's shape, which has none of its numbers or padding, and the numbers, less any minutes and seconds."""
    shape = _ANY_NUMBER.sub(lambda match: "#" if match[1] else "", line.replace("#", "No."))
    return "".join(shape.split()), list(filter(None, _ANY_NUMBER.findall(line)))


def _seconds(match: re.Match[str]) -> float:
    unit = match["unit"] or "s"
    return float(match["number"] or match["part"]) * (_SECONDS.get(unit) or _SECONDS[unit[0]])


def is_label(name: str) -> bool:
    """Whether a number under this name may be a duration. Nothing could show that a column of speeds is no data."""
    return bool(_LABELLED_DURATION.search(f"{name}: 0"))


def _mask(kind: str, is_shown: Callable[[re.Match[str]], object], taken: Masked | None, match: re.Match[str]) -> str:
    if not is_shown(match):
        return match[0]
    if taken is not None:
        taken.add((kind, match[0]))
    return (match.groupdict().get("label") or "") + MASK


def _any_of(texts: list[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"
