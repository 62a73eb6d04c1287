"""The census as text and as JSON."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from d9m._host import CENSUS_MODES as MODES
from d9m._host import Case, Outcome, Result
from d9mlint.census.claims import outgrown
from d9mlint.census.verdicts import Finding
from d9mlint.census.workers import Machine, Results

_VERSION = 1
_PHASES = {"forward": "fwd", "backward": "bwd"}
_TITLES = {
    "unconfirmed": "Not confirmed, which is no proof against the tables",
    "failed": "Could not be measured",
    "tables": "The tables disagree",
    "guard": "The guard is at fault",
}


class Entry(NamedTuple):
    framework: str
    case: Case
    results: Results
    findings: list[Finding]


@dataclass
class Census:
    runs: int
    machines: dict[str, Machine] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # For each framework that did not start, why.

    def count(self, kind: str) -> int:
        """The cases that have a finding of this kind."""
        return sum(any(finding.kind == kind for finding in entry.findings) for entry in self.entries)

    @property
    def skipped(self) -> list[str]:
        """The reason for each case that was skipped."""
        results = (entry.results["default"] for entry in self.entries)
        return [result.detail for result in results if result.outcome is Outcome.SKIPPED]

    @property
    def status(self) -> int:
        if self.count("tables") or self.count("guard"):
            return 1
        return 2 if self.errors or self.count("failed") or len(self.skipped) == len(self.entries) else 0


def print_heading(machine: Machine, runs: int) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    print(f"{versions} on {machine.hardware}: {runs} runs in each mode, {machine.size} inputs.")
    if machine.device == "cpu":
        print("No GPU is in use, so only the tables' rows for the CPU are checked.")
    for newest in outgrown(machine):
        print(f"The tables end at {newest}.")
    _print_row(MODES, "case")


def print_entry(entry: Entry) -> None:
    _print_row((_cell(entry.results[mode]) for mode in MODES), entry.case.name)


def print_summary(census: Census) -> None:
    _print_tally("Skipped", census.skipped)
    _print_tally("The guard warned", [text for entry in census.entries for text in _warnings(entry.results)])
    for kind, title in _TITLES.items():
        if census.count(kind):
            print(f"\n{title}:")
        for entry in census.entries:
            if texts := [finding.text for finding in entry.findings if finding.kind == kind]:
                print(f"  {entry.case.name}", *texts, sep="\n    ")
    print(
        f"\nCases: {len(census.entries)}. Skipped: {len(census.skipped)}. Failed: {census.count('failed')}. "
        f"Against the tables: {census.count('tables')}. Against the guard: {census.count('guard')}."
    )


def print_json(census: Census) -> None:
    cases = [
        {
            "name": entry.case.name,
            "framework": entry.framework,
            "results": {mode: result._asdict() for mode, result in entry.results.items()},
            "findings": [finding._asdict() for finding in entry.findings],
        }
        for entry in census.entries
    ]
    frameworks = {name: machine._asdict() for name, machine in census.machines.items()}
    document = {"version": _VERSION, "runs": census.runs, "frameworks": frameworks, "errors": census.errors}
    print(json.dumps({**document, "cases": cases}, indent=2))


def _print_row(cells: Iterable[str], last: str) -> None:
    print(*(f"{cell:<13}" for cell in cells), last, sep="  ", flush=True)


def _cell(result: Result) -> str:
    return f"{result.outcome} {_PHASES.get(result.phase, '')}"


def _warnings(results: Results) -> set[str]:
    return {result.detail for result in results.values() if result.outcome is Outcome.STABLE and result.detail}


def _print_tally(title: str, texts: list[str]) -> None:
    if texts:
        print(f"\n{title}:", *(f"{text} ({count})" for text, count in sorted(Counter(texts).items())), sep="\n  ")
