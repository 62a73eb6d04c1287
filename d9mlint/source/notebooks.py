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
from d9mlint.source.magics import as_python, is_mask
from d9mlint.source.parsing import MAX_CODE
from d9mlint.source.splice import Splice, merged

# Each cell follows a line of ours, so that the end of one cell and the start of the next are different offsets.
_DIVIDER = " #"
_DIVIDER_BEFORE_INDENT = "if 1:"  # IPython lets a whole cell be indented.
_INDENTED = re.compile(r"(?:[ \t]*(?:#[^\r\n]*)?[\r\n])*(?:[ \t]*\f)?[ \t]+[^\s#]")


class Cell(NamedTuple):
    """`number` counts all cells from 1. The source starts at the offset `start` of the notebook's `text`."""

    number: int
    source: str
    start: int


class Notebook(SourceFile):
    cells: list[Cell]

    def line(self, row: int) -> Line:
        offset = self.line_starts[min(row, len(self.lines)) - 1]
        cell = self._cell_at(offset)
        above = max(row - bisect.bisect_right(self.line_starts, cell.start), 0)
        return Line(cell.number, above + 1, "".join(split_lines(cell.source)[above : above + 1]).rstrip("\r\n"))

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
        sources = dict(self._sources())
        if sum(map(len, sources.values())) > MAX_CODE:
            raise self._error(f"not checked: the code is larger than the limit of {MAX_CODE >> 20} MiB")
        self.newline = newline = "\r\n" if first_line_end("".join(sources.values())) == "\r\n" else "\n"
        self.cells, parts, size = [], [], 0
        for number, source in sources.items():
            if source and (code := as_python(source)) is not None:
                divider = (_DIVIDER_BEFORE_INDENT if _INDENTED.match(code) else _DIVIDER) + newline
                self.cells.append(Cell(number, source, size + len(divider)))
                parts.append(divider + code + newline)
                size += len(parts[-1])
        return "".join(parts)

    def _parse(self) -> ast.Module:
        tree, body = super()._parse(), []
        for node in tree.body:
            cell = self._cell_at(self.line_starts[node.lineno - 1])
            last = self._cell_at(self.line_starts[(node.end_lineno or node.lineno) - 1])
            if isinstance(node, ast.If) and self.line_starts[node.lineno] == last.start:
                body += node.body
            elif cell is last:
                body.append(node)
            else:
                raise InputError(f"{self.place(node.lineno)}: syntax error: the statement runs on into another cell")
        tree.body = [node for node in body if not is_mask(node)]  # Or a fix might land in the `!pip install` cell.
        return tree

    def _sources(self) -> Iterator[tuple[int, str]]:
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
                yield number, "".join(lines)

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
