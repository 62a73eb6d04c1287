"""Read the logs that `d9m._record` writes, one for each process: while they grow, and when the run is over."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from d9mlint.source.files import display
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

    processes: list[int] = field(default_factory=list)
    main_processes: list[int] = field(default_factory=list)  # The first, and those that train.
    unrecorded: list[str] = field(default_factory=list)  # The Pythons that ran without the recorder.
    logs: dict[Path, tuple[int | None, bool]] = field(default_factory=dict)  # Each one's rank, and if it is a worker's.
    names: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # Made up, by kind.
    scripts: dict[Path, bool] = field(default_factory=dict)  # The user's that ran, and whether each trained.
    relaunched: set[Path] = field(default_factory=set)  # Those that ran twice for one task, with no seed for each.
    swept: set[Path] = field(default_factory=set)  # The same, as jobs in one process.
    modules: set[Path] = field(default_factory=set)  # The user's that were imported.
    has_d9m: bool = True
    entropy: list[Event] = field(default_factory=list)  # The generators that libraries made with no seed.
    files: list[Event] = field(default_factory=list)
    written: dict[str, Path] = field(default_factory=dict)  # The files that are compared, by name.
    elsewhere: list[str] = field(default_factory=list)  # The files that it wrote and that are not compared.
    has_caches: bool = False  # Whether it wrote a file that it had looked for.
    accumulates: bool = False  # Whether it may have left something that the next run does not replace.
    faults: list[str] = field(default_factory=list)
    uncovered: dict[str, Event] = field(default_factory=dict)  # What the recorder could not follow, and why.
    uncompiled: str | None = None  # A compiler that a replay went without.
    ranks: dict[str, int | None] = field(default_factory=dict)
    statements: defaultdict[str, list[Event]] = field(default_factory=lambda: defaultdict(list))
    ops: defaultdict[str, list[Event]] = field(default_factory=lambda: defaultdict(list))
    hazards: list[Event] = field(default_factory=list)
    readings: Counter[str] = field(default_factory=Counter)  # Of a paced clock, by library. The user's have no name.

    @property
    def leftovers(self) -> list[Event]:
        """Its reads of the files that an earlier run wrote."""
        return [each | {"file": display(Path(each["path"]))} for each in self.files if each["act"] == "leftover"]

    def paths(self, act: str) -> list[Path]:
        return [Path(each["path"]) for each in self.files if each["act"] == act]

    def writer(self, path: Path) -> tuple[str, int] | None:
        """The user's line that wrote a file, also under an earlier name, or failing that made its folder."""
        sites: Event = {}
        for each in (each for each in self.files if each["act"] in ("wrote", "folder")):
            sites[each["path"]] = sites.get(each.get("source", "")) or each["site"]
        return next(((site[0], site[1]) for each in (path, *path.parents) if (site := sites.get(str(each)))), None)


def collect(folder: Path, trace: Trace) -> Details:
    details = Details()
    namesakes: Counter[str] = Counter()
    launches: dict[object, tuple[Path, int]] = {}
    machines: list[tuple[bool, int, dict[str, str]]] = []
    for path in sorted(folder.glob("*.log")):
        details.processes.append(pid := int(path.stem.rpartition("-")[2]))
        identity: Event = {"name": "", "rank": None}
        kinds, last_writer = set(), None
        for event in _events(path):
            kinds.add(event["type"])
            if event["type"] == "process":
                identity = event
            elif event["type"] == "file" and event["act"] in ("wrote", "appended"):
                last_writer = event["site"]
        rank = identity["rank"]
        # A launcher, or a helper that a library starts only at times, must not shift the names of those that train.
        name = " ".join(filter(None, ["" if rank is None else f"rank {rank}", identity["name"]])) or "main"
        if "step" not in kinds:
            name += " (no steps)" if "statement" in kinds else " (idle)"
        namesakes[name] += 1
        name += f" #{namesakes[name]}" * (namesakes[name] > 1)
        details.ranks[name] = rank
        details.logs[path] = rank, bool(identity["name"]) and "step" not in kinds
        details.main_processes += [pid] * ("step" in kinds or not details.main_processes)
        for event in _events(path):
            match event.pop("type"):
                case "step":
                    trace.add_step(name, event.pop("thread", ""), rank, event)
                case "machine":
                    machines.append(("step" in kinds, len(event["facts"]), event["facts"]))
                case "fault":
                    details.faults.append(event["error"])
                case "uncovered":
                    details.uncovered[event["what"]] = event
                case "uncompiled":
                    details.uncompiled = event["compiler"]
                case "ending":
                    trace.endings.setdefault(event.pop("after"), []).append(event)
                case "file":
                    details.files.append(event | {"pid": pid})
                case "entropy":
                    details.entropy.append(event)
                case "script":
                    details.scripts[Path(event["path"])] = "step" in kinds
                    details.has_d9m &= event["has_d9m"]
                    # A script's stages, such as one that prepares and one that trains, are other tasks.
                    task = event["path"], rank, event["seeds"], "step" in kinds or str(last_writer)
                    launch = path, event["job"]
                    if not identity["name"] and launches.setdefault(task, launch) != launch:
                        again = details.swept if launches[task][0] == path else details.relaunched
                        again.add(Path(event["path"]).resolve())
                case "modules":
                    details.modules.update(map(Path, event["paths"]))
                case "name":
                    details.names[event["kind"]].add(event["name"])
                case "statement":
                    details.statements[name].append(event)
                case "op":
                    details.ops[name].append(event)
                case "clock":
                    details.readings[event["library"]] += 1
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
