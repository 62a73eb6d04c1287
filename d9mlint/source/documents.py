"""A settings file as source: YAML, JSON or TOML, with a syntax tree made up so that its values have sites."""

import ast
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from d9mlint.source.disk import decode, read_bytes, utf_8_of
from d9mlint.source.entries import OPAQUE, Entry, KeyPath, Unreadable
from d9mlint.source.errors import InputError
from d9mlint.source.files import Site, SourceFile, display
from d9mlint.source.json_text import json_entries
from d9mlint.source.toml import toml_entries

FORMATS = {".yaml": "yaml", ".yml": "yaml", ".json": "json", ".toml": "toml"}
CLASS_KEYS = ("_target_", "class_path")
MAX_DOCUMENT = 2**20  # Bytes. A larger file is data.
_COMMENT = re.compile(r"(?<!\S)#.*")


class Document(SourceFile):
    """The tree has a statement `settings[key] = value` for each entry. A mapping is a call, at its first key."""

    def __getstate__(self) -> dict[str, object]:
        parsed = ("root", "_paths", "_statements")
        return {name: value for name, value in super().__getstate__().items() if name not in parsed}

    @property
    def format(self) -> str:
        return FORMATS[self.path.suffix]

    @cached_property
    def root(self) -> Entry:
        """Raises `InputError` if the text does not parse."""
        try:
            if self.format == "yaml":
                from d9mlint.source.yaml_text import yaml_entries  # Most runs have no need of PyYAML.

                return yaml_entries(self.text)
            return (json_entries if self.format == "json" else toml_entries)(self.text)
        except Unreadable as error:
            raise InputError(f"{display(self.path)}: {error}") from None

    def site_of(self, entry: Entry) -> Site:
        if entry not in self._statements:
            self._statements[entry] = self._statement(entry, "".join(map(str, self._paths[entry][-1:])))
        return Site(self, self._statements[entry].value)

    def entry_at(self, node: ast.AST) -> tuple[Entry, KeyPath]:
        entry = next(entry for entry, statement in self._statements.items() if statement.value is node)
        return entry, self._paths[entry]

    def around(self, node: ast.AST) -> Site:
        """The mapping or list that holds a value."""
        entry = self.root
        for key in self.entry_at(node)[1][:-1]:
            entry = entry.value[key]
        return self.site_of(entry)

    def comments(self) -> Iterator[tuple[int, int, str]]:
        for row, line in enumerate(self.lines if self.format != "json" else (), 1):
            if found := _COMMENT.search(line):
                yield row, found.start(), found[0]

    def _parse(self) -> ast.Module:
        return ast.Module([self._statements[entry] for entry in self._paths if self.site_of(entry)], [])

    @cached_property
    def _statements(self) -> dict[Entry, ast.Assign]:
        return {}

    @cached_property
    def _paths(self) -> dict[Entry, KeyPath]:
        found: dict[Entry, KeyPath] = {}
        pending: list[tuple[Entry, KeyPath]] = [(self.root, ())]
        while pending:
            entry, path = pending.pop()
            if found.setdefault(entry, path) is path and type(entry.value) in (dict, list):
                items = entry.value.items() if type(entry.value) is dict else enumerate(entry.value)
                pending += reversed([(item, (*path, key)) for key, item in items])
        return found

    def _statement(self, entry: Entry, key: str) -> ast.Assign:
        first, start, end = entry.span
        value: ast.expr
        if type(entry.value) is dict:
            shown = next((entry.value[name] for name in (*CLASS_KEYS, *entry.value) if name in entry.value), entry)
            first = start = shown.span.key
            callee = shown.value if type(shown.value) is str and entry.value.keys() & CLASS_KEYS else key
            end = self._end_of_row(start) if type(shown.value) in (dict, list) else shown.span.end
            value = ast.Call(self._at(ast.Name(callee, ast.Load()), start, start), [], [])
        elif type(entry.value) is list:
            value, end = ast.List([], ast.Load()), min(end, self._end_of_row(start))
        else:
            value = ast.Constant(... if entry.value is OPAQUE else entry.value)
        name, index = (
            self._at(ast.Name("settings", ast.Load()), first, first),
            self._at(ast.Constant(key), first, first),
        )
        target = self._at(ast.Subscript(name, index, ast.Store()), first, first)
        statement = ast.Assign([target], self._at(value, start, end))
        vars(statement).update(self._position(first, end))
        return statement

    def _at(self, node: ast.expr, start: int, end: int) -> ast.expr:
        vars(node).update(self._position(start, end))
        return node

    def _position(self, start: int, end: int) -> dict[str, int]:
        (row, column), (end_row, end_column) = self._point(start), self._point(end)
        return {"lineno": row, "col_offset": column, "end_lineno": end_row, "end_col_offset": end_column}

    def _point(self, offset: int) -> tuple[int, int]:
        row = max(min(bisect_right(self.line_starts, offset), len(self.lines)), 1)
        start = self.line_starts[row - 1]
        return row, offset - start if self.text.isascii() else len(self.text[start:offset].encode())

    def _end_of_row(self, offset: int) -> int:
        row = self._point(offset)[0]
        return max(self.line_starts[row - 1] + len(self.line(row).text), offset)


def is_document(path: Path) -> bool:
    return path.suffix in FORMATS


def read_document(path: Path, data: bytes | None = None) -> Document:
    """`data` stands in for what is on the disk."""
    data = read_bytes(path, MAX_DOCUMENT) if data is None else data
    encoding = utf_8_of(data)
    return Document(path, decode(path, data, encoding), encoding)


class Documents:
    """A project's settings files, each read at its first use. Only those in its repository are ever opened."""

    def __init__(self, root: Path = Path(), paths: Sequence[Path] = (), given: Iterable[Document] = ()) -> None:
        """Those `given` stand in for what is on the disk."""
        self.paths = paths
        self._root = root
        self._read = {file.path: file for file in given}

    def with_edited(self, files: Iterable[Document]) -> "Documents":
        return Documents(self._root, self.paths, (*self._read.values(), *files))

    def __repr__(self) -> str:
        return "Documents()"  # No part of a cache key: an analysis records those that it reads.

    def __getitem__(self, path: Path) -> Document:
        if path not in self._read:
            top = next((p for p in (self._root, *self._root.parents) if os.path.exists(p / ".git")), self._root)
            if not Path(os.path.realpath(path)).is_relative_to(top):
                raise InputError(f"{display(path)}: it links to a file outside the project")
            self._read[path] = read_document(path)
        return self._read[path]
