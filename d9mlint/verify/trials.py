"""Two runs can agree by chance. Where the check sees such a cause, make the runs that would show it."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from d9mlint.checks.finding import Finding
from d9mlint.verify import findings
from d9mlint.verify.verdicts import Difference

HASH_SEEDS = (0, 1, 2, 3)  # A small set has few orders, so two seeds may give the same one.
_RACES = ("worker-rng", "completion-order")
_RACE_RUNS = 3  # Timing may give two runs the same order.
_SHORT = 2  # Seconds. Longer runs read the clock more than one apart.
# glibc then fills new memory with the byte 0x3F, which makes a small finite float of any width.
_LITTER = {"MALLOC_PERTURB_": "192"}


class Trial(NamedTuple):
    finding: Finding
    variables: dict[str, str]

    def explain(self, found: Difference) -> Difference:
        """For unfilled memory. A replay has other leftovers there, and may show nothing."""
        found = findings.blamed_on(found, self.finding, "memory")
        return replace(found, why=f"{found.why} The result changes when new memory is filled with other bytes.")


def is_hash_free() -> bool:
    return os.environ.get("PYTHONHASHSEED", "random") in ("", "random")


def pause_for(found: list[Finding]) -> float:
    """The seconds to leave between runs. Short ones may begin within one, and so get one seed from the clock."""
    return float(any(each.rule == "entropy-seed" for each in found))


def for_findings(found: list[Finding], seconds: float) -> Iterator[Trial]:
    by_rule = {finding.rule: finding for finding in reversed(found)}
    if (finding := by_rule.get("entropy-seed")) and seconds < _SHORT:
        yield Trial(finding, {})
    if finding := next(filter(None, map(by_rule.get, _RACES)), None):
        yield from [Trial(finding, {})] * _RACE_RUNS
    if finding := by_rule.get("uninitialised-memory"):
        yield Trial(finding, _LITTER)
    if (finding := by_rule.get("unordered-iteration")) and is_hash_free():
        yield from (Trial(finding, {"PYTHONHASHSEED": str(seed)}) for seed in HASH_SEEDS)
