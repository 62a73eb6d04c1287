"""Fix, analyse again, and go on until nothing is left that can be fixed. All of it happens in memory."""

import ast
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from d9mlint.analysis.tables import Tables
from d9mlint.checks.finding import Finding, Fix, mended_ops
from d9mlint.fixes.idle_imports import without_idle_imports
from d9mlint.fixes.splicing import Splicer
from d9mlint.fixes.syntax import CannotEdit
from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile
from d9mlint.source.project import Project
from d9mlint.source.splice import Splice

_MOST_ROUNDS = 12

Key = tuple[str, Path, str, str]


@dataclass
class Fixed:
    project: Project
    remaining: list[Finding]
    mended: list[Finding] = field(default_factory=list)
    failed: set[Key] = field(default_factory=set)


def key_of(finding: Finding) -> Key:
    """What identifies a finding while the lines around it move."""
    return finding.rule, finding.site.file.path, finding.site.text, finding.subject


def fix_project(project: Project, findings: list[Finding], check: Callable[[Project], list[Finding]]) -> Fixed:
    """A fix that does not make its finding go away is taken back, so that a second `--fix` changes nothing."""
    tables = Tables(project)
    state = Fixed(project, findings)
    for _ in range(_MOST_ROUNDS):
        files, applied = _round(state, tables, is_last=False)
        if not applied:
            files, applied = _round(state, tables, is_last=True)
        if not applied:
            break
        edited = replace(state.project, files=state.project.files | files)
        remaining = check(edited)
        expected = Counter(map(key_of, state.remaining)) - Counter(map(key_of, applied))
        left = Counter(map(key_of, remaining))
        if stuck := {key for key in map(key_of, applied) if left[key] > expected[key]}:
            state.failed |= stuck
        else:
            state = Fixed(edited, remaining, state.mended + applied, state.failed)
    if tidied := without_idle_imports(project, state.project, tables):
        state.project = replace(state.project, files=state.project.files | tidied)
        state.remaining = check(state.project)
    for finding in state.remaining:
        if key_of(finding) in state.failed:
            finding.fixes = []
    return state


def _round(state: Fixed, tables: Tables, *, is_last: bool) -> tuple[dict[Path, SourceFile], list[Finding]]:
    try:
        return _batch_of(state, _Batch(state.project, tables, careful=False), is_last=is_last)
    except InputError:
        return _batch_of(state, _Batch(state.project, tables, careful=True), is_last=is_last)


def _batch_of(state: Fixed, batch: "_Batch", *, is_last: bool) -> tuple[dict[Path, SourceFile], list[Finding]]:
    applied: list[Finding] = []
    mended: set[ast.AST] = set()

    def is_allowed(fix: Fix) -> bool:
        is_safe = not fix.unsafe and fix.awaits <= mended
        return (is_safe or state.project.settings.unsafe_fixes) and (is_last or not fix.goes_last)

    for finding in sorted(state.remaining, key=lambda f: len(f.fixes[0].awaits) if f.fixes else 0):
        for fix in () if key_of(finding) in state.failed else filter(is_allowed, finding.fixes):
            try:
                if batch.add(fix):  # Otherwise it gets its turn in the next round.
                    applied.append(replace(finding, fixes=[fix]))
                    mended |= mended_ops(applied[-1:])
                break
            except (CannotEdit, InputError):
                continue
    for finding in applied:
        for fix in filter(is_allowed, finding.fixes[0].also):
            with suppress(CannotEdit, InputError):
                if batch.add(fix):
                    finding.fixes.append(fix)
    return batch.files(), applied


class _Batch:
    """The fixes of one round. A `careful` one parses a file after each fix, and so finds the one that breaks it."""

    def __init__(self, project: Project, tables: Tables, *, careful: bool) -> None:
        self._project = project
        self._tables = tables
        self._careful = careful
        self._chosen: dict[Path, list[Splice]] = {}  # By their starts.
        self._splicers: dict[Path, Splicer] = {}

    def add(self, fix: Fix) -> bool:
        """False if another fix has taken some of the same text."""
        new = [(part.path, self._splicer(part.path).splices(part)) for part in (fix, *fix.needs)]
        if any(self._is_taken(path, splice) for path, splices in new for splice in splices):
            return False
        for path, splices in new if self._careful else ():
            self._project.files[path].edited(self._chosen.get(path, []) + splices)
        for path, splices in new:
            for splice in splices:
                insort(self._chosen.setdefault(path, []), splice, key=_span)
        return True

    def files(self) -> dict[Path, SourceFile]:
        return {path: self._project.files[path].edited(splices) for path, splices in self._chosen.items()}

    def _splicer(self, path: Path) -> Splicer:
        if path not in self._splicers:
            self._splicers[path] = Splicer(self._project.files[path], self._tables)
        return self._splicers[path]

    def _is_taken(self, path: Path, splice: Splice) -> bool:
        taken = self._chosen.get(path, [])
        first, last = (bisect_left(taken, (offset, 0), key=_span) for offset in (splice.start, splice.end + 1))
        return any(map(splice.overlaps, taken[max(first - 1, 0) : last]))


def _span(splice: Splice) -> tuple[int, int]:
    return splice.start, splice.end
