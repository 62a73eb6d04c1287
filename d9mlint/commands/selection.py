"""Which findings are the user's business: those that touch a named file and are not suppressed."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from d9mlint.analysis.effects import Seed, Switch
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.names import SEEDING
from d9mlint.analysis.program import Program
from d9mlint.checks import RULES, run_checks
from d9mlint.checks.finding import Finding, Fix, settle_safety
from d9mlint.source.discovery import git
from d9mlint.source.errors import Complain
from d9mlint.source.project import Project
from d9mlint.source.suppressions import Suppressions, read_suppressions

# The rules whose findings a change to seeding code can bring about.
_ABOUT_SEEDING = {
    "unseeded-rng",
    "late-seed",
    "ineffective-seed",
    "entropy-seed",
    "unseeded-generator",
    "worker-rng",
    "determinism-off",
}


class Selection:
    def __init__(self, project: Project, complain: Complain) -> None:
        self._named = project.named
        self._lost_seeding = set(_lost_seeding(project)) if project.named < set(project.files) else set()
        for path in sorted(project.named & set(project.files)):
            read_suppressions(project.files[path], RULES, complain)

    def findings(self, project: Project) -> list[Finding]:
        program, kept = Program(project), []
        for finding in run_checks(program, Suppressions(project.settings, RULES).covers):
            if self._touches_named_file(program, finding):
                finding.fixes = self._in_named_files(finding.fixes)
                kept.append(finding)
        settle_safety(kept)
        return kept

    def _in_named_files(self, fixes: Iterable[Fix]) -> list[Fix]:
        return [replace(fix, also=(*self._in_named_files(fix.also),)) for fix in fixes if fix.path in self._named]

    def _touches_named_file(self, program: Program, finding: Finding) -> bool:
        path, run = finding.site.file.path, finding.run
        if path in self._named:
            return True
        if program.project.settings.excludes(path):
            return False
        related = set(finding.related)
        if run and run.entry and finding.rule in _ABOUT_SEEDING:
            visits: tuple[Visit[Any], ...] = (
                *run.trace.of(Seed),
                *run.trace.of(Switch),
                *run.trace.marks("seed-helper"),
            )
            related |= {run.entry.file.path, *(visit.effect.site.file.path for visit in visits)}
            related |= self._lost_seeding & program.files_of(run.entry)
        return not self._named.isdisjoint(related)


def _lost_seeding(project: Project) -> Iterator[Path]:
    """The files from which this change removes seeding code. Nothing else ties them to the draws that it served."""
    base = os.environ.get("PRE_COMMIT_FROM_REF", "HEAD")
    options = ("--no-color", "--no-ext-diff", "--relative", "--no-prefix", "-U0", "--end-of-options")
    diff = git(project.root, "-c", "core.quotePath=false", "diff", *options, base, "--", "*.py") or ""
    for name, body in re.findall(r"^\+\+\+ (.*?)\t?\n((?:[-+@\\].*\n)*)", diff, re.MULTILINE):
        if any(line.startswith("-") and SEEDING.search(line) for line in body.split("\n")):
            yield project.root / name
