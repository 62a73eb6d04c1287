"""`# d9mlint: ignore[rule-name]` and `# d9mlint: ignore-file[rule-name]` comments, and the settings like them."""

import contextlib
import re
import tokenize
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from d9mlint.source.documents import Document
from d9mlint.source.errors import Complain, InputError
from d9mlint.source.files import Site, SourceFile, first_row
from d9mlint.source.location import range_of
from d9mlint.source.settings import ALL_RULES, UNCHECKED, Settings, require_rules

UNUSED = "unused-suppression"
_MARKER = re.compile(r"#\s*d9mlint:\s*(?P<word>[\w-]+)(?:\s*(?P<open>\[)(?P<names>[^\]#]*)(?P<close>\])?)?")
_OPENS_A_LIST = re.compile(r"\s*[\[(:=]")
_WORDS = ("ignore", "ignore-file")
_OTHER_TOOLS = ("disable", "noqa", "skip-file", "file-ignore")

Use = tuple[Path, int, str]  # A comment's file, row and rule.


class Suppression(NamedTuple):
    """One rule of one comment. `start` and `end` are columns, from 0."""

    rule: str
    row: int
    start: int
    end: int
    is_file_level: bool


class Suppressions:
    """Decides what is suppressed, and keeps in `used` the comments that have done it."""

    def __init__(self, settings: Settings, rules: Collection[str]) -> None:
        self.used: set[Use] = set()
        self._settings = settings
        self._rules = rules
        self._by_file: dict[SourceFile, list[Suppression]] = {}

    def covers(self, place: Site | SourceFile, rule: str) -> bool:
        """Whether a finding at a site is suppressed, or any finding in a file would be."""
        file = place.file if isinstance(place, Site) else place
        if file not in self._by_file:
            self._by_file[file] = read_suppressions(file, self._rules, lambda _: None)
        if comments := [comment for comment in self._by_file[file] if comment.rule in (rule, ALL_RULES)]:
            rows = _rows_of(place) if isinstance(place, Site) else ()
            comments = [comment for comment in comments if comment.is_file_level or comment.row in rows]
            self.used.update((file.path, comment.row, comment.rule) for comment in comments)
        return bool(comments) or self._settings.ignores_in(file.path, rule) or self._settings.excludes(file.path)


def _rows_of(site: Site) -> tuple[int | None, ...]:
    """A comment counts on the first or last line of the finding, or of the statement or block header that holds it."""
    place, statement = range_of(site), site.statement.node
    last = statement.end_lineno
    if body := getattr(statement, "body", None):
        above = range(first_row(body[0]) - 1, statement.lineno, -1)
        last = next((row for row in above if site.file.lines[row - 1].partition("#")[0].strip()), None)
    return place.row, place.end_row, statement.lineno, last


def is_judged(rule: str, settings: Settings) -> bool:
    """Whether a run looks for findings with this code."""
    if rule == UNUSED:
        return settings.report_unused_suppressions
    if rule == ALL_RULES:
        return settings.select is None and not settings.ignore
    return settings.enables(rule) and (settings.strict or rule != UNCHECKED)


def read_suppressions(file: SourceFile, rules: Collection[str], complain: Complain) -> list[Suppression]:
    found = []
    comments = file.comments() if isinstance(file, Document) else _comments(file)
    for row, column, comment in comments if "d9mlint:" in file.text else ():
        for marker in _MARKER.finditer(comment):
            names = _names(marker, rules, file.place(row), complain)
            span = (column + marker.start(), column + marker.end())
            found += [Suppression(name, row, *span, marker["word"] == "ignore-file") for name in names]
    return found


def _comments(file: SourceFile) -> Iterator[tuple[int, int, str]]:
    lines = (line.rstrip("\r\n") + "\n" for line in file.lines)
    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError):
        tokens = tokenize.generate_tokens(lambda: next(lines, ""))
        yield from ((*token.start, token.string) for token in tokens if token.type == tokenize.COMMENT)


def _names(marker: re.Match[str], rules: Collection[str], place: str, complain: Complain) -> list[str]:
    """The known rules that a comment names. Prose that merely starts with `d9mlint:` is let be."""
    word = marker["word"]
    if word not in _WORDS:
        if marker["open"] or word in _OTHER_TOOLS or word.startswith("ignore"):
            meant = "ignore-file" if "file" in word else "ignore"
            complain(InputError(f"{place}: unknown suppression `{word}`; did you mean `{meant}[rule-name]`?"))
        return []
    if word == "ignore-file" and not _OPENS_A_LIST.match(marker.string, marker.end("word")):
        return [ALL_RULES]
    names = list(dict.fromkeys(filter(None, map(str.strip, (marker["names"] or "").split(",")))))
    if not (names and marker["close"]):
        complain(InputError(f"{place}: a suppression must name its rule: `# d9mlint: {word}[rule-name]`"))
        return []
    try:
        require_rules(names, rules, place)
    except InputError as error:
        complain(error)
    return [name for name in names if name in rules]
