"""YAML as entries. They are built from the parser's events, so nothing in the file is ever constructed or run."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from d9mlint.source.entries import MAX_NESTING, MAX_VALUES, OPAQUE, TOO_DEEP, TOO_MANY, Entry, Span, Unreadable

_BREAK = re.compile("\r\n|[\r\n\x85\u2028\u2029]")
_PROPERTIES = re.compile(r"(?:[&!]\S*\s*)*")
_TAG = "tag:yaml.org,2002:"
_SCALARS = {f"{_TAG}{name}" for name in ("null", "bool", "int", "float", "str")}
_COLLECTIONS = {None, "!", *(f"{_TAG}{name}" for name in ("map", "seq", "python/tuple", "python/list", "python/dict"))}
_LONGEST_NUMBER = 100


def yaml_entries(text: str) -> Entry:
    """Those of the first document."""
    try:
        return _Reader(text).document()
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or getattr(error, "reason", "")
        raise Unreadable(f"not valid YAML{f' at line {mark.line + 1}' if mark else ''}: {problem}") from None


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._starts = [0, *(found.end() for found in _BREAK.finditer(text)), len(text)]
        self._events: Iterator[Any] = yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        self._loader = yaml.SafeLoader("")
        self._anchors: dict[str, tuple[Entry, object, int]] = {}  # With the key, and the number of values.
        self._count = 0

    def document(self) -> Entry:
        first = next((event for event in self._events if isinstance(event, yaml.NodeEvent)), None)
        return self._entry(first, None, None, 0) if first else Entry(None, Span(0, 0, 0))

    def _entry(self, event: Any, key: object, key_start: int | None, depth: int) -> Entry:
        before, start = self._count, self._offset(event.start_mark)
        self._count += 1
        if self._count > MAX_VALUES or depth > MAX_NESTING:
            raise Unreadable(TOO_DEEP if depth > MAX_NESTING else TOO_MANY)
        span = Span(start if key_start is None else key_start, start, self._offset(event.end_mark))
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor or "", key, span)
        if isinstance(event, yaml.ScalarEvent):
            value, last = self._scalar(event), event
        else:
            read = self._mapping if isinstance(event, yaml.MappingStartEvent) else self._sequence
            value, last = read(depth + 1)
            value = value if event.tag in _COLLECTIONS else OPAQUE
        end = self._offset(last.end_mark)
        if event.anchor and not event.tag and (properties := _PROPERTIES.match(self._text, start, end)):
            start = properties.end()
        entry = Entry(value, Span(span.key, start, end))
        if event.anchor:
            self._anchors[event.anchor] = (entry, key, self._count - before)
        return entry

    def _alias(self, anchor: str, key: object, span: Span) -> Entry:
        if anchor not in self._anchors:
            raise Unreadable(f"not valid YAML: `*{anchor}` has no complete anchor above it")
        entry, own_key, count = self._anchors[anchor]
        self._count += count
        if self._count > MAX_VALUES:
            raise Unreadable(TOO_MANY)
        if type(entry.value) not in (dict, list) and str(own_key) not in str(key):
            entry.shared = True
            return Entry(entry.value, span)
        return entry

    def _mapping(self, depth: int) -> tuple[Any, Any]:
        inherited: dict[object, Entry] = {}
        own: dict[object, Entry] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._entry(event, None, None, depth)
            entry = self._entry(next(self._events), key.value, key.span.key, depth)
            if getattr(event, "value", "") == "<<" and event.implicit[0]:
                for base in entry.value if type(entry.value) is list else [entry]:
                    inherited = (base.value if type(base.value) is dict else {}) | inherited
            elif type(key.value) not in (dict, list):
                own[key.value] = entry
        return inherited | own, event

    def _sequence(self, depth: int) -> tuple[Any, Any]:
        items = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._entry(event, None, None, depth))
        return items, event

    def _scalar(self, event: Any) -> object:
        if len(event.value) > _LONGEST_NUMBER:
            return OPAQUE if event.tag else event.value
        tag = event.tag or self._loader.resolve(yaml.ScalarNode, event.value, event.implicit)  # type: ignore[no-untyped-call]
        try:
            construct = self._loader.yaml_constructors[tag if tag in _SCALARS else ""]
            return construct(self._loader, yaml.ScalarNode(tag, event.value))
        except (KeyError, ValueError, IndexError):
            return OPAQUE

    def _offset(self, mark: Any) -> int:
        """libyaml's own offsets may count bytes."""
        return min(self._starts[mark.line] + int(mark.column), len(self._text))
