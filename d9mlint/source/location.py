"""Where a finding is shown."""

import ast
import bisect
import os
import re
from pathlib import Path
from typing import NamedTuple

from d9mlint.source.files import Site, SourceFile, working_directory


class Range(NamedTuple):
    """Rows and columns count from 1, columns in characters. The end is exclusive."""

    row: int
    column: int
    end_row: int
    end_column: int


class Grid:
    """Turns offsets in a text into rows and columns."""

    def __init__(self, text: str) -> None:
        self._starts = [0, *(found.end() for found in re.finditer(r"\r\n?|\n", text))]

    def range(self, start: int, end: int) -> Range:
        row, end_row = (bisect.bisect_right(self._starts, offset) for offset in (start, end))
        return Range(row, start - self._starts[row - 1] + 1, end_row, end - self._starts[end_row - 1] + 1)


def range_of(site: Site) -> Range:
    """In the file's `text`."""
    file, node = site
    row, column = node.lineno, file.column(node.lineno, node.col_offset)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and (node.func.end_lineno or row) > row:
        # In a chain of calls over several lines, the method itself is the place.
        row = node.func.end_lineno or row
        column = max(file.column(row, node.func.end_col_offset or 0) - len(node.func.attr), 0)
    end_row = node.end_lineno or row
    return Range(row, column + 1, end_row, file.column(end_row, node.end_col_offset or 0) + 1)


def span_of(site: Site) -> tuple[int, int]:
    """The same as offsets."""
    place, starts = range_of(site), site.file.line_starts
    return starts[place.row - 1] + place.column - 1, starts[place.end_row - 1] + place.end_column - 1


def cell_and_range(site: Site) -> tuple[int | None, Range]:
    """As the author sees it: in a notebook, rows count from the top of the cell."""
    place = range_of(site)
    cell, row, _ = site.file.line(place.row)
    return cell, place._replace(row=row, end_row=place.end_row - place.row + row)


def place_of_error(error: str) -> tuple[Path, tuple[int, ...]] | None:
    """The file that an error names first, with any row and column. A cell's rows are not the file's."""
    for found in re.finditer(r"(:cell \d+)?((?::\d+){0,2}): ", error):
        if os.path.isfile(path := working_directory() / error[: found.start()]):
            return path, () if found[1] else tuple(map(int, found[2].split(":")[1:]))
    return None


class StoredRanges:
    """Ranges in files as they are stored, for tools that take a notebook for the JSON that it is."""

    def __init__(self) -> None:
        self._grids: dict[SourceFile, Grid] = {}

    def of_site(self, site: Site) -> Range:
        return self.of_span(site.file, *map(site.file.stored_offset, span_of(site)))

    def of_span(self, file: SourceFile, start: int, end: int) -> Range:
        if file not in self._grids:
            self._grids[file] = Grid(file.content)
        return self._grids[file].range(start, end)
