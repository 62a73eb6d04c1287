"""Places in the text of a valid JSON document, and changes to it that keep every other byte."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import count, pairwise
from typing import NamedTuple

from d9mlint.source.entries import MAX_NESTING, MAX_VALUES, TOO_DEEP, TOO_MANY, Entry, KeyPath, Span, Unreadable, placed
from d9mlint.source.splice import Splice

_DECODER = json.JSONDecoder()
_GAP = re.compile(r"[ \t\r\n,:]*")
_CHARACTER = re.compile(r'\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u\w{4}|\\.|[^"]')


def members(document: str, start: int) -> dict[str | int, int]:
    """Where each value starts, in the object or array at or after an offset."""
    return {key: span.start for key, span in _members(document, _skip(document, start))}


def json_entries(document: str) -> Entry:
    if document.count(",") > MAX_VALUES:
        raise Unreadable(TOO_MANY)
    try:
        value = json.loads(document)
    except ValueError as error:
        raise Unreadable(f"not valid JSON: {error}") from None
    except RecursionError:
        raise Unreadable(TOO_DEEP) from None
    start = _skip(document, 0)
    return placed(value, dict(_spans(document, (), Span(start, start, len(document.rstrip())))))


def _spans(document: str, path: KeyPath, span: Span) -> Iterator[tuple[KeyPath, Span]]:
    yield path, span
    if document[span.start] in "[{" and len(path) <= MAX_NESTING:
        for key, inner in _members(document, span.start):
            yield from _spans(document, (*path, key), inner)


def _members(document: str, start: int) -> Iterator[tuple[str | int, Span]]:
    position = _skip(document, start + 1)
    for index in count():
        if document[position] in "]}":
            return
        key, first = index, position
        if document[start] == "{":
            key, end = _DECODER.raw_decode(document, position)
            position = _skip(document, end)
        end = _DECODER.raw_decode(document, position)[1]
        yield key, Span(first, position, end)
        position = _skip(document, end)


def _skip(document: str, position: int) -> int:
    found = _GAP.match(document, position)
    assert found is not None
    return found.end()


class _Character(NamedTuple):
    """`gap` lies between it and the next one: it closes one string of the list, and opens another."""

    spelling: str
    gap: str


class StoredText:
    """A text that is not empty, stored as one string or as a list of its lines."""

    def __init__(self, document: str, start: int) -> None:
        self._document = document
        strings = list(members(document, start).values()) if document[start] == "[" else [start]
        self._spans = [
            found.span()
            for string in strings
            for found in _CHARACTER.finditer(document, string + 1, _DECODER.raw_decode(document, string)[1] - 1)
        ]
        space = document[start + 1 : strings[0]] or " " * (document[start - 1] == " ")
        self._line_gap = f'",{space}"' if document[start] == "[" else ""

    def offset(self, index: int) -> int:
        """Where a character of the text starts in the document."""
        return self._spans[index][0] if index < len(self._spans) else self._spans[-1][1]

    def splice(self, splices: Iterable[Splice]) -> Splice:
        """The one change to the document that makes these, which are in order, to the text."""
        old, new, position = self._characters(), [], 0
        for splice in splices:
            new += [*old[position : splice.start], *map(self._spell, splice.text)]
            position = splice.end
        new += old[position:]
        text = "".join(spelling + gap for spelling, gap in new[:-1]) + (new[-1].spelling if new else "")
        return Splice(self._spans[0][0], self._spans[-1][1], text)

    def _characters(self) -> list[_Character]:
        document, spans = self._document, self._spans
        pairs = pairwise(spans)
        last = document[slice(*spans[-1])]
        return [
            *(_Character(document[start:end], document[end:following]) for (start, end), (following, _) in pairs),
            _Character(last, self._line_gap * (last == r"\n")),
        ]

    def _spell(self, character: str) -> _Character:
        spelling = json.dumps(character, ensure_ascii=self._document.isascii())[1:-1]
        return _Character(spelling, self._line_gap * (character == "\n"))
