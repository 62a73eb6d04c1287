"""Cases as plain data, so that they can be listed, sent to a worker and matched to the tables with no framework."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

SIZES = {"full": 1, "small": 16, "tiny": 100_000}  # What `Scaled` numbers are divided by.


@dataclass(frozen=True)
class Scaled:
    """A number that is `full` on a GPU, and shrinks as far as `least`."""

    full: int
    least: int = 2

    def at(self, size: str) -> int:
        return max(self.least, self.full // SIZES[size])

    def __repr__(self) -> str:
        return str(self.full)


Size = int | Scaled


@dataclass(frozen=True)
class Array:
    """A tensor of seeded, uniform numbers from `low` up to `high`."""

    shape: tuple[Size, ...]
    low: float
    high: float | Scaled
    dtype: str = "float32"
    whole: bool = False
    tracked: bool = False
    host: bool = False  # It stays on the CPU.
    layout: str = ""  # `coo` or `csr`, for a matrix of which about one cell in twenty is filled.

    def __repr__(self) -> str:
        kind = self.layout or (self.dtype.replace("float32", "float").replace("int64", "int"))
        return f"{kind}[{','.join(map(repr, self.shape))}]{'*' if self.tracked else ''}"


def floats(*shape: Size, low: float = -1, high: float = 1, dtype: str = "float32") -> Array:
    """An input whose gradient is taken."""
    return Array(shape, low, high, dtype, tracked=True)


def data(*shape: Size, low: float = -1, high: float = 1) -> Array:
    return Array(shape, low, high)


def ints(high: Size, *shape: Size, low: int = 0, dtype: str = "int64", host: bool = False) -> Array:
    return Array(shape, low, high, dtype, whole=True, host=host)


def sparse(rows: Size, columns: Size, layout: str = "coo") -> Array:
    return Array((rows, columns), -1, 1, layout=layout)


class Name:
    """A qualified name. Calling it describes the call."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> "Name":
        if name.startswith("__"):
            raise AttributeError(name)
        return Name(f"{self._path}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> "Call":
        return Call(self._path, args, kwargs)


@dataclass(frozen=True)
class Call:
    """A call of a named function, or of the layer that another call makes. Arguments may be calls too."""

    callee: "str | Call"
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __call__(self, *args: Any, **kwargs: Any) -> "Call":
        return Call(self, args, kwargs)

    @property
    def name(self) -> str:
        return self.callee if isinstance(self.callee, str) else self.callee.name

    def __repr__(self) -> str:
        arguments = [*map(_shown, self.args), *(f"{name}={_shown(value)}" for name, value in self.kwargs.items())]
        callee = _short(self.callee) if isinstance(self.callee, str) else repr(self.callee)
        return f"{callee}({', '.join(arguments)})"


class Outcome(str, enum.Enum):
    """What repeating a call showed."""

    STABLE = "stable"
    VARIES = "varies"
    RAISES = "raises"  # It was refused as nondeterministic.
    ERROR = "error"
    CRASHED = "crashed"
    SKIPPED = "skipped"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Case:
    call: Call
    on_cuda: Outcome | None = None  # What its kernel did in strict mode, at other sizes: torch 2.11 on an H200.
    racy: bool = False  # It varied there by default.
    through: Call | None = None  # Takes the function first, and returns the one to measure.
    gpu_only: bool = False
    beyond_tables: str = ""  # Why no row can describe it.

    @property
    def is_tabled(self) -> bool:
        """Whether the tables could have a row for it. They know no function of our own."""
        return not self.beyond_tables and not self.call.name.startswith("d9m.")

    @property
    def name(self) -> str:
        return f"{self.call!r}" + (f" {self.through!r}".removesuffix("()") if self.through else "")


def group(*items: Call | Case, **facts: Any) -> Iterator[Case]:
    for item in items:
        yield replace(item if isinstance(item, Case) else Case(item), **facts)


def _short(path: str) -> str:
    if path.startswith("d9m._adapters."):
        return path.rpartition(".")[2]
    return path.replace("torch.nn.functional.", "F.").replace("tensorflow.", "tf.")


def _shown(value: object) -> str:
    if isinstance(value, list) and len(value) > 6:
        return f"[{value[0]}..{value[-1]}]"
    return repr(value)
