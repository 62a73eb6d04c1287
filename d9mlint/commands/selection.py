"""Which findings are the user's business: those that touch a named file, and that no baseline lists."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from d9mlint.analysis.names import SEEDING
from d9mlint.checks import RULES
from d9mlint.checks.finding import Finding, Fix, settle_safety
from d9mlint.commands.unused import unused_suppressions
from d9mlint.engine.analyser import Analyser
from d9mlint.report.baseline import Baseline
from d9mlint.source.discovery import git
from d9mlint.source.errors import Complain
from d9mlint.source.project import Project
from d9mlint.source.settings import UNCHECKED
from d9mlint.source.suppressions import read_suppressions


class Selection:
    """`checked` are the named files that parse in full, and `known` the findings that the baseline last hid."""

    def __init__(self, project: Project, analyser: Analyser, baseline: Baseline | None, complain: Complain) -> None:
        self._project = project
        self._analyser = analyser
        self._baseline = baseline
        self._lost_seeding = set(_lost_seeding(project)) if project.files.keys() - project.named else set()
        self._first = analyser.analyse(project)
        self.known: list[Finding] = []
        self.unchecked: list[Finding] = []  # Without `strict`, these are no findings.
        self.checked: set[Path] = set()
        for path, file in project.files.items():
            if path in project.named:
                if error := self._first.errors.get(path) or file.partial_error():
                    complain(error)
                else:
                    self.checked.add(path)
                    read_suppressions(file, RULES, complain)
        for path in sorted(self._first.documents & project.named):
            self.checked.add(path)
            read_suppressions(project.file(path), RULES, complain)

    def findings(self, project: Project) -> list[Finding]:
        """In the project, or in an edited copy of it."""
        analysis = self._first if project is self._project else self._analyser.analyse(project)
        kept = list(filter(self._touches_named_file, analysis.findings))
        if not project.settings.strict:
            self.unchecked = [finding for finding in kept if finding.rule == UNCHECKED]
            kept = [finding for finding in kept if finding.rule != UNCHECKED]
        for finding in kept:
            finding.fixes = self._in_named_files(finding.fixes)
        if project.settings.report_unused_suppressions:
            kept += unused_suppressions(project, self.checked, analysis.used)
        new, self.known = self._baseline.split(kept) if self._baseline else (kept, [])
        settle_safety(new)
        return new

    def _in_named_files(self, fixes: Iterable[Fix]) -> list[Fix]:
        named = self._project.named
        whole = (fix for fix in fixes if all(part.path in named for part in (fix, *fix.needs)))
        return [replace(fix, also=(*self._in_named_files(fix.also),)) for fix in whole]

    def _touches_named_file(self, finding: Finding) -> bool:
        touched = {finding.site.file.path, *finding.related, *(self._lost_seeding & finding.imported)}
        return not self._project.named.isdisjoint(touched)


def _lost_seeding(project: Project) -> Iterator[Path]:
    """The files from which this change removes seeding code. Nothing else ties them to the draws that it served."""
    base = os.environ.get("PRE_COMMIT_FROM_REF", "HEAD")
    options = ("--no-color", "--no-ext-diff", "--relative", "--no-prefix", "-U0", "--end-of-options")
    diff = git(project.root, "-c", "core.quotePath=false", "diff", *options, base, "--", "*.py") or ""
    for name, body in re.findall(r"^\+\+\+ (.*?)\t?\n((?:[-+@\\].*\n)*)", diff, re.MULTILINE):
        if any(line.startswith("-") and SEEDING.search(line) for line in body.split("\n")):
            yield project.root / name
