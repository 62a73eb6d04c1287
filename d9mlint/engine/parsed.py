"""What is kept of single files, so that they need not be parsed again. Each goes by the digest of its text."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from d9mlint.analysis.modules import is_test
from d9mlint.engine import workers
from d9mlint.engine.jobs import survey_files, syntax_errors
from d9mlint.engine.skeletons import Survey
from d9mlint.engine.sketches import whole
from d9mlint.engine.store import Storage
from d9mlint.engine.workers import Job
from d9mlint.source.files import SourceFile
from d9mlint.source.project import Project

_BATCH = 2**17  # Characters in one job.


class Surveys:
    """The outlines of a large part's files."""

    def __init__(self, part: Project, store: Storage) -> None:
        self._files = {whole(f): f for f in part.files.values() if type(f) is SourceFile and not is_test(f)}
        self._store = store
        self._key = f"surveys {next(iter(part.files)).parent}"
        self._stored = _as_dict(store.load(self._key))
        self.known: dict[str, Survey] = {text: self._stored[text] for text in self._files if text in self._stored}

    def complete(self) -> None:
        """Make the missing ones on several cores. On one, the analysis makes them as it goes, and parses less."""
        jobs = list(_jobs(survey_files, [file for text, file in self._files.items() if text not in self.known]))
        if workers.count_for(jobs):
            workers.run(jobs)
            for job in jobs:
                self.known.update(job.result or {})

    def save(self, new: dict[str, Survey]) -> None:
        if (surveys := self.known | new).keys() != self._stored.keys():
            self._store.save(self._key, surveys)


class SoundTests:
    """A test is parsed for its syntax errors alone. These are the texts that are known to have none."""

    def __init__(self, project: Project, store: Storage) -> None:
        self._texts = {file: whole(file) for file in project.files.values() if is_test(file)}
        self._store = store
        self._sound = _as_dict(store.load("tests") if self._texts else None)
        self._new = [f for f, text in self._texts.items() if text not in self._sound and f.path in project.named]
        self.jobs = list(_jobs(syntax_errors, self._new))

    def finish(self) -> dict[str, str]:
        """The errors, by path."""
        errors = {path: error for job in self.jobs for path, error in job.outcome().items()}
        if passed := {self._texts[file] for file in self._new if str(file.path) not in errors}:
            self._store.save("tests", dict.fromkeys(passed | (self._sound.keys() & self._texts.values())))
        return errors


def _as_dict(entry: object) -> dict[str, Any]:
    return entry if type(entry) is dict else {}


def _jobs(action: Callable[[list[SourceFile]], object], files: list[SourceFile]) -> Iterator[Job]:
    batch, size = [], 0
    for file in files:
        batch.append(file)
        size += len(file.text)
        if size > _BATCH or file is files[-1]:
            yield Job(partial(action, batch), size, leaves_cycles=False)
            batch, size = [], 0
