"""A finding's fix as changes to a text, for the formats that carry it."""

from pathlib import Path
from typing import NamedTuple

from d9mlint.checks.finding import Fix
from d9mlint.report.outcome import Reported
from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile
from d9mlint.source.splice import Splice, in_order
from d9mlint.tables.index import Tables


class Edits(NamedTuple):
    fix: Fix
    file: SourceFile
    splices: list[Splice]

    @property
    def applicability(self) -> str:
        return "unsafe" if self.fix.unsafe or self.fix.awaits or self.fix.needs else "safe"


class Editor:
    def __init__(self) -> None:
        self._tables: dict[Path, Tables] = {}

    def edits(self, reported: Reported) -> Edits | None:
        """Those of the best fix that can be made."""
        finding, project, _ = reported
        for fix in finding.fixes:
            from d9mlint.fixes.splicing import Splicer  # libcst is slow to import, and a clean run has no need of it.
            from d9mlint.fixes.syntax import CannotEdit

            if project.root not in self._tables:
                self._tables[project.root] = Tables(project)
            file = fix.edits[0].site.file
            try:
                splices = in_order(Splicer(file, self._tables[project.root]).splices(fix))
                file.edited(splices)
            except (CannotEdit, InputError):
                continue
            return Edits(fix, file, splices)
        return None
