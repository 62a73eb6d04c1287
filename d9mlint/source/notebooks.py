"""A Jupyter notebook as one Python file: its code cells in order."""

import ast
import bisect
import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from d9mlint.source.errors import InputError
from d9mlint.source.files import Line, SourceFile, display, first_line_end, split_lines
from d9mlint.source.json_text import StoredText, members
from d9mlint.source.magics import UNREAD_SEEDING, as_python, is_mask
from d9mlint.source.parser import MAX_CODE, Unparsable, parse
from d9mlint.source.search import SEEDING
from d9mlint.source.splice import Splice, merged

# Each cell follows a line of ours, so that the end of one cell and the start of the next are different offsets.
_DIVIDER = " #"
_DIVIDER_BEFORE_INDENT = "if 1:"  # IPython lets a whole cell be indented.
_INDENTED = re.compile(r"(?:[ \t]*(?:#[^\r\n]*)?[\r\n])*(?:[ \t]*\f)?[ \t]+[^\s#]")
_EXCUSED = ("raises-exception", "skip-execution")  # Jupyter's tags for a cell that need not run.


class Cell(NamedTuple):
    """`number` counts all cells from 1. The source starts at the offset `start` of the notebook's `text`."""

    number: int
    source: str
    start: int


class _Source(NamedTuple):
    number: int
    text: str
    may_be_broken: bool


class Notebook(SourceFile):
    """A cell that does not parse is left out, as it is by a kernel."""

    cells: list[Cell]
    _broken: dict[int, str]  # The error of each such cell, by its number.

    def line(self, row: int) -> Line:
        offset = self.line_starts[min(row, len(self.lines)) - 1]
        cell = self._cell_at(offset)
        above = max(row - bisect.bisect_right(self.line_starts, cell.start), 0)
        return Line(cell.number, above + 1, "".join(split_lines(cell.source)[above : above + 1]).rstrip("\r\n"))

    def unread_code(self) -> str:
        lines = {line for source in self._sources() for line in source.text.splitlines()}
        return "\n".join(lines.difference(self.text.splitlines()))

    def partial_error(self) -> InputError | None:
        if not self._broken:
            return None
        first, *others = self._broken
        cells = f"cells {first}, {', '.join(map(str, others))}" if others else "this cell"
        return InputError(f"{self._broken[first]}; the notebook was checked without {cells}")

    def edited(self, splices: Iterable[Splice]) -> SourceFile:
        file = super().edited(splices)
        if isinstance(file, Notebook) and file._broken != self._broken:
            raise self._error("a fix would break a cell")
        return file

    def stored_offset(self, offset: int) -> int:
        cell = self._cell_at(offset)
        return self._stored(cell).offset(max(offset - cell.start, 0))

    def stored_splices(self, splices: Iterable[Splice]) -> list[Splice]:
        return [self._stored(cell).splice(own) for cell, own in self.by_cell(splices)]

    def by_cell(self, splices: Iterable[Splice]) -> Iterator[tuple[Cell, list[Splice]]]:
        """The same changes, made to each cell's own source."""
        for cell, own in groupby(merged(splices), lambda splice: self._cell_at(splice.start)):
            yield cell, [self._within(cell, splice) for splice in own]

    def _within(self, cell: Cell, splice: Splice) -> Splice:
        """The line end after a cell's last line is ours, and stays out of the cell."""
        start, end, size = splice.start - cell.start, splice.end - cell.start, len(cell.source)
        if start < 0 or end > size + len(self.newline):
            raise InputError(f"{display(self.path)}: a fix would reach beyond cell {cell.number}")
        if end <= size:
            return Splice(start, end, splice.text)
        if start > size:
            return Splice(size, size, self.newline + splice.text.removesuffix(self.newline))
        if not splice.text and cell.source.endswith(self.newline, 0, start):  # The last line goes.
            return Splice(start - len(self.newline), size, "")
        return Splice(start, size, splice.text.removesuffix(self.newline))

    def _cell_at(self, offset: int) -> Cell:
        return self.cells[max(bisect.bisect_right(self.cells, offset, key=lambda cell: cell.start) - 1, 0)]

    def _stored(self, cell: Cell) -> StoredText:
        return StoredText(self.content, members(self.content, self._cell_offsets[cell.number - 1])["source"])

    @cached_property
    def _cell_offsets(self) -> dict[str | int, int]:
        return members(self.content, members(self.content, 0)["cells"])

    def _code(self) -> str:
        sources = list(self._sources())
        if len(whole := "".join(source.text for source in sources)) > MAX_CODE:
            raise self._error(f"not checked: the code is larger than the limit of {MAX_CODE >> 20} MiB")
        self.newline = "\r\n" if first_line_end(whole) == "\r\n" else "\n"
        self.cells, self._broken, text = [], {}, ""
        for source in sources:
            text += self._read_cell(source, len(text))
        return text if self.cells else ""

    def _read_cell(self, source: _Source, offset: int) -> str:
        """Record a cell, and return its part of `text`, which starts at this offset."""
        if not source.text or (code := as_python(source.text)) is None:
            return ""
        divider = (_DIVIDER_BEFORE_INDENT if _INDENTED.match(code) else _DIVIDER) + self.newline
        part = divider + code + self.newline
        try:
            parse(part)
        except Unparsable as error:
            if not source.may_be_broken:
                self._broken[source.number] = f"{display(self.path)}:cell {source.number}{_within_cell(error)}"
            return UNREAD_SEEDING + self.newline if SEEDING.search(source.text) else ""  # Its author may have run it.
        self.cells.append(Cell(source.number, source.text, offset + len(divider)))
        return part

    def _parse(self) -> ast.Module:
        tree, starts = super()._parse(), {cell.start for cell in self.cells}
        body: list[ast.stmt] = []
        for node in tree.body:
            body += node.body if isinstance(node, ast.If) and self.line_starts[node.lineno] in starts else [node]
        tree.body = [node for node in body if not is_mask(node)]  # Or a fix might land in the `!pip install` cell.
        return tree

    def _sources(self) -> Iterator[_Source]:
        document = self._document()
        if not _is_python(document):
            return
        for number, cell in enumerate(document["cells"], 1):
            if not isinstance(cell, dict):
                raise self._error(f"not a notebook: cell {number} is not an object")
            if cell.get("cell_type") == "code" and _find(cell, "metadata", "vscode", "languageId") in (None, "python"):
                source = cell.get("source", "")
                lines = source if isinstance(source, list) else [source]
                if not all(isinstance(line, str) for line in lines):
                    raise self._error(f"not a notebook: the source of cell {number} is not text")
                tags = _find(cell, "metadata", "tags")
                yield _Source(number, "".join(lines), isinstance(tags, list) and any(tag in _EXCUSED for tag in tags))

    def _document(self) -> dict[str, Any]:
        if not self.content.strip():  # Editors make a new notebook as an empty file.
            return {"cells": []}
        try:
            document = json.loads(self.content)
        except json.JSONDecodeError as error:
            place = f"{display(self.path)}:{error.lineno}:{error.colno}"
            raise InputError(f"{place}: not a notebook: {_why_not_json(self.content, error)}") from None
        except ValueError as error:
            raise self._error(f"not a notebook: {error}") from None
        except RecursionError:
            raise self._error("not a notebook: the JSON is nested too deeply") from None
        if isinstance(document, dict) and isinstance(document.get("cells"), list):
            return document
        if _find(document, "worksheets") is not None:
            raise self._error("not checked: the notebook is in format 3; open and save it in Jupyter to upgrade it")
        raise self._error("not a notebook: it has no list of `cells`")

    def _error(self, cause: str) -> InputError:
        return InputError(f"{display(self.path)}: {cause}")


def _within_cell(error: Unparsable) -> str:
    """An error's place and cause, with rows counted from below the divider."""
    cause = re.sub(r"(?<=\bline )\d+", lambda row: str(int(row[0]) - 1), error.cause)
    return f":{max(error.row - 1, 1)}:{error.column}: {cause}" if error.row else f": {cause}"


def _is_python(document: dict[str, Any]) -> bool:
    metadata = document.get("metadata")
    language = _find(metadata, "kernelspec", "language") or _find(metadata, "language_info", "name")
    return not isinstance(language, str) or "python" in language.lower()


def _find(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _why_not_json(content: str, error: json.JSONDecodeError) -> str:
    if content.startswith("version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    if content.startswith("<<<<<<<", error.pos):
        return "it has a merge conflict"
    return f"not valid JSON: {error.msg}"
