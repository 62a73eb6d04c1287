"""What a run has found, for any format to show."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from d9mlint.checks.finding import Change, Finding
from d9mlint.source.project import Project


class Reported(NamedTuple):
    finding: Finding
    project: Project
    is_fixable: bool

    @property
    def needs_unsafe_fixes(self) -> bool:
        fixes = self.finding.fixes
        return not self.project.settings.unsafe_fixes and bool(fixes) and all(fix.unsafe for fix in fixes)


class Tally(NamedTuple):
    rule: str
    found: int
    fixable: int


@dataclass
class Outcome:
    """`known` findings are those that a baseline hides, and `gone` its entries that match none.

    `unchecked` is what could not be seen, where that does not count as a finding.
    """

    left: list[Reported] = field(default_factory=list)
    mended: list[Finding] = field(default_factory=list)
    unchecked: list[Finding] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    checked: int = 0
    known: int = 0
    gone: int = 0

    def tallies(self) -> list[Tally]:
        """By rule, the commonest first."""
        found = Counter(reported.finding.rule for reported in self.left)
        fixable = Counter(reported.finding.rule for reported in self.left if reported.is_fixable)
        return [Tally(rule, found[rule], fixable[rule]) for rule in sorted(found, key=lambda r: (-found[r], r))]
