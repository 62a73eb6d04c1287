"""What a piece of code does to randomness, order and kernels.

The interpreter writes each call's effects once, as a tree that does not depend on what is seeded. `flow` then walks
the trees of an entry point.
"""

from dataclasses import dataclass, field

from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.values import Const, Disorder, Function, Value
from d9mlint.source.files import Site
from d9mlint.tables.schema import Row, Stream


class Effect:
    __slots__ = ()


Effects = list[Effect]


@dataclass(eq=False, slots=True)
class LibraryEffect(Effect):
    """An effect that a table's row describes. `direct` says that the site is a call with the row's own arguments."""

    site: Site
    name: str
    row: Row
    direct: bool


@dataclass(eq=False, slots=True)
class Seed(LibraryEffect):
    """Streams are seeded, or a generator is `made`. `source` is None where no seed is passed."""

    streams: tuple[Stream, ...]
    source: Value | None
    made: bool = False
    gate: "Gate | None" = None
    attribute: str = ""  # The generator is this attribute of what the call returned.


@dataclass(eq=False, slots=True)
class Draw(LibraryEffect):
    stream: Stream
    gate: "Gate | None" = None
    is_last: bool = False  # The stream was made for this call alone, from a seed that it was passed.


@dataclass(eq=False, slots=True)
class Op(LibraryEffect):
    """`written` is the expression that names the function or the layer's class, if the op has an equivalent."""

    written: Site | None = None
    data_inputs: int = 0  # How many of its first two inputs, in order, can carry no gradient.

    @property
    def short_name(self) -> str:
        return self.name.removesuffix(".__call__").rpartition(".")[2]


@dataclass(eq=False, slots=True)
class Mendable(LibraryEffect):
    """`literals` are the places where the values of the parameters in the row's `mend` are written."""

    literals: dict[str, Site]


@dataclass(eq=False, slots=True)
class Switch(Mendable):
    """An unknown `position` is an option's to choose, or else `is_unread`."""

    switch: str
    position: str
    is_unread: bool = False


@dataclass(eq=False, slots=True)
class Reorder(Mendable):
    pass


@dataclass(eq=False, slots=True)
class Misuse(LibraryEffect):
    """A seed function or switch is `assigned` to or `uncalled`, or a seeded generator is `discarded`."""

    how: str


@dataclass(eq=False, slots=True)
class Gate(Effect):
    """A test of a seed that is None, zero or negative, and so turns seeding off or picks entropy."""

    site: Site
    seed: Const
    skips_seeding: bool


@dataclass(eq=False, slots=True)
class Doubt(Effect):
    """Something that could not be seen. `subject` names it, and is the code at the site if it is empty.

    It may have seeded the streams in `seeds`, or with True, any stream and mode. `row` is one that may or may not hold.
    With no `reason` the user is not told, since a rule answers for it.
    """

    site: Site
    reason: Reason | None
    subject: str = ""
    seeds: tuple[Stream, ...] | bool = False
    row: Row | None = None
    if_unseeded: bool = False  # All that it could hide is a draw from a global stream.


@dataclass(eq=False, slots=True)
class Mark(Effect):
    name: str
    site: Site
    detail: str = ""
    row: Row | None = None


@dataclass(eq=False, slots=True)
class Forward(Effect):
    """A PyTorch layer or model that was made at this site is run, or handed to code that may run it."""

    site: Site


@dataclass(eq=False, slots=True)
class SeedVariable(Effect):
    """The author's own name for a seed, such as `args.seed`. The site is the statement or function that binds it."""

    site: Site
    text: str
    value: int


@dataclass(eq=False, slots=True)
class Exposed(Effect):
    """An order that varies reaches a result."""

    disorder: Disorder
    site: Site


@dataclass(eq=False, slots=True)
class Hashed(Effect):
    """`hash()` of text, which Python salts per process."""

    site: Site
    textual: bool


@dataclass(eq=False, slots=True)
class DropsSeed(Effect):
    """An environment is made whose `reset`, at the site, keeps any seed from this stream."""

    site: Site
    stream: Stream
    is_wrapper: bool


@dataclass(eq=False, slots=True)
class Join(Effect):
    """The workers that were started have finished."""


@dataclass(eq=False, slots=True)
class Block(Effect):
    body: Effects


@dataclass(eq=False, slots=True)
class Call(Block):
    site: Site
    function: Function


@dataclass(eq=False, slots=True)
class Import(Block):
    """A module's own code, which runs once per process."""

    site: Site


@dataclass(eq=False, slots=True)
class Loop(Block):
    is_recursion: bool = False


@dataclass(eq=False, slots=True)
class Scoped(Block):
    """Code that runs in a special setting.

    Besides `main`, `no-grad`, `xla`, `guard` and `assert`, that is an input `pipeline`, a worker's `initializer`, a
    `task` in a worker that outlives it, one `detached` function of a library, an `untimed` callback that may run at any
    later time, or a layer whose call was not traced, which counts for its `ops-only`.
    """

    scope: str


@dataclass(eq=False, slots=True)
class Spawn(Block):
    """The body runs in a worker: a `thread`, `prefetch`, `map`, `prange`, `process`, `rank`, `pool` or `loader`."""

    site: Site
    kind: str
    many: bool = False
    fresh: bool = False  # The process starts from its imports, not from a copy of its parent.
    number: str = ""  # The parameter of the worker's function that tells the workers apart.
    parent_stream: Stream | None = None
    derived: tuple[Stream, ...] = ()  # Streams that each worker seeds from `parent_stream`.
    pooled: bool = False  # Tasks fall to its workers by chance.
    inline: bool = False  # The body is not one call of a function, at whose top a fix could put a statement.


@dataclass(eq=False, slots=True)
class Arm:
    body: Effects = field(default_factory=list)
    condition: str = ""
    ends: bool = False  # It raises or exits.


@dataclass(eq=False, slots=True)
class Branch(Effect):
    """One of the arms runs. A `lenient` branch is a switch that the author built: its best arm is the one judged."""

    arms: list[Arm]
    lenient: bool


def children(effect: Effect) -> list[Effects]:
    if isinstance(effect, Block):
        return [effect.body]
    return [arm.body for arm in effect.arms] if isinstance(effect, Branch) else []


def flatten(effects: Effects) -> list[Effect]:
    """Every effect in a tree, visiting a shared subtree once."""
    found: list[Effect] = []
    seen: set[int] = set()
    pending = [effects]
    while pending:
        body = pending.pop()
        if id(body) not in seen:
            seen.add(id(body))
            found += body
            pending += [child for effect in body for child in children(effect)]
    return found
