"""The `json` format: a list in the shape that ruff gives."""

import json
from collections.abc import Iterator

from d9mlint.report.edits import Editor, Edits
from d9mlint.report.outcome import Outcome, Reported
from d9mlint.source.location import Grid, Range, cell_and_range
from d9mlint.source.notebooks import Notebook
from d9mlint.source.splice import Splice


def render(outcome: Outcome) -> str:
    editor = Editor()
    return json.dumps([_finding(reported, editor.edits(reported)) for reported in outcome.left], indent=2) + "\n"


def render_statistics(outcome: Outcome) -> str:
    rows = [
        {"code": rule, "name": rule, "count": found, "fixable": fixable == found, "fixable_count": fixable}
        for rule, found, fixable in outcome.tallies()
    ]
    return json.dumps(rows, indent=2) + "\n"


def _finding(reported: Reported, edits: Edits | None) -> dict[str, object]:
    finding = reported.finding
    cell, place = cell_and_range(finding.site)
    return {
        "code": finding.rule,
        "message": finding.message,
        "help": finding.help,
        "filename": str(finding.site.file.path),
        "cell": cell,
        **_locations(place),
        "fix": edits and _fix(edits),
    }


def _fix(edits: Edits) -> dict[str, object]:
    file = edits.file
    if isinstance(file, Notebook):
        cells = file.by_cell(edits.splices)
        changes = [{**edit, "cell": cell.number} for cell, splices in cells for edit in _edits(cell.source, splices)]
    else:
        changes = list(_edits(file.text, edits.splices))
    return {
        "applicability": edits.applicability,
        "message": edits.fix.title,
        "filename": str(file.path),
        "edits": changes,
    }


def _edits(text: str, splices: list[Splice]) -> Iterator[dict[str, object]]:
    grid = Grid(text)
    for splice in splices:
        yield {"content": splice.text, **_locations(grid.range(splice.start, splice.end))}


def _locations(place: Range) -> dict[str, dict[str, int]]:
    return {
        "location": {"row": place.row, "column": place.column},
        "end_location": {"row": place.end_row, "column": place.end_column},
    }
