"""Fix, analyse again, and go on until nothing is left that can be fixed. All of it happens in memory."""

import ast
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path

from d9mlint.checks.finding import Change, Finding, Fix, Insert, mended_ops, shown, texts_of
from d9mlint.fixes.idle_imports import without_idle_imports
from d9mlint.fixes.replacements import Splicers
from d9mlint.fixes.syntax import CannotEdit
from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile
from d9mlint.source.project import Project
from d9mlint.source.splice import Splice, in_order
from d9mlint.tables.index import Tables

_MOST_ROUNDS = 12

Key = tuple[str, Path, str, str]
Check = Callable[[Project], list[Finding]]


@dataclass
class Fixed:
    """`mended` are those of the first findings that are gone, and `changes` the fixes that were made."""

    project: Project
    remaining: list[Finding]
    mended: list[Finding] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)


@dataclass
class _Made:
    """A fix, the key of its finding, and where in the text it now is."""

    fix: Fix
    key: Key
    offset: int
    splice: Splice | None  # Its main edit, until that is made.


def key_of(finding: Finding) -> Key:
    """What identifies a finding while the lines around it move."""
    return finding.rule, finding.site.file.path, finding.site.text, finding.subject


def fix_project(project: Project, findings: list[Finding], check: Check, *, trusted: bool = False) -> Fixed:
    """A fix that removes no cause is taken back, so that a second `--fix` changes nothing.

    `trusted` findings are not the check's own, which cannot tell whether their fixes work.
    """
    tables, failed = Tables(project), set[Key]()
    edited, remaining, made = _rounds(project, findings, check, tables, failed)
    while useless := _moved_causes(findings, remaining, made) - failed:
        failed |= useless
        edited, remaining, made = _rounds(project, findings, check, tables, failed)
    tidied = without_idle_imports(project, edited, tables)
    changes = sorted(dict.fromkeys(_change(one, edited, tidied) for one in made), key=lambda change: change[:2])
    if tidied or failed or trusted:  # The check keeps what it learnt last.
        edited = replace(edited, files=edited.files | tidied) if tidied else edited
        remaining = check(edited)
    for finding in remaining:
        if key_of(finding) in failed:
            finding.fixes = []
    return Fixed(edited, remaining, _gone(findings, remaining, made, trusted), [change for *_, change in changes])


def _rounds(
    project: Project, findings: list[Finding], check: Check, tables: Tables, failed: set[Key]
) -> tuple[Project, list[Finding], list[_Made]]:
    made: list[_Made] = []
    for _ in range(_MOST_ROUNDS):
        wanted = [finding for finding in findings if finding.fixes and key_of(finding) not in failed]
        batch = _round(project, wanted, tables, is_last=False)
        batch = batch if batch.made else _round(project, wanted, tables, is_last=True)
        if not batch.made:
            break
        edited = replace(project, files=project.files | batch.files)
        remaining = check(edited)
        expected = Counter(map(key_of, findings)) - Counter(batch.mended)
        left = Counter(map(key_of, remaining))
        if stuck := {key for key in batch.mended if left[key] > expected[key]}:
            failed |= stuck
        else:
            made = batch.shifted([*made, *batch.made])
            project, findings = edited, remaining
    return project, findings, made


def _moved_causes(first: list[Finding], remaining: list[Finding], made: list[_Made]) -> set[Key]:
    """The fixes whose own code is now reported, as a seed is that they draw from a stream which cannot be seeded."""
    known, blamed = set(map(key_of, first)), set()
    for finding in (finding for finding in remaining if key_of(finding) not in known):
        call = finding.site.text.rpartition(".")[2]
        for one in made if not call.isidentifier() else ():
            code = (shown(text) for edit in one.fix.edits for text in texts_of(edit))
            if one.fix.pins and one.fix.path == finding.site.file.path and any(call in text for text in code):
                blamed.add(one.key)
    return blamed


def _gone(first: list[Finding], remaining: list[Finding], made: list[_Made], trusted: bool) -> list[Finding]:
    left, fixed = Counter(map(key_of, remaining)), {one.key for one in made}
    kinds = Counter((f.rule, f.site.file.path, f.subject) for f in first)
    kinds.subtract((f.rule, f.site.file.path, f.subject) for f in remaining)
    gone = []
    for finding in sorted(first, key=lambda finding: key_of(finding) not in fixed):
        key, kind = key_of(finding), (finding.rule, finding.site.file.path, finding.subject)
        if left[key]:
            left[key] -= 1
        elif key in fixed or (made and not trusted and kinds[kind] > 0):  # Another finding's fix may have served it.
            kinds[kind] -= 1
            gone.append(finding)
    return gone


def _change(made: _Made, project: Project, tidied: dict[Path, SourceFile]) -> tuple[Path, int, Change]:
    fix, file = made.fix, project.file(made.fix.path)
    final = tidied.get(fix.path, file)  # It lacks only imports, which are above.
    row = max(bisect_right(file.line_starts, made.offset) - len(file.lines) + len(final.lines), 1)
    return fix.path, row, Change(fix.path, final.place(min(row, len(final.lines))), fix.title, fix.note)


def _round(project: Project, findings: list[Finding], tables: Tables, *, is_last: bool) -> "_Batch":
    try:
        return _Batch(project, tables, careful=False).fill(findings, is_last=is_last)
    except InputError:
        return _Batch(project, tables, careful=True).fill(findings, is_last=is_last)


class _Batch:
    """The fixes of one round. A `careful` one parses a file after each fix, and so finds the one that breaks it."""

    def __init__(self, project: Project, tables: Tables, *, careful: bool) -> None:
        self.files: dict[Path, SourceFile] = {}
        self.made: list[_Made] = []
        self.mended: list[Key] = []
        self._project = project
        self._careful = careful
        self._chosen: dict[Path, list[Splice]] = {}  # By their starts.
        self._seeded: dict[Path, list[Splice]] = {}
        self._splicers = Splicers(project, tables)

    def fill(self, findings: list[Finding], *, is_last: bool) -> "_Batch":
        applied: list[Finding] = []
        ops: set[ast.AST] = set()

        def is_allowed(fix: Fix) -> bool:
            is_safe = not fix.unsafe and fix.awaits <= ops
            return (is_safe or self._project.settings.unsafe_fixes) and (is_last or not fix.goes_last)

        seeded: set[Path | None] = set()
        for finding in sorted(findings, key=lambda f: (len(f.fixes[0].awaits), _adds_seed(f.fixes[0]))):
            for fix in filter(is_allowed, sorted(finding.fixes, key=lambda fix: fix.unsafe)):
                if _adds_seed(fix) and finding.entry in seeded:
                    break  # The other fix may leave the program with a seed of its own.
                with suppress(CannotEdit, InputError):
                    if self._add(fix, key_of(finding)):  # Otherwise it gets its turn in the next round.
                        applied.append(replace(finding, fixes=[fix]))
                        ops |= mended_ops(applied[-1:])
                        seeded |= {finding.entry} if finding.rule == "entropy-seed" and not _adds_seed(fix) else set()
                    break
        for finding in applied:
            for fix in filter(is_allowed, finding.fixes[0].also):
                with suppress(CannotEdit, InputError):
                    self._add(fix, key_of(finding))
        self.mended = list(map(key_of, applied))
        self.files = {path: self._project.file(path).edited(splices) for path, splices in self._chosen.items()}
        return self

    def shifted(self, made: list[_Made]) -> list[_Made]:
        """The same fixes, in the text as this round leaves it."""
        splices = {path: in_order(chosen) for path, chosen in self._chosen.items()}
        growth = {p: [0, *accumulate(len(s.text) - s.end + s.start for s in found)] for p, found in splices.items()}
        for one in (one for one in made if one.fix.path in splices):
            found, main = splices[one.fix.path], one.splice
            index = bisect_left(found, one.offset, key=lambda splice: splice.start)
            index = found.index(main, index) if main else index
            padding = len(main.text) - len(main.text.lstrip()) if main else 0
            one.offset += growth[one.fix.path][index] + padding
            one.splice = None
        return made

    def _add(self, fix: Fix, key: Key) -> bool:
        """False if another fix has taken some of the same text."""
        new = [(part, self._splicers.splices(part, self._project.file(part.path))) for part in (fix, *fix.needs)]
        if any(self._is_taken(part.path, splice) for part, splices in new for splice in splices):
            return False
        for part, splices in new if self._careful else ():
            self._project.file(part.path).edited(self._chosen.get(part.path, []) + splices)
        if fix.seeds_entry and self._seeded.setdefault(fix.path, new[0][1]) != new[0][1]:
            return False
        for part, splices in new:
            for splice in splices:
                insort(self._chosen.setdefault(part.path, []), splice, key=_span)
            self.made.append(_Made(part, key, splices[0].start, splices[0]))
        return True

    def _is_taken(self, path: Path, splice: Splice) -> bool:
        taken = self._chosen.get(path, [])
        first, last = (bisect_left(taken, (offset, 0), key=_span) for offset in (splice.start, splice.end + 1))
        return any(map(splice.overlaps, taken[max(first - 1, 0) : last]))


def _adds_seed(fix: Fix) -> bool:
    return any(isinstance(edit, Insert) and edit.defines for edit in fix.edits)


def _span(splice: Splice) -> tuple[int, int]:
    return splice.start, splice.end
