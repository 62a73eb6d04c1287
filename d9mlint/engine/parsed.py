"""The tests that are known to parse, each by the digest of its text."""

from collections.abc import Iterator
from functools import partial

from d9mlint.analysis.modules import is_test
from d9mlint.engine.jobs import syntax_errors
from d9mlint.engine.sketches import whole
from d9mlint.engine.store import Storage
from d9mlint.engine.workers import Job
from d9mlint.source.files import SourceFile
from d9mlint.source.project import Project

_BATCH = 2**17  # Characters in one job.


class SoundTests:
    """A test is parsed for its syntax errors alone. These are the texts that are known to have none."""

    def __init__(self, project: Project, store: Storage) -> None:
        self._texts = {file: whole(file) for file in project.files.values() if is_test(file)}
        self._store = store
        stored = store.load("tests") if self._texts else None
        self._sound = stored if type(stored) is dict else {}
        self._new = [f for f, text in self._texts.items() if text not in self._sound and f.path in project.named]
        self.jobs = list(_jobs(self._new))

    def finish(self) -> dict[str, str]:
        """The errors, by path."""
        errors = {path: error for job in self.jobs for path, error in job.outcome().items()}
        if passed := {self._texts[file] for file in self._new if str(file.path) not in errors}:
            self._store.save("tests", dict.fromkeys(passed | (self._sound.keys() & self._texts.values())))
        return errors


def _jobs(files: list[SourceFile]) -> Iterator[Job]:
    batch, size = [], 0
    for file in files:
        batch.append(file)
        size += len(file.text)
        if size > _BATCH or file is files[-1]:
            yield Job(partial(syntax_errors, batch), size, leaves_cycles=False)
            batch, size = [], 0
