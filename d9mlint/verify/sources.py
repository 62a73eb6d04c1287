"""The user's lines, as the recorder numbers them and as the user does. In a notebook those differ."""

import json
import re
from pathlib import Path

from d9mlint.source.disk import read_source
from d9mlint.source.errors import InputError
from d9mlint.source.files import Line, display
from d9mlint.source.notebooks import Notebook

Place = tuple[str, int]


def line(place: Place) -> Line:
    try:
        return read_source(Path(place[0]).resolve()).line(place[1])
    except InputError:
        return Line(None, place[1], "")


def shown(place: Place) -> str:
    cell, row, _ = line(place)
    return f"{place[0]}:{row}" if cell is None else f"{place[0]}:cell {cell}:{row}"


def cells(path: Path) -> list[Place]:
    """For each cell that a kernel is given, in turn, the rows of the notebook's code that lie above it."""
    notebook = read_source(path)
    assert isinstance(notebook, Notebook)
    starts = {cell.number: notebook.text.count("\n", 0, cell.start) for cell in notebook.cells}
    found = []
    for number, cell in enumerate(json.loads(notebook.content).get("cells", ()), 1):
        source = "".join(cell.get("source", ""))
        is_skipped = "skip-execution" in cell.get("metadata", {}).get("tags", ())
        if cell.get("cell_type") == "code" and source.strip() and not is_skipped:
            dropped = re.split(r"\S", source, maxsplit=1)[0].count("\n")  # IPython drops the blank lines at the top.
            found.append((display(path), starts.get(number, 0) + dropped))
    return found
