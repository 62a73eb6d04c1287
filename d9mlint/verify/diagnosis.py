"""Two runs differ. Make the further runs that tell one cause from another."""

from pathlib import Path

from d9mlint.source.errors import InputError
from d9mlint.verify import explanations, kernels, measures, trials
from d9mlint.verify.comparison import Parting, compare, in_output
from d9mlint.verify.findings import check, with_findings
from d9mlint.verify.mismatches import Mismatch
from d9mlint.verify.origins import Origin, Replays
from d9mlint.verify.runner import Run, RunFailed, Runner
from d9mlint.verify.traces import Event
from d9mlint.verify.verdicts import Difference

_REPLAYED_STEPS = 4  # A race need not strike twice in the same step.


class Diagnosis:
    def __init__(self, runner: Runner, runs: list[Run], second: Run, parting: Parting, notes: list[str]) -> None:
        self._runner = runner
        self._first, self._second = runs[0], second
        self._later = [run for run in runs[1:] if run is not second]
        self._parting = parting
        self._notes = notes
        self._found = explanations.bare(parting, self._first, second)
        self._step = parting.step
        self._settings: list[Path] = []
        self._is_hash_free = trials.is_hash_free()

    def explain(self) -> Difference:
        findings = check(self._runner.job, self._first)
        self._runner.pause = trials.pause_for(findings)
        try:
            found = self._explain()
        except (RunFailed, InputError) as error:
            last = error.shown.splitlines()[-1:] if isinstance(error, RunFailed) else []
            self._notes.append(": ".join([f"The search for the cause ended early. {error}", *last]))
            found = self._found
        return with_findings(found, findings, self._settings)

    def explain_warm(self) -> Difference:
        """The second run was given the files of an earlier one, and runs without them agree."""
        leftover = self._leftover()
        evidence = self._resumption(leftover)
        if evidence:
            return explanations.by_resume(self._found, leftover, evidence)
        return explanations.by_cache(self._found, leftover)

    def explain_masked(self, words: dict[str, Mismatch]) -> Difference | None:
        """The runs agree but for the numbers beside these words. One that is drawn is no measure of time."""
        try:
            replays = Replays(self._replay(0).details, self._replay(0).details)
        except RunFailed:
            return None
        for word, mismatch in words.items():
            if (origin := replays.of_word(word)) and (origin.is_drawn or not self._is_measured(mismatch)):
                return explanations.by_origin(explanations.bare(in_output(mismatch), self._first, self._second), origin)
        return None

    def _is_measured(self, mismatch: Mismatch) -> bool:
        """A library that draws may also time itself."""
        count, found = self._runner.count, measures.find(self._runner, mismatch.lines)
        if self._runner.count > count:  # Or a file that each run replaces would keep made-up times.
            self._runner.run(f"run {self._runner.count + 1}", None)
        return bool(found)

    def _explain(self) -> Difference:
        leftover = self._leftover()
        if evidence := self._resumption(leftover):
            return explanations.by_resume(self._found, leftover, evidence)
        if leftover is not None:
            if self._later_runs_agree():
                return explanations.by_cache(self._found, leftover)
            self._notes.append(f"Later runs read `{leftover['file']}`, which an earlier run wrote.")

        one, other = self._replay(0), self._replay(0)
        parting = compare(one.trace, other.trace)
        if parting is not None and parting.step is not None and parting.step < (self._step or 0):
            self._step = parting.step  # The ops of that step were not recorded.
            one, other = self._replay(0), self._replay(0)
            parting = compare(one.trace, other.trace)
        if parting is not None:
            if self._is_hash_free:
                self._notes.append("The runs differ with `PYTHONHASHSEED` fixed too.")
            return self._locate(one, other, parting)

        for seed in trials.HASH_SEEDS[1:] if self._is_hash_free else (0,):
            other = self._replay(seed)
            if (parting := compare(one.trace, other.trace)) is not None:
                if self._is_hash_free and self._is_hash_order(one, other, seed):
                    return explanations.by_hash_order(self._found, self._origin(one, other, parting))
                return self._locate(one, other, parting)
        if self._later_runs_agree():
            return explanations.by_first_run(self._found)
        if compiler := one.details.uncompiled:
            self._notes.append(f"The replays ran without {compiler}, and agreed. Suspect a kernel that it compiles.")
        else:
            self._notes.append("The replays, which are slower, agreed with each other. That points to a race.")
        if self._found.cause == "unknown" and self._parting.stage in ("loss", "gradients"):
            self._found.why = (
                "The weights and the data going into this step are equal. No replay caught an op that varies."
            )
        return self._found

    def _replay(self, hash_seed: int) -> Run:
        last = self._step + _REPLAYED_STEPS - 1 if self._step else None
        limit = self._first.trace.stopped_at or self._second.trace.stopped_at
        run = self._runner.run(
            f"replay {self._runner.count + 1}",
            min(last, limit) if last and limit else last,
            replay=self._step or self._first.trace.length + 1,
            variables={"PYTHONHASHSEED": str(hash_seed)} if self._is_hash_free else None,
        )
        self._settings = run.details.paths("settings")
        lost = (each for what, each in run.details.uncovered.items() if what not in self._first.details.uncovered)
        notes = ("The replays cannot follow {what}: {why}.".format(**each) for each in lost)
        self._notes += [each for each in notes if each not in self._notes]
        return run

    def _is_hash_order(self, one: Run, other: Run, seed: int) -> bool:
        """Two replays of a race may agree by chance, so each seed must give its own result again."""
        return all(compare(run.trace, self._replay(each).trace) is None for run, each in ((other, seed), (one, 0)))

    def _locate(self, one: Run, other: Run, parting: Parting) -> Difference:
        kernel = kernels.find(one.details, other.details)
        if kernel is not None and kernel.is_first:
            return explanations.by_kernel(self._found, kernel)
        origin = self._origin(one, other, parting)
        if kernel is not None and (origin is None or origin.rule is None):
            return explanations.by_kernel(self._found, kernel)
        return self._found if origin is None else explanations.by_origin(self._found, origin)

    def _origin(self, one: Run, other: Run, parting: Parting) -> Origin | None:
        replays = Replays(one.details, other.details, parting.step)
        if parting.step is None or parting.track is None:
            return replays.of_output(self._found.site)
        return replays.of_training(parting.step, parting.stage, explanations.sites(parting), parting.track.process)

    def _later_runs_agree(self) -> bool:
        if not self._later:
            self._later.append(self._runner.run(f"run {self._runner.count + 1}", self._second.trace.stopped_at))
        return all(compare(self._second.trace, run.trace) is None for run in self._later)

    def _leftover(self) -> Event | None:
        """The last file of an earlier run's that the second read before it differed."""
        early = [each for each in self._second.details.leftovers if each["step"] <= (self._step or each["step"])]
        return early[-1] if early else None

    def _resumption(self, leftover: Event | None) -> str | None:
        ours, theirs = self._parting.tracks
        if ours is None or self._step != 1:
            return None
        if theirs is None:
            return "it took no step"
        if self._parting.stage == "initial":
            start = self._parting.records[1]["initial"]
            for step in ours.steps():
                if step["weights"] == start:
                    return f"it starts from the weights that {self._first.name} had after step {step['step']}"
            if leftover is not None and theirs.length < ours.length:
                return f"it starts from other weights, and takes {theirs.length} of the {ours.length} steps"
        return None
