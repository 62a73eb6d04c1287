"""Make the runs that were asked for, and reach a verdict."""

from pathlib import Path

from d9mlint.verify import explaining, storing
from d9mlint.verify.comparing import compare, idle_batches, printing
from d9mlint.verify.diagnosing import Diagnosis
from d9mlint.verify.running import Run, Runner
from d9mlint.verify.traces import STAGES, Trace
from d9mlint.verify.verdicts import Verdict


def verify(runner: Runner, count: int, steps: int | None, save: Path | None, saved: Run | None) -> Verdict:
    runs = [first := runner.run("run 1", steps)]
    verdict = _about(first, saved)
    if verdict.compared and save is not None:
        storing.save(first.trace, save)
    if not verdict.compared and saved is None:
        verdict.name = "nothing-to-compare"
        return verdict

    against = None if saved is None else compare(saved.trace, first.trace)
    # A command that does not repeat here differs from any trace, so that is ruled out first.
    while len(runs) < max(count, 2 if against else 1):
        runs.append(run := runner.run(f"run {len(runs) + 1}", steps))
        verdict.runs = len(runs)
        if (parting := compare(first.trace, run.trace)) is not None:
            verdict.name = "different"
            verdict.difference = Diagnosis(runner, runs, run, parting, verdict.notes).explain()
            return verdict
    if saved is not None and against is not None:
        verdict.name = "different"
        verdict.difference = explaining.by_change(explaining.bare(against, saved, first), bool(verdict.machine))
    elif not verdict.compared:
        verdict.name = "nothing-to-compare"
    elif others := [*runs[1:], *filter(None, [saved])]:
        _look_closer(runner, verdict, runs, others)
    else:
        verdict.name = "recorded"
    return verdict


def _about(first: Run, saved: Run | None) -> Verdict:
    trace = first.trace
    verdict = Verdict("identical", trace.command, 1, steps=trace.length, stopped=trace.stopped_at is not None)
    verdict.compared = _contents(trace)
    verdict.ranks = len({track.rank for track in trace.tracks.values()} - {None})
    if not first.details.processes:
        verdict.notes.append("No Python process was recorded. Python's `-E`, `-I` and `-S` turn recording off.")
    for each in first.details.uncovered.values():
        verdict.notes.append("Steps are recorded from {library} {oldest} on, and this is {release}.".format(**each))
    if saved is not None:
        _set_beside(verdict, trace, saved)
    return verdict


def _set_beside(verdict: Verdict, trace: Trace, saved: Run) -> None:
    verdict.against = saved.name
    verdict.compared = [each for each in verdict.compared if each in _contents(saved.trace)]
    for name in sorted(saved.trace.outputs.keys() ^ trace.outputs.keys()):
        verdict.notes.append(f"`{name}` was not compared: it needs `--output` both with `--save` and here.")
    if saved.trace.outputs.keys().isdisjoint(trace.outputs) and "file" in verdict.compared:
        verdict.compared.remove("file")
    if saved.trace.stopped_at is not None:
        verdict.steps, verdict.stopped = min(verdict.steps, saved.trace.length), True
    theirs = saved.trace.machine
    pairs = {name: (theirs.get(name), trace.machine.get(name)) for name in sorted({*theirs, *trace.machine})}
    verdict.machine = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _contents(trace: Trace) -> list[str]:
    recorded = {name for track in trace.tracks.values() for step in track.steps() for name in step}
    found = [stage for stage in STAGES if stage in recorded]
    if not found and next(trace.lines(), None):
        found.append("stdout")
    return found + ["file"] * bool(trace.outputs)


def _look_closer(runner: Runner, verdict: Verdict, runs: list[Run], others: list[Run]) -> None:
    """The results are identical. Say what differed all the same, and was not held against them."""
    first = runs[0]
    step = next(filter(None, (idle_batches(first.trace, other.trace) for other in others)), None)
    if step is not None:
        verdict.notes.append(f"A batch loaded for step {step} differs, in a part that the training does not use.")
        verdict.compared = [each for each in verdict.compared if each not in ("order", "batch", "inputs")]
    for other in runs[1:]:
        if (parting := printing(first.trace, other.trace)) is not None:
            verdict.difference = Diagnosis(runner, runs, other, parting, verdict.notes).explain_printing()
            if verdict.difference is not None:
                verdict.name = "different"
                verdict.notes.append("The training itself is identical.")
            else:
                example = explaining.bare(parting, first, other).printed or ()
                verdict.notes.append(
                    _ignored("Standard output differs, and no draw or kernel was seen to cause that", *example)
                )
            return
        if not first.trace.tracks:
            for ours, theirs in zip(first.printed(), other.printed(), strict=False):
                if ours != theirs:
                    verdict.notes.append(_ignored("Times and temporary names in the output were ignored", ours, theirs))
                    return


def _ignored(text: str, *lines: str | None) -> str:
    return f"{text}: " + " and ".join("no line" if line is None else f"`{line.strip()[:100]}`" for line in lines) + "."
