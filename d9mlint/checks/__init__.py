"""One module per rule: facts in, findings and fix intents out."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from d9mlint.checks.finding import Finding, first_of_each
from d9mlint.source.files import Site, SourceFile

if TYPE_CHECKING:
    from d9mlint.analysis.program import Program

# Each has a module of that name with `check(facts)`. They are imported late, since a cached run has no need of them.
RULES = (
    "unseeded-rng",
    "late-seed",
    "ineffective-seed",
    "entropy-seed",
    "unseeded-generator",
    "worker-rng",
    "unordered-iteration",
    "unsorted-listing",
    "completion-order",
    "time-budget",
    "uninitialised-memory",
    "determinism-off",
    "nondeterministic-op",
    "unchecked",
)


def run_checks(program: Program, is_suppressed: Callable[[Site | SourceFile, str], bool]) -> list[Finding]:
    from d9mlint.checks.shared.facts import Facts
    from d9mlint.checks.shared.safety import vet
    from d9mlint.checks.shared.settings import in_each_file

    facts, findings = Facts(program, is_suppressed), []
    for rule in filter(program.project.settings.enables, RULES):
        check = import_module(f"{__name__}.{rule.replace('-', '_')}").check
        for finding in in_each_file(program, first_of_each(check(facts))):
            if not is_suppressed(finding.site, rule):
                finding.rule = rule
                vet(facts, finding)
                findings.append(finding)
    return findings
