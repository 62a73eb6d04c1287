"""One module per rule: facts in, findings and fix intents out. The other modules here are what the rules share."""

from collections.abc import Callable, Iterable

from d9mlint.analysis.program import Program
from d9mlint.checks import (
    completion_order,
    determinism_off,
    entropy_seed,
    ineffective_seed,
    late_seed,
    nondeterministic_op,
    unordered_iteration,
    unseeded_generator,
    unseeded_rng,
    unsorted_listing,
    worker_rng,
)
from d9mlint.checks.facts import Facts
from d9mlint.checks.finding import Finding, first_of_each
from d9mlint.source.files import Site

RULES: dict[str, Callable[[Facts], Iterable[Finding]]] = {
    "unseeded-rng": unseeded_rng.check,
    "late-seed": late_seed.check,
    "ineffective-seed": ineffective_seed.check,
    "entropy-seed": entropy_seed.check,
    "unseeded-generator": unseeded_generator.check,
    "worker-rng": worker_rng.check,
    "unordered-iteration": unordered_iteration.check,
    "unsorted-listing": unsorted_listing.check,
    "completion-order": completion_order.check,
    "determinism-off": determinism_off.check,
    "nondeterministic-op": nondeterministic_op.check,
}


def run_checks(program: Program, is_suppressed: Callable[[Site, str], bool]) -> list[Finding]:
    facts, findings = Facts(program, is_suppressed), []
    for rule, check in RULES.items():
        if program.project.settings.enables(rule):
            for finding in first_of_each(check(facts)):
                if not is_suppressed(finding.site, rule):
                    finding.rule = rule
                    findings.append(finding)
    return findings
