"""From projects to their findings: stored ones where they still hold, and new ones for the other parts."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from d9mlint.analysis.modules import is_test
from d9mlint.analysis.parts import parts_of, size_of
from d9mlint.cache import keys, workers
from d9mlint.cache.jobs import Record, analyse_part, syntax_errors
from d9mlint.cache.records import Decoder
from d9mlint.cache.reusing import renewed
from d9mlint.cache.sketches import whole
from d9mlint.cache.store import Store, digest_of_text
from d9mlint.cache.workers import Job
from d9mlint.checks.finding import Finding
from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile
from d9mlint.source.project import Project
from d9mlint.source.suppressions import Use

_BATCH = 2**18  # Characters of tests in one job.


@dataclass
class Analysis:
    """The findings that are not suppressed, the comments that suppressed others, and the named files that do not parse.

    A part of the project that holds no named file is left out, since no finding in it can concern one.
    """

    findings: list[Finding] = field(default_factory=list)
    used: set[Use] = field(default_factory=set)
    errors: dict[Path, InputError] = field(default_factory=dict)


class Analyser:
    """One for each command. Without `trees`, a finding's nodes are good only for saying where it is."""

    def __init__(self, *, trees: bool) -> None:
        self._trees = trees
        self._plans: dict[int, _Plan] = {}

    def prepare(self, projects: Sequence[Project]) -> None:
        """Do the work for several projects at once, so that it is shared between the cores."""
        plans = {id(p): _Plan(p, "" if p.settings.no_cache else self._environment, self._trees) for p in projects}
        is_alone = sum(len(plan.missing) for plan in plans.values()) == 1
        workers.run([job for plan in plans.values() for job in plan.jobs(is_alone=is_alone)])
        self._plans |= plans

    def analyse(self, project: Project) -> Analysis:
        if id(project) not in self._plans:
            self.prepare([project])
        return self._plans.pop(id(project)).finish()

    @cached_property
    def _environment(self) -> str:
        return keys.environment()


class _Plan:
    """What is known of a project, and the jobs for the rest. With no `environment`, the cache is left alone."""

    def __init__(self, project: Project, environment: str, trees: bool) -> None:
        self._project = project
        self._trees = trees
        self._store = Store(project.root) if environment else None
        self._environment = environment
        self._known: list[Analysis] = []
        self._analyses: list[tuple[Project, str, Job]] = []
        self._checks: list[Job] = []
        self.missing: list[tuple[Project, str]] = []
        parts = parts_of(project)
        self._count = len(parts)
        for part in parts:
            if not part.named.isdisjoint(part.files):
                self._look_up(part)
        # Tests are parsed for their syntax errors alone. The entry lists the texts that are known to have none.
        self._tests = {file: whole(file) for file in project.files.values() if is_test(file)}
        self._tests_key = digest_of_text(f"tests {environment}")
        sound = self._store and self._tests and self._store.load(self._tests_key)
        self._sound = {text for text in sound if type(text) is str} if type(sound) is list else set()
        self._unchecked = [f for f, text in self._tests.items() if text not in self._sound and f.path in project.named]

    def jobs(self, *, is_alone: bool) -> list[Job]:
        for part, key in self.missing:
            self._analyses.append((part, key, Job(partial(analyse_part, part, is_alone=is_alone), size_of(part))))
        self._checks = [Job(partial(syntax_errors, batch), size) for batch, size in _batches(self._unchecked)]
        return [*(job for _, _, job in self._analyses), *self._checks]

    def finish(self) -> Analysis:
        errors = {path: error for job in self._checks for path, error in _result_of(job).items()}
        if self._store:
            self._save(self._store, errors)
        analysis = Analysis(errors=_as_errors(errors))
        for one in (*self._known, *(self._read(_result_of(job), part) for part, _, job in self._analyses)):
            analysis.findings += one.findings
            analysis.used |= one.used
            analysis.errors |= one.errors
        # The order of a run's fixes must not depend on which parts were stored.
        if self._count > 1:
            analysis.findings.sort(key=lambda finding: finding.site.file.path)
        analysis.errors = {path: analysis.errors[path] for path in sorted(self._project.named & set(analysis.errors))}
        return analysis

    def _read(self, record: Record, part: Project) -> Analysis:
        findings = Decoder(list(part.files.values()), record["findings"], trees=self._trees).findings()
        used = {(Path(path), row, rule) for path, row, rule in record["used"]}
        return Analysis(findings, used, _as_errors(record["errors"]))

    def _look_up(self, part: Project) -> None:
        key = ""
        if self._store:
            key = keys.key_of(part, self._environment)
            stored = self._store.load(key)
            with suppress(Exception):  # An entry can be sound and still be no record. The analysis will replace it.
                if stored and (record := renewed(stored, part)):
                    self._known.append(self._read(record, part))
                    if record is not stored:
                        self._store.save(key, record)
                    return
        self.missing.append((part, key))

    def _save(self, store: Store, errors: dict[str, str]) -> None:
        for _, key, job in self._analyses:
            if not job.error:
                store.save(key, job.result)
        if passed := {self._tests[file] for file in self._unchecked if str(file.path) not in errors}:
            store.save(self._tests_key, sorted(passed | self._sound.intersection(self._tests.values())))
        store.prune(self._count + 1)


def _batches(files: list[SourceFile]) -> Iterator[tuple[list[SourceFile], int]]:
    batch, size = [], 0
    for file in files:
        batch.append(file)
        size += len(file.text)
        if size > _BATCH or file is files[-1]:
            yield batch, size
            batch, size = [], 0


def _as_errors(messages: dict[str, str]) -> dict[Path, InputError]:
    return {Path(path): InputError(message) for path, message in messages.items()}


def _result_of(job: Job) -> Record:
    if job.error:
        raise job.error
    result: Record = job.result
    return result
