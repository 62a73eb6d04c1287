"""What a run leaves to be compared. Steps and lines stay on the disk, since a long run has millions."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Event = dict[str, Any]

# The stages of a step, in the order in which each feeds the next. Only the results decide a verdict: a batch may hold
# a time or an id that the model never sees.
STAGES = ("initial", "order", "batch", "inputs", "loss", "gradients", "weights")
RESULTS = ("initial", "loss", "gradients", "weights")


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
class Trace:
    folder: Path
    command: list[str]
    stopped_at: int | None = None  # The step after which the run was cut short.
    machine: dict[str, str] = field(default_factory=dict)
    tracks: dict[tuple[str, str], Track] = field(default_factory=dict)
    outputs: dict[str, dict[str, str]] = field(default_factory=dict)  # For each `--output`, its files' digests.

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

    def add_lines(self, digests: Iterator[str] | list[str]) -> None:
        with (self.folder / "lines").open("a", encoding="utf-8") as file:
            file.writelines(f"{digest}\n" for digest in digests)

    def lines(self) -> Iterator[str]:
        """The digest of each line of standard output."""
        if (self.folder / "lines").exists():
            with (self.folder / "lines").open(encoding="utf-8") as file:
                yield from map(str.rstrip, file)
