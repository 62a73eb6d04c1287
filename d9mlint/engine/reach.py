"""Which files a finding concerns beyond its own, in a form that outlasts the analysis."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from d9mlint.analysis.effects import Seed, Switch
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.program import Program, Run
from d9mlint.checks.finding import Finding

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


def with_reach(program: Program, findings: list[Finding]) -> list[Finding]:
    """The findings without their runs. One about seeding is related to its entry point and all that seeds there."""

    @cache
    def files_of(run: Run) -> tuple[set[Path], frozenset[Path]]:
        assert run.entry is not None
        visits: tuple[Visit[Any], ...] = (*run.trace.of(Seed), *run.trace.of(Switch), *run.trace.marks("seed-helper"))
        seeding = {run.entry.file.path, *(visit.effect.site.file.path for visit in visits)}
        return seeding, frozenset(program.files_of(run.entry))

    @cache
    def settings_of(run: Run) -> set[Path]:
        return {Path(mark.effect.detail) for mark in run.trace.marks("settings")}

    def detached(finding: Finding) -> Finding:
        if finding.run and finding.run.entry and not finding.run.entry.function:
            finding = replace(finding, entry=finding.run.entry.file.path)
        if finding.run and finding.run.entry:
            finding = replace(finding, related=finding.related | settings_of(finding.run))
        if not (finding.run and finding.run.entry and finding.rule in _ABOUT_SEEDING):
            return replace(finding, run=None)
        seeding, imported = files_of(finding.run)
        return replace(finding, run=None, related=finding.related | seeding, imported=imported)

    return [detached(finding) for finding in findings]
