"""What a run leaves to be compared. Steps and output stay on the disk, since a long run has millions."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from d9mlint.verify.outputs import Outputs
from d9mlint.verify.stored import Stored

Event = dict[str, Any]

# The stages of a step, in the order in which each feeds the next. Only the results decide a verdict: a batch may hold
# a time or an id that the model never sees.
STAGES = ("initial", "order", "batch", "inputs", "loss", "gradients", "weights", "buffers", "state")
RESULTS = ("initial", "loss", "gradients", "weights", "buffers", "state")


@dataclass
class Track:
    """The steps of one thread of one process."""

    process: str
    thread: str
    rank: int | None
    path: Path
    length: int = 0

    def steps(self) -> Iterator[Event]:
        if self.length:
            with self.path.open(encoding="utf-8") as file:
                yield from map(json.loads, file)


@dataclass
class Version1:
    """Output as a trace of version 1 holds it."""

    lines: list[str] = field(default_factory=list)
    files: dict[str, dict[str, str]] = field(default_factory=dict)  # For each `--output`, its files' digests.


@dataclass
class Trace:
    folder: Path
    stopped_at: int | None = None  # The step after which the run was cut short.
    machine: dict[str, str] = field(default_factory=dict)
    tracks: dict[tuple[str, str], Track] = field(default_factory=dict)
    endings: dict[str, list[Event]] = field(default_factory=dict)  # By the weights after an optimizer's last step.
    seconds: float = 0
    outputs: Outputs = field(default_factory=Outputs)
    stored: list[Stored] | None = None  # In place of `outputs`, for a trace from a file.
    version1: Version1 | None = None

    @property
    def length(self) -> int:
        return max((track.length for track in self.tracks.values()), default=0)

    def add_step(self, process: str, thread: str, rank: int | None, step: Event) -> None:
        if (process, thread) not in self.tracks:
            self.tracks[process, thread] = Track(process, thread, rank, self.folder / f"track-{len(self.tracks)}")
        track = self.tracks[process, thread]
        track.length += 1
        with track.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(step) + "\n")
