"""Find the first place at which two traces differ."""

import hashlib
import itertools
from dataclasses import dataclass, field

from d9mlint.verify.mismatches import Forgiven, Mismatch, mismatch
from d9mlint.verify.stored import change
from d9mlint.verify.traces import RESULTS, STAGES, Event, Trace, Track, Version1


@dataclass
class Parting:
    stage: str  # One of `STAGES`, or `steps`, `stdout`, `stderr` or `file`.
    step: int | None = None
    tracks: tuple[Track | None, Track | None] = (None, None)
    records: tuple[Event, Event] = field(default_factory=lambda: ({}, {}))
    streams: list[str] = field(default_factory=list)  # The generators that differ, and that this step drew from.
    lines: tuple[str | None, str | None] | None = None  # Of the output.
    file: str | None = None

    @property
    def track(self) -> Track | None:
        return self.tracks[0] or self.tracks[1]


def compare(
    first: Trace, second: Trace, forgiven: Forgiven | None = None, *, is_lenient: bool = False
) -> Parting | None:
    """Only `first` may be a saved trace. A run that was stopped has not finished its output."""
    parting = _training(first, second) or _endings(first, second)
    if parting is not None or first.stopped_at is not None or second.stopped_at is not None:
        return parting
    forgiven = forgiven or Forgiven()
    if first.version1 is not None and second.version1 is not None and first.stored is not None:
        found = _in_version_1(first.version1, second.version1, has_steps=bool(first.tracks))
    elif first.stored is not None:
        found = change(first.stored, first.seconds, second.outputs, forgiven)
    else:
        found = mismatch(first.outputs, second.outputs, forgiven, is_lenient=is_lenient)
    return None if found is None else in_output(found)


def in_output(found: Mismatch) -> Parting:
    return Parting(found.kind, lines=found.lines, file=found.name if found.kind == "file" else None)


def _in_version_1(saved: Version1, now: Version1, *, has_steps: bool) -> Mismatch | None:
    """Its masks let a trainer's timings through, so what is printed decides only where there is no step."""
    for output, ours in saved.files.items():
        theirs = now.files.get(output, ours)
        for file in [*ours, *theirs]:
            if ours.get(file) != theirs.get(file):
                return Mismatch("file", file, (None, None))
    return None if has_steps or saved.lines == now.lines else Mismatch("stdout", "", (None, None))


def _endings(first: Trace, second: Trace) -> Parting | None:
    """A process that leaves by `os._exit` may record none, so only those that both runs have count."""
    for after, ours in first.endings.items() if first.stopped_at == second.stopped_at else ():
        theirs = second.endings.get(after, [])
        for stage in RESULTS if len(ours) == len(theirs) else ():
            if sorted(each.get(stage, "") for each in ours) != sorted(each.get(stage, "") for each in theirs):
                return Parting(stage)
    return None


def idle_batches(first: Trace, second: Trace) -> int | None:
    """The first step whose batches differ. In identical training, those are batches that no weight depends on."""
    for key in sorted(first.tracks.keys() & second.tracks.keys()) if not _is_pooled(first) else ():
        for one, other in zip(first.tracks[key].steps(), second.tracks[key].steps(), strict=False):
            if differs(one, other, "batch"):
                return int(one["step"])
    return None


def losses(parting: Parting) -> list[tuple[int, float, float]]:
    """Both losses at the step that differs, at ever longer intervals after it, and at the end."""
    first, second = parting.tracks
    if first is None or second is None or parting.step is None:
        return []
    found, last, due = [], None, 0
    for one, other in zip(first.steps(), second.steps(), strict=False):
        if one["step"] >= parting.step and "loss_value" in one and "loss_value" in other:
            last = one["step"], float(one["loss_value"]), float(other["loss_value"])
            if (since := one["step"] - parting.step) >= due:
                found.append(last)
                due = 3 * since + 1
    return found if last is None or last[0] == found[-1][0] else [*found, last]


def _training(first: Trace, second: Trace) -> Parting | None:
    partings = [_tracks(first, second, key) for key in dict.fromkeys([*first.tracks, *second.tracks])]
    found = [parting for parting in partings if parting is not None]
    if not found or (_is_pooled(first) and _all_steps(first) == _all_steps(second)):
        return None
    order = (*STAGES, "steps")
    # One rank's fault reaches every rank's gradients in the same step, so the earliest stage names the rank.
    return min(found, key=lambda each: (each.step, order.index(each.stage), (each.track and each.track.rank) or 0))


def _tracks(first: Trace, second: Trace, key: tuple[str, str]) -> Parting | None:
    tracks = first.tracks.get(key), second.tracks.get(key)
    before: Event = {}
    for one, other in itertools.zip_longest(*(track.steps() if track else () for track in tracks)):
        if one is None or other is None:
            if (first if one is None else second).stopped_at is not None:
                return None
            return Parting("steps", (one or other)["step"], tracks, (one or {}, other or {}))
        if any(differs(one, other, stage) for stage in RESULTS):
            stage = next(stage for stage in STAGES if differs(one, other, stage))
            now, theirs = one["generators"], other["generators"]
            streams = [name for name in now if now[name] != theirs.get(name) and now[name] != before.get(name)]
            return Parting(stage, one["step"], tracks, (one, other), streams if before else [])
        before = one["generators"]
    return None


def differs(one: Event, other: Event, stage: str) -> bool:
    return stage in one and stage in other and one[stage] != other[stage]


def _is_pooled(trace: Trace) -> bool:
    """Whether models train in workers with no rank, to which a pool hands its tasks in any order."""
    return any(track.rank is None and (track.thread or track.process != "main") for track in trace.tracks.values())


def _all_steps(trace: Trace) -> int:
    """A digest of every step's results, whichever worker took it. A worker's count decides when the rest are read."""
    results = (
        str([step.get(each) for each in RESULTS[:4]]) for track in trace.tracks.values() for step in track.steps()
    )
    return sum(int.from_bytes(hashlib.sha256(each.encode()).digest(), "big") for each in results)
