"""The values of a settings file, each with its place in the text."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_VALUES = 10_000  # With aliases expanded. A file with more is data.
MAX_NESTING = 50
OPAQUE = object()  # What only the program's own loader can make, such as a value with a YAML tag.

KeyPath = tuple[object, ...]


class Unreadable(Exception):
    """The message is the cause."""


TOO_MANY = f"it has more than {MAX_VALUES:,} values"
TOO_DEEP = f"it is nested more than {MAX_NESTING} deep"


class Span(NamedTuple):
    """Offsets: where the key starts, and where the value starts and ends."""

    key: int
    start: int
    end: int


@dataclass(eq=False, slots=True)
class Entry:
    """`value` is a scalar, or a dict or list of entries. A `shared` one serves an unrelated key too, by an alias."""

    value: Any
    span: Span
    shared: bool = False

    @property
    def plain(self) -> Any:
        if type(self.value) is dict:
            return {key: entry.plain for key, entry in self.value.items()}
        return [entry.plain for entry in self.value] if type(self.value) is list else self.value


def placed(value: Any, spans: Mapping[KeyPath, Span], path: KeyPath = (), span: Span | None = None) -> Entry:
    """What a library has parsed, with its places. A table that TOML only implies has its parent's."""
    if len(path) > MAX_NESTING:
        raise Unreadable(TOO_DEEP)
    span = spans.get(path, span or Span(0, 0, 0))
    if type(value) is dict:
        value = {key: placed(item, spans, (*path, key), span) for key, item in value.items()}
    elif type(value) is list:
        value = [placed(item, spans, (*path, index), span) for index, item in enumerate(value)]
    elif not isinstance(value, str | int | float | None):
        value = OPAQUE
    return Entry(value, span)
