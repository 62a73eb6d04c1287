"""From projects to their findings: stored ones where they still hold, and new ones for the other parts."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from d9mlint.analysis import parts
from d9mlint.checks.finding import Finding
from d9mlint.engine import keys, workers
from d9mlint.engine.freshness import renewed
from d9mlint.engine.jobs import Record, analyse_part
from d9mlint.engine.parsed import SoundTests
from d9mlint.engine.records import Decoder
from d9mlint.engine.store import MemoryStore, Storage, Store
from d9mlint.engine.workers import Job
from d9mlint.source.errors import InputError
from d9mlint.source.project import Project
from d9mlint.source.suppressions import Use


@dataclass
class Analysis:
    """The findings that are not suppressed, the comments that suppressed others, and the named files that do not parse.

    A part of the project that holds no named file is left out, since no finding in it can concern one.
    """

    findings: list[Finding] = field(default_factory=list)
    used: set[Use] = field(default_factory=set)
    errors: dict[Path, InputError] = field(default_factory=dict)
    documents: set[Path] = field(default_factory=set)  # The settings files that were read.


class Analyser:
    """One for each command. Without `trees`, a finding's nodes are good only for saying where it is."""

    def __init__(self, *, trees: bool) -> None:
        self._trees = trees
        self._plans: dict[int, _Plan] = {}
        self._stores: dict[Path, Storage] = {}

    def prepare(self, projects: Sequence[Project]) -> None:
        """Do the work for several projects at once, so that it is shared between the cores."""
        plans = {id(project): _Plan(project.sorted_out(), self._store_of(project), self._trees) for project in projects}
        tasks = [task for plan in plans.values() for task in plan.tasks]
        workers.run([*(task.job for task in tasks), *(job for plan in plans.values() for job in plan.tests.jobs)])
        self._plans |= plans

    def analyse(self, project: Project) -> Analysis:
        if id(project) not in self._plans:
            self.prepare([project])
        return self._plans.pop(id(project)).finish()

    def _store_of(self, project: Project) -> Storage:
        if project.root not in self._stores:
            is_off = project.settings.no_cache
            self._stores[project.root] = MemoryStore() if is_off else Store(project.root, self._environment)
        return self._stores[project.root]

    @cached_property
    def _environment(self) -> str:
        return keys.environment()


class _Task:
    """A part that must be analysed."""

    def __init__(self, part: Project, key: str, store: Storage) -> None:
        self.part = part
        self.job = Job(partial(analyse_part, part), parts.size_of(part))
        self._key = key
        self._store = store

    def finish(self) -> Record:
        record: Record = self.job.outcome()
        if not self.part.settings.no_cache:
            self._store.save(self._key, record)
        return record


class _Plan:
    """What is known of a project, and the work for the rest."""

    def __init__(self, project: Project, store: Storage, trees: bool) -> None:
        self.tasks: list[_Task] = []
        self.tests = SoundTests(project, store)
        self._project = project
        self._store = store
        self._trees = trees
        self._known: list[Analysis] = []
        self._parts = parts.parts_of(project)
        for part in self._parts:
            if part.files and not part.named <= part.unreadable:
                self._look_up(part)

    def finish(self) -> Analysis:
        analysis = Analysis(errors=_as_errors(self.tests.finish()))
        for one in (*self._known, *(self._read(task.finish(), task.part) for task in self.tasks)):
            analysis.findings += one.findings
            analysis.used |= one.used
            analysis.errors |= one.errors
            analysis.documents |= one.documents
        self._store.prune(len(self._parts) + 1)
        if len(self._parts) > 1:  # The order of a run's fixes must not depend on which parts were stored.
            analysis.findings.sort(key=lambda finding: finding.site.file.path)
        analysis.errors = {path: analysis.errors[path] for path in sorted(self._project.named & set(analysis.errors))}
        return analysis

    def _look_up(self, part: Project) -> None:
        key = keys.key_of(part)
        with suppress(Exception):  # An entry can be sound and still be no record. The analysis will replace it.
            if isinstance(stored := self._store.load(key), dict) and (record := renewed(stored, part)):
                self._known.append(self._read(record, part))
                if record is not stored:
                    self._store.save(key, record)
                return
        self.tasks.append(_Task(part, key, self._store))

    def _read(self, record: Record, part: Project) -> Analysis:
        findings = Decoder(part, record["findings"], trees=self._trees).findings()
        used = {(Path(path), row, rule) for path, row, rule in record["used"]}
        return Analysis(findings, used, _as_errors(record["errors"]), set(map(Path, record["documents"])))


def _as_errors(messages: dict[str, str]) -> dict[Path, InputError]:
    return {Path(path): InputError(message) for path, message in messages.items()}
