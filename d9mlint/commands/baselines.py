"""The baselines of one run. In a monorepo, projects may share one or each have their own."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from d9mlint.checks.finding import Finding
from d9mlint.report.baseline import Baseline
from d9mlint.report.text import counted, plain
from d9mlint.source.errors import Complain, InputError
from d9mlint.source.files import display
from d9mlint.source.location import range_of
from d9mlint.source.project import Project
from d9mlint.source.settings import Settings
from d9mlint.source.suppressions import is_judged


@dataclass
class _Seen:
    """What the projects of one baseline have checked and found. Two of them may find the same thing."""

    checked: dict[Path, Settings] = field(default_factory=dict)
    found: dict[object, Finding] = field(default_factory=dict)
    known: set[object] = field(default_factory=set)

    def is_checked(self, path: Path, rule: str) -> bool:
        return path in self.checked and is_judged(rule, self.checked[path])


class Baselines:
    def __init__(self, *, is_writing: bool) -> None:
        self._is_writing = is_writing
        self._by_path: dict[Path, Baseline] = {}
        self._seen: dict[Baseline, _Seen] = {}

    def of(self, project: Project) -> Baseline | None:
        """The baseline that hides findings in a project."""
        baseline = self._open(project.settings)
        if self._is_writing and baseline is None:
            manifest = display(project.settings.folder / "pyproject.toml")
            raise InputError(f"--write-baseline needs `--baseline FILE`, or the setting `baseline` in {manifest}")
        return None if self._is_writing else baseline

    def record(self, settings: Settings, checked: Iterable[Path], new: list[Finding], known: list[Finding]) -> None:
        if baseline := self._open(settings):
            seen = self._seen.setdefault(baseline, _Seen())
            seen.checked |= dict.fromkeys(checked, settings)
            seen.found |= {_identity(finding): finding for finding in (*new, *known)}
            seen.known.update(map(_identity, known))

    def forget_findings(self) -> None:
        self._seen.clear()

    def counts(self) -> tuple[int, int]:
        """The findings that are hidden, and the entries whose findings are gone."""
        gone = (baseline.gone([*seen.found.values()], seen.is_checked) for baseline, seen in self._seen.items())
        return sum(len(seen.known) for seen in self._seen.values()), sum(map(len, gone))

    def write(self, complain: Complain) -> None:
        for baseline, seen in self._seen.items():
            try:
                count = baseline.write([*seen.found.values()], seen.is_checked)
            except InputError as error:
                complain(error)
            else:
                print(f"Wrote {counted(count, 'problem')} to {plain(display(baseline.path))}.")

    def _open(self, settings: Settings) -> Baseline | None:
        if settings.baseline is None:
            return None
        path = Path(os.path.normpath(settings.folder / settings.baseline))
        if path not in self._by_path:
            self._by_path[path] = Baseline(path, must_exist=not self._is_writing)
        return self._by_path[path]


def _identity(finding: Finding) -> object:
    return finding.site.file.path, range_of(finding.site), finding.rule, finding.subject
