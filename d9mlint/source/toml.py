"""Reading TOML with errors fit for users, and finding the places of its values."""

import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from d9mlint.source.disk import decode, read_bytes
from d9mlint.source.entries import MAX_VALUES, TOO_DEEP, TOO_MANY, Entry, KeyPath, Span, Unreadable, placed
from d9mlint.source.errors import InputError
from d9mlint.source.files import display

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_STRING = r""""{3}(?:[^\\]|\\.)*?"{3,5}|'{3}.*?'{3,5}|"(?:[^"\\]|\\.)*"|'[^']*'"""
_GAP = re.compile(r"(?:[\s,]|#[^\n]*)*")
_KEY = re.compile(rf"""(?:{_STRING}|[^=\]"'])+""")
_SCALAR = re.compile(rf"{_STRING}|[^\s,\]}}#]+(?: \d[^\s,\]}}#]*)?", re.DOTALL)  # A date and its time may be apart.


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return parse_toml(decode(path, read_bytes(path)))
    except Unreadable as error:
        raise InputError(f"{display(path)}: {error}") from None


def toml_entries(text: str) -> Entry:
    if text.count("=") + text.count(",") > MAX_VALUES:
        raise Unreadable(TOO_MANY)
    value = parse_toml(text)
    try:
        return placed(value, _Places(text).spans)
    except RecursionError:
        raise Unreadable(TOO_DEEP) from None


def parse_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise Unreadable(f"not valid TOML: {error}") from None
    except RecursionError:
        raise Unreadable("cannot read: the values are nested too deeply") from None


class _Places:
    """`tomllib` tells none. The text is known to be valid."""

    def __init__(self, text: str) -> None:
        self.spans: dict[KeyPath, Span] = {}
        self._text = text
        self._arrays: Counter[KeyPath] = Counter()
        table: KeyPath = ()
        position = 0
        while (position := self._after(_GAP, position)) < len(text):
            if text[position] == "[":
                table, position = self._header(position)
            else:
                position = self._pair(table, position)

    def _header(self, start: int) -> tuple[KeyPath, int]:
        brackets = 1 + self._text.startswith("[[", start)
        keys, end = self._key(start + brackets)
        path: KeyPath = ()
        for count, key in enumerate(keys, 1):
            path = (*path, key)
            if brackets == 2 and count == len(keys):
                self._arrays[path] += 1
            path = (*path, self._arrays[path] - 1) if path in self._arrays else path
        self.spans[path] = Span(start, start, end + brackets)
        return path, end + brackets

    def _pair(self, table: KeyPath, start: int) -> int:
        keys, end = self._key(start)
        return self._value((*table, *keys), start, self._after(_GAP, end + 1))

    def _value(self, path: KeyPath, key: int, start: int) -> int:
        text, end, index = self._text, start + 1, 0
        if text[start] in "[{":
            while text[end := self._after(_GAP, end)] not in "]}":
                end = self._pair(path, end) if text[start] == "{" else self._value((*path, index), end, end)
                index += 1
        end = end + 1 if text[start] in "[{" else self._after(_SCALAR, start)
        self.spans[path] = Span(key, start, end)
        return end

    def _key(self, start: int) -> tuple[list[str], int]:
        end = self._after(_KEY, start)
        keys, table = [], parse_toml(f"{self._text[start:end]} = 0")
        while table:
            ((key, table),) = table.items()
            keys.append(key)
        return keys, end

    def _after(self, pattern: re.Pattern[str], start: int) -> int:
        found = pattern.match(self._text, start)
        return found.end() if found else len(self._text)
