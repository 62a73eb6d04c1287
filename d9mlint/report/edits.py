"""A finding's fix as changes to a text, for the formats that carry it."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from d9mlint.checks.finding import Fix, Insert, Remove
from d9mlint.report.outcome import Reported
from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile
from d9mlint.source.splice import Splice, merged
from d9mlint.tables.index import Tables

if TYPE_CHECKING:
    from d9mlint.fixes.replacements import Splicers


class Edits(NamedTuple):
    fix: Fix
    file: SourceFile
    splices: list[Splice]

    @property
    def applicability(self) -> str:
        return "unsafe" if self.fix.unsafe or self.fix.awaits or self.fix.needs else "safe"


class Editor:
    def __init__(self) -> None:
        self._splicers: dict[Path, Splicers] = {}

    def edits(self, reported: Reported) -> Edits | None:
        """Those of the best fix that can be made."""
        finding, project, _ = reported
        for fix in finding.fixes:
            from d9mlint.fixes.replacements import Splicers  # libcst is slow to import, and a clean run does without.
            from d9mlint.fixes.syntax import CannotEdit

            if project.root not in self._splicers:
                self._splicers[project.root] = Splicers(project, Tables(project))
            file = fix.edits[0].site.file
            try:
                splices = list(merged(self._splicers[project.root].splices(fix, file)))
                if any(isinstance(edit, Insert | Remove) for edit in fix.edits):  # Others are parsed as they are made.
                    file.edited(splices)
            except (CannotEdit, InputError):
                continue
            return Edits(fix, file, splices)
        return None
