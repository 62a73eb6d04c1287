"""`verify --fix`: edit, run, and turn what the runs show into the next edit."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from d9mlint.checks.shared.requests import Made
from d9mlint.engine.repairs import Repair, repair
from d9mlint.report.text import plain
from d9mlint.source.disk import write_source
from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile
from d9mlint.verify import processes, sources
from d9mlint.verify.runner import RunFailed
from d9mlint.verify.verdicts import Difference, Edits, Verdict
from d9mlint.verify.verification import Verification

_MOST_ROUNDS = 20
_BEYOND_A_SEED = ("clock", "identifier", "memory", "threads", "hash-order", "resume", "first-run")


@dataclass(frozen=True)
class _Request:
    """A script's safe fixes, and what a run has shown it to need besides."""

    script: Path
    seed_entry: bool = False
    generator: Made | None = None
    seeded_guard: bool = False
    order: Made | None = None
    seed_sweep: bool = False

    def repair(self, relaunched: frozenset[Path]) -> Repair:
        return repair(
            self.script,
            seed_entry=self.seed_entry,
            generators=[self.generator] if self.generator else [],
            seeded_guard=self.seeded_guard,
            orders=[self.order] if self.order else [],
            seed_sweep=self.seed_sweep,
            relaunched=relaunched,
        )


class Proof:
    def __init__(self, verification: Verification, progress: TextIO) -> None:
        self._verification = verification
        self._progress = progress
        self._scripts = dict.fromkeys(verification.runner.job.scripts, False)
        self._has_d9m = True
        self._relaunched: frozenset[Path] = frozenset()
        self._swept: set[Path] = set()  # Of those, the ones whose jobs share one process.
        self._tried: set[object] = set()
        self._kept: list[Repair] = []
        self._notes: list[str] = []
        self._refused: list[str] = []

    def verdict(self) -> Verdict:
        verdict = None
        for number in range(1, _MOST_ROUNDS + 1):
            request, edit = self._next_edit(verdict)
            if verdict is not None and edit is None:
                break
            verdict = self._round(number, request, edit, verdict)
        assert verdict is not None
        files: dict[Path, tuple[SourceFile, SourceFile]] = {}
        for edit in self._kept:
            files |= {path: (files.get(path, (edit.before[path],))[0], new) for path, new in edit.after.items()}
        verdict.edits = Edits(list(files.values()), [change for edit in self._kept for change in edit.changes])
        left = [f"Not fixed: {each.removesuffix('.')}." for each in self._refused[:3] * (verdict.status == 1)]
        if left and self._relaunched:
            left.append("Give each launch or job its own seed. If they may share one, run `--fix` on just one of them.")
        verdict.notes = list(dict.fromkeys([*verdict.notes, *self._notes, *left]))
        return verdict

    def _round(
        self, number: int, request: _Request | None, edit: Repair | None, last: Verdict | None
    ) -> Verdict | None:
        """The verdict on the files as this round leaves them, or None if they have not been run."""
        if edit is None or request is None:
            return self._run(number)
        symptom = last and last.difference and _symptom(last.difference)
        is_kept, relaunched = False, self._relaunched
        try:
            _write(edit.before, edit.after)
            for change in edit.changes:
                self._say(f"round {number}: {change.place}: {change.title}")
            verdict = self._run(number)
            # The check's own fixes stand without a run. One that a run asked for must change what the runs show.
            is_idle = verdict.difference is not None and _symptom(verdict.difference) == symptom
            is_kept = not is_idle or request == _Request(request.script)
            problem = "the runs differ as they did without it"
            if self._relaunched != relaunched:  # The edit was judged without knowing that, so it is judged again.
                is_kept, problem = False, "the command starts a script more than once"
                self._tried.clear()
        except RunFailed as failure:
            problem = ": ".join(["the command fails with it", *failure.shown.splitlines()[-1:]])
        finally:
            if not is_kept:
                _write(edit.after, edit.before, is_undoing=True)
        if is_kept:
            self._kept.append(edit)
            return verdict
        titles = "; ".join(f"{change.place}: {change.title}" for change in edit.changes)
        self._say(f"round {number}: taken back, since {problem}")
        if self._relaunched == relaunched:
            self._notes.append(f"An edit was taken back ({titles}), since {problem.removesuffix('.')}.")
        return last

    def _run(self, number: int) -> Verdict:
        self._say(f"round {number}: running")
        self._verification.runner.start_over()
        verdict = self._verification.verdict()
        details = self._verification.runs[0].details
        self._scripts |= details.scripts
        self._has_d9m = details.has_d9m
        self._relaunched |= details.relaunched | details.swept
        self._swept = details.swept - details.relaunched
        if (found := verdict.difference) is not None:
            self._say(
                f"round {number}: the runs differ" + (f", from {sources.shown(found.site)}" if found.site else "")
            )
        return verdict

    def _next_edit(self, verdict: Verdict | None) -> tuple[_Request | None, Repair | None]:
        if verdict is not None and verdict.status == 2:
            return None, None
        scripts = sorted(self._scripts, key=lambda script: not self._scripts[script])  # Those that train go first.
        requests = [_Request(script) for script in scripts]
        if verdict is not None and verdict.difference is not None:
            requests += (each for script in scripts for each in self._asked_for(verdict.difference, script))
        for request in (each for each in requests if each not in self._tried):
            self._tried.add(request)
            try:
                edit = request.repair(self._relaunched)
            except InputError as error:
                self._refused.append(str(error))
                continue
            self._refused = list(dict.fromkeys([*edit.refused, *self._refused]))
            result = frozenset((path, file.content) for path, file in edit.after.items())
            if edit.after and result not in self._tried:
                self._tried.add(result)
                return request, edit
        return None, None

    def _asked_for(self, found: Difference, script: Path) -> Iterator[_Request]:
        """The edits that could remove a cause, the narrowest first."""
        origin = found.origin
        path, row = (Path(found.site[0]), found.site[1]) if found.site else (script, 0)
        if found.rule in ("unseeded-rng", "late-seed"):
            is_swept = script.resolve() in self._swept
            yield _Request(script, seed_entry=not is_swept, seed_sweep=is_swept)
        elif found.rule == "unseeded-generator" and origin and (origin.keyword or not origin.library):
            yield _Request(script, generator=Made(path, row, origin.keyword))
        elif found.rule in ("unordered-iteration", "unsorted-listing") and origin:
            yield _Request(script, order=Made(path, row, next(filter(origin.sets.get, origin.sets), "")))
        rules = (None, "unseeded-rng", "unseeded-generator", "worker-rng", "determinism-off")
        if self._has_d9m and found.rule in rules and found.cause not in _BEYOND_A_SEED:
            yield _Request(script, seeded_guard=True)

    def _say(self, text: str) -> None:
        print(plain(text), file=self._progress, flush=True)


def _write(old: dict[Path, SourceFile], new: dict[Path, SourceFile], *, is_undoing: bool = False) -> None:
    with processes.signals_held():
        for path in old:
            try:
                write_source(old[path], new[path])
            except InputError:
                if not is_undoing:  # A file that was never written, or that the user has edited since, is left.
                    raise


def _symptom(found: Difference) -> object:
    """What tells one difference from another while the lines around it move."""
    text = found.site and (found.site[0], sources.line(found.site).text)
    return found.step, found.stage, found.cause, found.rule, found.library, found.origin and found.origin.stream, text
