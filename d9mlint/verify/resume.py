"""Stop a run, start it again on its own checkpoint, and say what that lacks if the run ends on other bits."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from d9mlint.source.errors import InputError
from d9mlint.verify import conclusions, explanations
from d9mlint.verify.comparison import Parting, compare, differs, in_output
from d9mlint.verify.diagnosis import Diagnosis
from d9mlint.verify.mismatches import other_tensors
from d9mlint.verify.runner import Run, Runner
from d9mlint.verify.traces import Event, Track
from d9mlint.verify.verdicts import Difference, Verdict
from d9mlint.verify.verification import about, settled

# Keras reports a running mean as the loss, which a resume starts anew with no harm.
_RESULTS = ("gradients", "weights", "buffers", "state")
_RUNS = "the unbroken run", "the resumed run"
_FOUND_ANOTHER = (
    "the second start went on from a later step than the stop, or took none",
    "It may have found an older checkpoint. Remove that, or write `{run}` where the command names its output folder.",
)
_BESIDE_THE_STEPS = (
    "Every step agrees and this result does not, so the resume loses something that no step depends on.",
    "Save and load that too, such as an average of the weights or the best score so far.",
)
_NAMES = {
    "weights": "the weights",
    "optimizer": "the optimizer's state",
    "learning-rate": "the learning rate",
    "generator": "the state of {streams}",
    "own-generator": "the state of a generator that is not a global one, or a counter that picks the data",
    "data": "the place in the data",
    "buffers": "the model's buffers",
    "scaler": "the scale of the loss",
    "gradients": "the gradients that had been accumulated for the next step",
    "progress": "what ends the training: the count of steps or epochs, or the state of an early stop",
}
_REMEDIES = {
    "weights": "Save and load the `state_dict()` of every trained module, in full precision, before the first step.",
    "optimizer": "Save `optimizer.state_dict()`, and load it once the optimizer is made.",
    "learning-rate": "Save and load the scheduler's `state_dict()`, after its `step()`, with the optimizer's.",
    "generator": "Save `d9m.Seeder.state_dict()` on each rank and load it last, or `reseed` at each epoch's start.",
    "own-generator": "Save its state (`d9m.Seeder.register` does), or seed it from the epoch's number.",
    "data": "Save at an epoch's end, or keep the loader's place, as torchdata's `StatefulDataLoader` does.",
    "buffers": "Save the model's whole `state_dict()`. A buffer with `persistent=False` is not in it.",
    "scaler": "Save and load the `GradScaler`'s `state_dict()`, after its `update()`.",
    "gradients": "Save right after the optimizer's step, or save and load each parameter's `grad` too.",
    "progress": "Save the count, and go on from the one after it. An early stop needs its best score and count too.",
}
_REMEDIES_WITH = {
    "lightning": {
        "optimizer": "Resume with `fit(ckpt_path=...)`, from a checkpoint saved without `save_weights_only`.",
        "learning-rate": "Return the scheduler from `configure_optimizers`, and resume with `fit(ckpt_path=...)`.",
        "generator": "Lightning saves no generator. Add `d9m.Seeder(seed).lightning_callback()` to the callbacks.",
    },
    "transformers": {
        "optimizer": "Resume with `train(resume_from_checkpoint=...)`, and leave `save_only_model` off.",
        "learning-rate": "Resume with `train(resume_from_checkpoint=...)`, and leave `save_only_model` off.",
        "generator": 'Pass `save_strategy="epoch"`. In mid-epoch, `Trainer` loads a batch before the generators.',
        "data": "Resume with `train(resume_from_checkpoint=...)`, and leave `ignore_data_skip` off.",
    },
    "keras": {
        "optimizer": "Save the whole model as `.keras` after `compile`, or use `BackupAndRestore`.",
        "learning-rate": "Give the optimizer a `LearningRateSchedule`, or derive the rate from the epoch alone.",
        "generator": "Keras saves no generator. Add `d9m.Seeder(seed).keras_callback()` to the callbacks.",
        "own-generator": "Keras saves no shuffle. Add `d9m.Seeder(seed).keras_callback()` to the callbacks.",
        "data": "Save at an epoch's end, and pass `initial_epoch` to `fit`.",
        "progress": "Pass `initial_epoch` to `fit`.",
    },
}
_REMEDIES_WITH["pytorch_lightning"] = _REMEDIES_WITH["lightning"]


@dataclass
class _Break:
    """Where one rank's resumed steps leave the unbroken ones."""

    step: int
    stage: str
    rank: int | None
    lacks: list[str]
    streams: list[str]
    detail: str = ""
    has_other_loss: bool = False


def verify_resume(runner: Runner, step: int, arguments: Sequence[str]) -> Verdict:
    whole = runner.run(_RUNS[0], None, resuming=())
    verdict = about(runner, whole)
    verdict.compared = [each for each in verdict.compared if each in _RESULTS]
    if not whole.trace.length:
        verdict.name = "nothing-to-compare"
        verdict.blindness = "no optimizer step was seen", "A resume is followed through PyTorch's and Keras's steps."
        return settled(verdict, whole) if whole.details.unrecorded or not whole.details.processes else verdict
    if step >= whole.trace.length:
        raise InputError(f"--resume-at {step}: the run takes only {whole.trace.length} steps; name an earlier one")
    # The checkpoint of a step is written after it, so the run goes on until the next one's update.
    stopped = runner.run("the stopped run", step + 1, resuming=())
    verdict.runs = 2
    if parting := compare(whole.trace, stopped.trace):
        verdict.notes.append("The resume was not tried, since the runs differ before it.")
        verdict.difference = Diagnosis(runner, [whole, stopped], stopped, parting, verdict.notes).explain()
        return settled(verdict, whole)
    resumed = runner.run(_RUNS[1], None, is_warm=True, resuming=arguments)
    verdict.runs = 3

    breaks = []
    for key, track in whole.trace.tracks.items():
        again = resumed.trace.tracks.get(key, Track(*key, track.rank, Path()))
        start = _start(track, again, step)
        if start == 0:
            verdict.name, verdict.blindness = "nothing-to-compare", _not_resumed(stopped, step, bool(arguments))
            return verdict
        began = next(again.steps(), {}).get("initial")
        if start is None and (not again.length or any(each["weights"] == began for each in track.steps())):
            verdict.name, verdict.blindness = "nothing-to-compare", _FOUND_ANOTHER
            return verdict
        verdict.resumed_from = start
        lacks_weights = _Break(step + 1, "initial", track.rank, ["weights"], [])
        breaks.append(lacks_weights if start is None else _break(track, again, start))
    if found := [each for each in breaks if each is not None]:
        verdict.difference = _explained(min(found, key=lambda each: each.step), found, stopped, resumed)
    elif file := other_tensors(whole.trace.outputs, resumed.trace.outputs):
        verdict.difference = _in_a_file(runner, file, whole, resumed, verdict.notes)
    else:
        verdict.difference = _in_a_conclusion(runner, whole, stopped, resumed, verdict.notes)
    return settled(verdict, whole)


def _in_a_file(runner: Runner, file: str, whole: Run, resumed: Run, notes: list[str]) -> Difference:
    """The stopped run did not get as far, so the resume is blamed only if a second unbroken run agrees."""
    again = runner.run("another unbroken run", None, resuming=())
    if varying := other_tensors(whole.trace.outputs, again.trace.outputs):
        return Diagnosis(
            runner, [whole, again], again, Parting("file", lines=(None, None), file=varying), notes
        ).explain()
    found = explanations.bare(Parting("file", lines=(None, None), file=file), whole, resumed)
    return replace(found, cause="checkpoint", why=_BESIDE_THE_STEPS[0], help=_BESIDE_THE_STEPS[1])


def _in_a_conclusion(runner: Runner, whole: Run, stopped: Run, resumed: Run, notes: list[str]) -> Difference | None:
    if not (unlike := conclusions.unlike(whole, resumed, stopped)):
        return None
    varying = conclusions.unlike(whole, runner.run("another unbroken run", None, resuming=()), stopped)
    if lines := next((each.lines for each in varying.values()), None):
        notes.append(f"Not compared, since it differs between unbroken runs too: `{lines[0]}`.")
    if (lost := next((each for key, each in unlike.items() if key not in varying), None)) is None:
        return None
    found = explanations.bare(in_output(lost), whole, resumed)
    site = _saving_line(stopped, _checkpoint(stopped, resumed))
    remedy = f"{_BESIDE_THE_STEPS[1]} If the line holds no result, leave it out with `--ignore`."
    return replace(found, cause="checkpoint", why=_BESIDE_THE_STEPS[0], help=remedy, site=site)


def _start(whole: Track, resumed: Track, limit: int) -> int | None:
    """The step after which the unbroken run had the weights that the resumed one starts from."""
    first = next(resumed.steps(), {})
    steps = list(itertools.islice(whole.steps(), limit + 1))
    weights = [steps[0].get("initial"), *(each["weights"] for each in steps)][: min(limit + 1, len(steps))]
    # With several optimizers, the one that goes first took its last step a little earlier.
    turn = max(sum("initial" in each for each in itertools.islice(resumed.steps(), 8)), 1)
    if turn > 1:
        weights = [weights[max(at - turn + 1, 0)] if not at % turn else None for at in range(len(weights))]
    equal = [at for at, digest in enumerate(weights) if digest is not None and digest == first.get("initial")]
    # A step at a rate of zero leaves the weights as they were.
    surest = [at for at in equal if not any(differs(steps[at], first, each) for each in ("weights", "state"))]
    return max(surest or equal, default=None)


def _break(whole: Track, resumed: Track, start: int) -> _Break | None:
    steps = itertools.islice(whole.steps(), start - 1, None)
    before = next(steps)
    for number, (one, other) in enumerate(itertools.zip_longest(steps, resumed.steps()), start + 1):
        if one is None or other is None:
            detail = (
                f"The unbroken run ends after step {whole.length}, and the resumed one after {start + resumed.length}."
            )
            return _Break(number, "steps", whole.rank, ["progress"], [], detail)
        if stage := next((each for each in _RESULTS if differs(one, other, each)), None):
            return _what_lacks(_Break(number, stage, whole.rank, [], []), before, one, other)
        before = one
    return None


def _what_lacks(found: _Break, before: Event, one: Event, other: Event) -> _Break:
    if differs(one, other, "state_before"):
        found.lacks.append("optimizer")
    if differs(one, other, "rates"):
        found.lacks.append("learning-rate")
        found.detail = f"The rate is {_rates(other)} where it should be {_rates(one)}."
    ours, theirs = one.get("last", {}), other.get("last", {})
    is_other_data = differs(ours, theirs, "batch") or (not ours and differs(one, other, "inputs"))
    is_other_pass = is_other_data or differs(one, other, "gradients") or ("gradients" not in one and not found.lacks)
    if is_other_pass:
        now, again = one["generators"], other["generators"]
        drawn = [name for name in now if now[name] != before["generators"].get(name)]
        found.streams = [name for name in drawn if now[name] != again.get(name)]
        if differs(one, other, "seeds") and not is_other_data:
            found.streams.append("keras")
        if differs(one, other, "scale"):  # An overflow skips batches, so all else may differ for that reason alone.
            found.lacks.append("scaler")
            found.detail += f" The scale is {other['scale']:.6g} where it should be {one['scale']:.6g}."
        elif differs(ours, theirs, "order") and differs(ours, theirs, "place"):
            found.lacks.append("data")
            # A loader may read ahead, as Accelerate's does, so the batches' numbers are not the user's.
            # One that skips batches, as Accelerate's can, counts from there, but has shuffled anew.
            found.detail += f" Its loader has given {'fewer' if theirs['place'] < ours['place'] else 'more'} batches."
            # To start a pass draws, so the streams that differ here may do so for that reason alone.
        elif found.streams:
            found.lacks.append("generator")
        elif other.get("passes", 0) < one.get("passes", 0) and not other.get("has_gradients"):
            found.lacks.append("gradients")
        elif is_other_data or differs(one, other, "inputs") or not differs(one, other, "buffers"):
            found.lacks.append("own-generator")
    found.has_other_loss = differs(one, other, "loss")
    if differs(one, other, "buffers") and {"optimizer", "learning-rate"}.issuperset(found.lacks):
        found.lacks.append("buffers")
    return found


def _explained(first: _Break, breaks: list[_Break], stopped: Run, resumed: Run) -> Difference:
    # What one rank lacks reaches the gradients of all, so the rank that can name it speaks.
    same_step = [each for each in breaks if each.step == first.step]
    first = min(same_step, key=lambda each: (not each.lacks, "own-generator" in each.lacks, not each.has_other_loss))
    streams = " and ".join(explanations.stream_name(each) for each in first.streams)
    remedies = dict(_REMEDIES)
    for library, own in _REMEDIES_WITH.items():
        if _saves_with(library, resumed):
            remedies |= own
            if library == "transformers" and "optimizer" in first.lacks:  # It saves the generators with the optimizer.
                remedies["generator"] = own["optimizer"]
    file = _checkpoint(stopped, resumed)
    if first.lacks:
        *most, last = (_NAMES[each].format(streams=streams) for each in first.lacks)
        names = " and ".join(filter(None, [", ".join(most), last]))
        why = f"The resume does not give back {names}. {first.detail.strip()}".strip()
        remedy = " ".join(dict.fromkeys(remedies[each] for each in first.lacks))
    else:
        why = (
            "The weights, the gradients, the learning rate and the optimizer's state are equal, and the update is not."
        )
        remedy = "Save whatever else the update depends on, such as a scheduled momentum or weight decay."
    return Difference(
        _RUNS,
        first.stage,
        "checkpoint",
        why,
        remedy,
        first.step,
        first.rank,
        site=_saving_line(stopped, file),
        file=file["file"] if file else None,
        lacks=first.lacks,
    )


def _saves_with(library: str, run: Run) -> bool:
    """To be imported is not enough: a loop of the user's may train a library's model."""
    return any(
        library in step.get("callers", ())
        for track in run.trace.tracks.values()
        for step in itertools.islice(track.steps(), 1)
    )


def _checkpoint(stopped: Run, resumed: Run) -> Event | None:
    read = resumed.details.leftovers
    return max(read, key=lambda each: stopped.details.writer(Path(each["path"])) is not None, default=None)


def _saving_line(stopped: Run, file: Event | None) -> tuple[str, int] | None:
    """That of the file which was read or, where a library hides that, of the last one written in the training."""
    if file is not None and (site := stopped.details.writer(Path(file["path"]))):
        return site
    sites = [each["site"] for each in stopped.details.files if each["act"] == "wrote" and each["step"] > 1]
    sites += [step["sites"]["weights"] for track in stopped.trace.tracks.values() for step in track.steps()] * (
        not sites
    )
    return next(((site[0], site[1]) for site in reversed(sites) if site), None)


def _not_resumed(stopped: Run, step: int, has_arguments: bool) -> tuple[str, str]:
    if not any(each["act"] in ("wrote", "folder") and each["step"] > 1 for each in stopped.details.files):
        return f"no checkpoint was seen by step {step}", "Name a later step, or make the program save more often."
    remedy = "Check the arguments of" if has_arguments else "Give the arguments that load the checkpoint with"
    return "the second start began from the initial weights, and not from a checkpoint", f"{remedy} `--resume-with`."


def _rates(step: Event) -> str:
    return ", ".join(dict.fromkeys(f"{rate:.6g}" for rate in step["rates"]))
