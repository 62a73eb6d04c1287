"""Read the logs that `d9m._record` writes, one for each process: while they grow, and when the run is over."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from d9mlint.verify.traces import Event, Trace

_STEP = re.compile(rb'^\{"type": "step", "step": (\d+)', re.MULTILINE)
_WORLD = re.compile(rb'^\{"type": "process".* "world": (\d+)', re.MULTILINE)


class Watch:
    """How far a run has got."""

    def __init__(self, folder: Path) -> None:
        self.step = 0
        self._folder = folder
        self._offsets: Counter[Path] = Counter()
        self._training: set[Path] = set()
        self._stopped: set[Path] = set()
        self._ranks = 1

    @property
    def has_stopped(self) -> bool:
        return bool(self._stopped)

    @property
    def all_have_stopped(self) -> bool:
        return len(self._stopped) >= max(self._ranks, len(self._training))

    def look(self) -> bool:
        """Read what is new, and say whether a step was taken."""
        has_moved = False
        for path in self._folder.glob("*.log"):
            if path.stat().st_size == self._offsets[path]:
                continue
            with path.open("rb") as file:
                file.seek(self._offsets[path])
                data = file.read()
            data = data[: data.rfind(b"\n") + 1]
            self._offsets[path] += len(data)
            self._ranks = max([self._ranks, *map(int, _WORLD.findall(data))])
            if steps := _STEP.findall(data):
                has_moved = True
                self._training.add(path)
                self.step = max(self.step, int(steps[-1]))
            if b'{"type": "stopped"}\n' in data:
                self._stopped.add(path)
        return has_moved


@dataclass
class Details:
    """What the logs hold besides the steps. It serves to explain a difference, and is not saved."""

    processes: int = 0
    faults: list[str] = field(default_factory=list)
    uncovered: dict[str, Event] = field(default_factory=dict)  # The frameworks that are too old to be recorded.
    uncompiled: str | None = None  # A compiler that a replay went without.
    leftovers: list[Event] = field(default_factory=list)
    ranks: dict[str, int | None] = field(default_factory=dict)
    statements: defaultdict[str, list[Event]] = field(default_factory=lambda: defaultdict(list))
    ops: defaultdict[str, list[Event]] = field(default_factory=lambda: defaultdict(list))
    hazards: list[Event] = field(default_factory=list)


def collect(folder: Path, trace: Trace) -> Details:
    details = Details()
    namesakes: Counter[str] = Counter()
    machines: list[tuple[bool, int, dict[str, str]]] = []
    for path in sorted(folder.glob("*.log")):
        details.processes += 1
        identity: Event = {"name": "", "rank": None}
        kinds = set()
        for event in _events(path):
            kinds.add(event["type"])
            if event["type"] == "process":
                identity = event
        rank = identity["rank"]
        # A launcher, or a helper that a library starts only at times, must not shift the names of those that train.
        name = " ".join(filter(None, ["" if rank is None else f"rank {rank}", identity["name"]])) or "main"
        if "step" not in kinds:
            name += " (no steps)" if "statement" in kinds else " (idle)"
        namesakes[name] += 1
        name += f" #{namesakes[name]}" * (namesakes[name] > 1)
        details.ranks[name] = rank
        for event in _events(path):
            match event.pop("type"):
                case "step":
                    trace.add_step(name, event.pop("thread", ""), rank, event)
                case "machine":
                    machines.append(("step" in kinds, len(event["facts"]), event["facts"]))
                case "fault":
                    details.faults.append(event["error"])
                case "uncovered":
                    details.uncovered[event["library"]] = event
                case "uncompiled":
                    details.uncompiled = event["compiler"]
                case "leftover":
                    details.leftovers.append(event)
                case "statement":
                    details.statements[name].append(event)
                case "op":
                    details.ops[name].append(event)
                case "hazard":
                    details.hazards.append(event)
    if machines:
        trace.machine |= max(machines, key=lambda each: each[:2])[2]
    return details


def _events(path: Path) -> Iterator[Event]:
    with path.open("rb") as file:
        for line in file:
            if line.endswith(b"\n"):  # A process that was ended may leave half a line.
                yield json.loads(line)
