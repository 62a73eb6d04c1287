"""Make the runs that were asked for, and reach a verdict."""

from dataclasses import dataclass

from d9mlint.report.text import counted, excerpts
from d9mlint.verify import explanations, findings, measures, trials
from d9mlint.verify.comparison import Parting, compare, idle_batches, in_output
from d9mlint.verify.diagnosis import Diagnosis
from d9mlint.verify.masks import Evidence
from d9mlint.verify.mismatches import Forgiven
from d9mlint.verify.origins import DRAWN
from d9mlint.verify.runner import Run, RunFailed, Runner
from d9mlint.verify.stored import no_durations, stored
from d9mlint.verify.traces import STAGES, Trace
from d9mlint.verify.verdicts import Verdict

_NAME_A_FILE = "Print the result, or name a file that holds it with `--output FILE`."
_OTHER_RELEASE = "Upgrade d9mlint, or use another release of that library."
_LET_IT_IN = (
    "Python's `-E`, `-I` and `-S` keep the recorder out, as do a cleared environment, a container and a Python before "
    "3.10. Start Python without them, or run `d9mlint verify` inside the launcher."
)


@dataclass
class Verification:
    runner: Runner
    count: int
    steps: int | None = None
    saved: Run | None = None

    def __post_init__(self) -> None:
        self.runs: list[Run] = []
        self._forgiven = Forgiven()

    def verdict(self) -> Verdict:
        self.runs, self._forgiven = [], Forgiven()
        first, saved = self._run(), self.saved
        verdict = about(self.runner, first)
        if saved is not None:
            _set_beside(verdict, first.trace, saved)
        if not verdict.compared and saved is None:
            return settled(verdict, first)
        against = None if saved is None else compare(saved.trace, first.trace, self._forgiven)
        # A command that does not repeat here differs from any trace, so that is ruled out first.
        self._repeat(verdict, max(self.count, 2 if against or self._doubts_the_masks(first) else 1))
        if saved is not None and against is not None and self.runner.measures:
            self._forgiven.unmatched = []
            if against := compare(saved.trace, first.trace, self._forgiven):
                verdict.notes.append("A trace from `--runs 1` holds the durations that have no unit or label.")
        if against is None and (changed := no_durations(self._forgiven.too_long, self.runs[-1].trace.outputs)):
            against = in_output(changed)
        if verdict.difference is None and saved is not None and against is not None:
            verdict.difference = explanations.by_change(explanations.bare(against, saved, first), bool(verdict.machine))
        if verdict.difference is None:
            if len(self.runs) == 1 and saved is None:
                verdict.name = "recorded"
            self._note_what_was_forgiven(verdict)
        return settled(verdict, first)

    def _doubts_the_masks(self, run: Run) -> bool:
        """A trace holds only digests, so it takes a second run to show that a masked number is no measure of time."""
        found = findings.check(self.runner.job, run) if self._forgiven.has_measures else []
        return bool(self._forgiven.too_long) or any(each.rule in DRAWN for each in found)

    def _run(self, variables: dict[str, str] | None = None) -> Run:
        self.runs.append(self.runner.run(f"run {len(self.runs) + 1}", self.steps, variables=variables))
        return self.runs[-1]

    def _repeat(self, verdict: Verdict, count: int) -> None:
        first = self.runs[0]
        while len(self.runs) < count:
            run = self._run()
            verdict.runs = len(self.runs)
            parting = compare(first.trace, run.trace, self._forgiven)
            if parting is not None and self._finds_measures(parting, verdict):
                parting = compare(first.trace, run.trace, self._forgiven)
                count = max(count, len(self.runs) + 1)  # Or a file that each run replaces would keep made-up times.
            if parting is None:
                continue
            has_found = first is self.runs[0] and _finds_files(first, run, parting)
            if has_found and compare(first.trace, run.trace, is_lenient=True) is None:
                verdict.notes.append(
                    "Later runs find run 1's files, so its messages are not compared. Its results are."
                )
                first, count = run, max(count, len(self.runs) + 1)
                continue
            runs = self.runs[self.runs.index(first) :]
            verdict.difference = Diagnosis(self.runner, runs, run, parting, verdict.notes).explain()
            return
        if leftovers := self.runs[-1].details.leftovers:
            verdict.notes.append(
                f"Later runs read `{leftovers[0]['file']}`, which an earlier run wrote. What made it ran only once, "
                "so its randomness is not tested. Write it as a new file in the project, or under `{run}`."
            )
        if len(self.runs) > 1:
            self._try_findings(verdict)
        if len(self.runs) > 1 and self.runs[-1].details.has_caches and verdict.difference is None:
            self._run_warm(verdict)

    def _finds_measures(self, parting: Parting, verdict: Verdict) -> bool:
        if self.runner.measures or not (found := measures.find(self.runner, parting.lines)):
            return False
        self.runner.measures = found
        for run in self.runs:
            run.trace.outputs.evidence |= Evidence(measures=found)
        verdict.notes.append(
            "Three more runs, with made-up clocks, showed which numbers are durations or speeds. "
            "A unit, as in `1.5 s`, saves those runs."
        )
        return True

    def _try_findings(self, verdict: Verdict) -> None:
        last = self.runs[-1]
        found = findings.check(self.runner.job, last)
        self.runner.pause = trials.pause_for(found)
        for trial in trials.for_findings(found, last.trace.seconds):
            try:
                run = self._run(trial.variables)
            except RunFailed as failure:
                how = "".join(f" with {name}={value}" for name, value in trial.variables.items()) or " in a later run"
                reason = f"the command fails{how}, which tests the finding at {trial.finding.site.place}"
                raise RunFailed(reason, failure.shown) from None
            verdict.runs = len(self.runs)
            if (parting := compare(last.trace, run.trace, self._forgiven)) is None:
                continue
            if trial.finding.rule == "uninitialised-memory":
                verdict.difference = trial.explain(explanations.bare(parting, last, run))
            else:
                verdict.difference = Diagnosis(self.runner, [last], run, parting, verdict.notes).explain()
            return
        if (words := self._forgiven.words) and any(each.rule in DRAWN for each in found):
            diagnosis = Diagnosis(self.runner, self.runs, self.runs[1], Parting("stdout"), verdict.notes)
            verdict.difference = diagnosis.explain_masked(words)
        if found and verdict.difference is None:
            places = _some([*dict.fromkeys(f"{each.site.place} ({each.rule})" for each in found)]).replace("`", "")
            verdict.notes.append(f"The check still reports {places}. Other data or another machine may show that.")

    def _run_warm(self, verdict: Verdict) -> None:
        """The program looks for a file that it later writes, so the user's next run will find it."""
        cold = self.runs[-1]
        try:
            warm = self.runner.run(f"run {len(self.runs) + 1}", self.steps, is_warm=True)
        except RunFailed:
            verdict.notes.append("The command fails where it finds the files of an earlier run.")
            return
        if warm.details.leftovers and (parting := compare(cold.trace, warm.trace, is_lenient=True)):
            verdict.runs += 1
            verdict.difference = Diagnosis(self.runner, [cold, warm], warm, parting, verdict.notes).explain_warm()

    def _note_what_was_forgiven(self, verdict: Verdict) -> None:
        first, forgiven = self.runs[0], self._forgiven
        others = [*self.runs[1:], *filter(None, [self.saved])]
        if step := next(filter(None, (idle_batches(first.trace, other.trace) for other in others)), None):
            verdict.notes.append(f"A batch loaded for step {step} differs, in a part that the training does not use.")
            verdict.compared = [each for each in verdict.compared if each not in ("order", "batch", "inputs")]
        verdict.masked = sorted(forgiven.kinds)
        if forgiven.example:
            one, other = excerpts(forgiven.example[0].strip(), forgiven.example[1].strip(), 50)
            verdict.notes.append(f"Masked, for example: `{one}` and `{other}`.")
        for pattern in self.runner.job.ignore:
            count = first.trace.outputs.ignored[pattern]
            verdict.notes.append(
                f"`--ignore {pattern}` left out {counted(count, 'line')} or {'file' + 's' * (count != 1)}."
            )
        if forgiven.unmatched:
            verdict.notes.append(
                f"Not compared, since the trace has no file of that name: {_some(forgiven.unmatched)}."
            )
        if forgiven.missing:
            verdict.notes.append(f"The trace has {counted(forgiven.missing, 'file')} that this run did not write.")
        paired = set.intersection(*({str(path) for path in run.details.written.values()} for run in self.runs))
        paired |= {str(path) for name, path in first.details.written.items() if name in forgiven.renamed}
        outside = {str(first.details.written[each.name]) for each in first.trace.outputs.items if each.is_outside}
        if len(self.runs) > 1 and verdict.compared and not paired.isdisjoint(outside):
            verdict.compared.append("outside")
        if elsewhere := [each for each in first.details.elsewhere if each not in paired]:
            verdict.notes.append(f"Written outside the project, and compared only with `--output`: {_some(elsewhere)}.")


def about(runner: Runner, first: Run) -> Verdict:
    trace = first.trace
    verdict = Verdict(
        "identical", list(runner.job.command), 1, steps=trace.length, stopped=trace.stopped_at is not None
    )
    verdict.compared = _contents(trace)
    verdict.ranks = len({track.rank for track in trace.tracks.values()} - {None})
    return verdict


def settled(verdict: Verdict, first: Run) -> Verdict:
    """A difference counts however little was seen. Agreement counts only where the recorder saw the whole command."""
    details, blindness = first.details, None
    if details.unrecorded:
        blindness = f"`{details.unrecorded[0]}` ran without the recorder", _LET_IT_IN
    elif not details.processes:
        blindness = "the recorder reached no Python process", _LET_IT_IN
    for each in details.uncovered.values():
        if each["decides"]:
            blindness = "the recorder cannot follow {what}: {why}".format(**each), _OTHER_RELEASE
        else:
            verdict.notes.append("The recorder cannot follow {what}: {why}.".format(**each))
    if verdict.difference is not None:
        verdict.name = "different"
        verdict.notes += [f"Not recorded: {blindness[0]}."] if blindness else []
    elif blindness:
        verdict.name, verdict.blindness = "not-recorded", blindness
    elif not verdict.compared:
        lacks = (
            "the trace and the run hold nothing of the same kind"
            if verdict.against
            else "no optimizer step and no output"
        )
        verdict.name, verdict.blindness = "nothing-to-compare", (lacks, _NAME_A_FILE)
    return verdict


def _finds_files(first: Run, later: Run, parting: Parting) -> bool:
    """The later run reads what the first left, adds to a file that it began, or says that its folder is in use."""
    if later.details.leftovers or first.details.paths("download"):
        return True
    if parting.file is not None:
        path = later.details.written.get(parting.file)
        return path in later.details.paths("appended") and path not in first.details.paths("appended")
    ours, theirs = ({word.strip("'\"`.,:()") for word in (line or "").split()} for line in parting.lines or ("", ""))
    filled = (first.details.written[each.name].parent for each in first.trace.outputs.items if each.is_outside)
    return any(str(folder) in theirs - ours for folder in filled)


def _set_beside(verdict: Verdict, trace: Trace, saved: Run) -> None:
    verdict.against = saved.name
    verdict.compared = [each for each in verdict.compared if each in _contents(saved.trace)]
    if (old := saved.trace.version1) is not None and (now := trace.version1) is not None:
        verdict.notes.append("The trace is of version 1, which holds less. Save a new one to compare all of a run.")
        for name in sorted(old.files.keys() ^ now.files.keys()):
            verdict.notes.append(f"`{name}` was not compared: it needs `--output` both with `--save` and here.")
        verdict.compared += ["file"] * (not old.files.keys().isdisjoint(now.files))
    elif "file" in verdict.compared:
        names = [
            {each.name for each in side if each.kind == "file"}
            for side in (saved.trace.stored or (), stored(trace.outputs))
        ]
        if names[0].isdisjoint(names[1]):
            verdict.compared.remove("file")
    if saved.trace.stopped_at is not None:
        verdict.steps, verdict.stopped = min(verdict.steps, saved.trace.length), True
    theirs = saved.trace.machine
    pairs = {name: (theirs.get(name), trace.machine.get(name)) for name in sorted({*theirs, *trace.machine})}
    verdict.machine = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _contents(trace: Trace) -> list[str]:
    recorded = {name for track in trace.tracks.values() for step in track.steps() for name in step}
    found = [stage for stage in STAGES if stage in recorded]
    if trace.stored is None:
        return found + trace.outputs.kinds()
    if trace.version1 is not None:
        return found or ["stdout"] * bool(trace.version1.lines)
    return found + [each.kind for each in trace.stored]


def _some(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
