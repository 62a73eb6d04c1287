"""Fix, analyse again, and go on until nothing is left that can be fixed. All of it happens in memory."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from d9mlint.analysis.tables import Tables
from d9mlint.checks.finding import Finding
from d9mlint.fixes.idle_imports import without_idle_imports
from d9mlint.fixes.splicing import Splice, Splicer, apply
from d9mlint.fixes.syntax import CannotEdit
from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile
from d9mlint.source.project import Project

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
        files, applied = _round(state, tables)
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
    if tidied := without_idle_imports(project, state.project):
        state.project = replace(state.project, files=state.project.files | tidied)
        state.remaining = check(state.project)
    for finding in state.remaining:
        if key_of(finding) in state.failed:
            finding.fixes = []
    return state


def _round(state: Fixed, tables: Tables) -> tuple[dict[Path, SourceFile], list[Finding]]:
    chosen: dict[Path, list[Splice]] = {}
    splicers: dict[Path, Splicer] = {}
    files, applied = {}, []
    for finding in state.remaining:
        for fix in () if key_of(finding) in state.failed else finding.fixes:
            if fix.unsafe and not state.project.settings.unsafe_fixes:
                continue
            old, taken = state.project.files[fix.path], chosen.get(fix.path, [])
            try:
                splices = splicers.setdefault(fix.path, Splicer(old, tables)).splices(fix)
                if any(splice.overlaps(other) for splice in splices for other in taken):
                    break  # It gets its turn in the next round.
                files[fix.path] = SourceFile(old.path, apply(old.text, taken + splices), old.encoding)
            except (CannotEdit, InputError):
                continue
            chosen[fix.path] = taken + splices
            applied.append(replace(finding, fixes=[fix]))
            break
    return files, applied
