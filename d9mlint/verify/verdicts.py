"""What `verify` concludes."""

from dataclasses import dataclass, field

from d9mlint.checks.finding import Change
from d9mlint.source.files import SourceFile
from d9mlint.verify.origins import Origin, Place


@dataclass
class Difference:
    runs: tuple[str, str]
    stage: str
    cause: str
    why: str
    help: str
    step: int | None = None
    rank: int | None = None
    rule: str | None = None
    site: Place | None = None
    path: list[Place] = field(default_factory=list)
    op: str | None = None
    phase: str | None = None
    parameter: str | None = None
    file: str | None = None
    printed: tuple[str | None, str | None] | None = None
    losses: list[tuple[int, float, float]] = field(default_factory=list)
    lacks: list[str] = field(default_factory=list)  # What a checkpoint does not give back.
    library: str | None = None  # The class or function of a library's in which the difference arises.
    settings: Place | None = None  # The line of a settings file that it comes from.
    origin: Origin | None = None


@dataclass
class Edits:
    """What `--fix` has changed."""

    files: list[tuple[SourceFile, SourceFile]]
    changes: list[Change]


@dataclass
class Verdict:
    name: str  # `identical`, `different`, `recorded`, `nothing-to-compare` or `not-recorded`.
    command: list[str]
    runs: int
    against: str | None = None
    steps: int = 0
    stopped: bool = False
    ranks: int = 0
    compared: list[str] = field(default_factory=list)
    difference: Difference | None = None
    machine: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    masked: list[str] = field(default_factory=list)
    blindness: tuple[str, str] | None = None  # Why there is no verdict, and the remedy.
    resumed_from: int | None = None
    edits: Edits | None = None

    @property
    def status(self) -> int:
        return {"different": 1, "nothing-to-compare": 2, "not-recorded": 2}.get(self.name, 0)
