"""Where a finding is shown."""

import ast
from typing import NamedTuple

from d9mlint.source.files import Site


class Range(NamedTuple):
    """Rows and columns count from 1, columns in characters. The end is exclusive."""

    row: int
    column: int
    end_row: int
    end_column: int


def range_of(site: Site) -> Range:
    file, node = site
    row, column = node.lineno, file.column(node.lineno, node.col_offset)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and (node.func.end_lineno or row) > row:
        # In a chain of calls over several lines, the method itself is the place.
        row = node.func.end_lineno or row
        column = max(file.column(row, node.func.end_col_offset or 0) - len(node.func.attr), 0)
    end_row = node.end_lineno or row
    return Range(row, column + 1, end_row, file.column(end_row, node.end_col_offset or 0) + 1)
