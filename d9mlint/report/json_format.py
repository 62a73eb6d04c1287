"""The `json` format: a list in the shape that ruff gives."""

import bisect
import json
from collections.abc import Sequence

from d9mlint.analysis.tables import Tables
from d9mlint.checks.finding import Finding
from d9mlint.report.location import range_of
from d9mlint.source.files import SourceFile


def to_json(findings: Sequence[tuple[Finding, Tables]]) -> str:
    return json.dumps([_finding(finding, tables) for finding, tables in findings], indent=2)


def _finding(finding: Finding, tables: Tables) -> dict[str, object]:
    place = range_of(finding.site)
    return {
        "code": finding.rule,
        "message": finding.message,
        "help": finding.help,
        "filename": str(finding.site.file.path),
        "location": {"row": place.row, "column": place.column},
        "end_location": {"row": place.end_row, "column": place.end_column},
        "fix": _fix(finding, tables) if finding.fixes else None,
    }


def _fix(finding: Finding, tables: Tables) -> dict[str, object] | None:
    from d9mlint.fixes.splicing import Splicer  # libcst is slow to import, and a clean run has no need of it.
    from d9mlint.fixes.syntax import CannotEdit

    for fix in finding.fixes:
        file = fix.edits[0].site.file
        try:
            splices = sorted(Splicer(file, tables).splices(fix), key=lambda splice: (splice.start, splice.rank))
        except CannotEdit:
            continue
        return {
            "applicability": "unsafe" if fix.unsafe or fix.awaits else "safe",
            "message": fix.title,
            "filename": str(file.path),
            "edits": [
                {"content": s.text, "location": _position(file, s.start), "end_location": _position(file, s.end)}
                for s in splices
            ],
        }
    return None


def _position(file: SourceFile, offset: int) -> dict[str, int]:
    last_row = len(file.lines) + file.text.endswith(("\n", "\r"))
    row = min(bisect.bisect_right(file.line_starts, offset), last_row)
    return {"row": row, "column": offset - file.line_starts[row - 1] + 1}
