"""What the interpreter knows about a Python value without running the program."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from d9mlint.source.documents import Document
from d9mlint.source.files import Site, SourceFile

if TYPE_CHECKING:
    from d9mlint.analysis.effects import Draw, Effect, Gate
    from d9mlint.tables.schema import Row, Stream

# A `batch` is a tensor that was loaded, or made from no weight, so that no gradient flows into it.
TENSORS = frozenset({"tensor", "batch", "activation", "indices", "parameter", "sparse"})
_MOST_OPTIONS = 24
_QUALIFIED = re.compile(r"(\w+\.)+[A-Z]\w*")  # Text that may name a class is kept apart from other text.

clock = itertools.count()


class Value:
    __slots__ = ()


@dataclass(eq=False, slots=True)
class Entropy:
    """Where a value that differs between runs comes from, and the seed test that led there."""

    site: Site
    gate: Gate | None = None
    hashed: bool = False
    is_clock: bool = False


class PerWorker:
    """Marks a value that differs between workers: a rank, a worker id, a task's number."""


PER_WORKER = PerWorker()


class Spelling(NamedTuple):
    """The end of a path, with `*` for what is not known. An option may have a part in it, or be named for settings."""

    pattern: str
    is_chosen: bool = False
    is_settings: bool = False
    is_optional: bool = False  # Its option is empty by default.
    is_open: bool = False  # The value is the file or its text.


@dataclass(eq=False, slots=True)
class Data(Value):
    """A value of which at most the kind, the number of dimensions and the origin are known.

    `pattern` is what is known of a dotted name, as in `models.*`.
    """

    kind: str = ""
    rank: int | None = None
    taint: Entropy | Draw | PerWorker | None = None
    pattern: str = ""
    path: Spelling | None = None


@dataclass(eq=False, slots=True)
class Option:
    """A command-line option or environment variable. `keyword` takes its default, where `site` is a call."""

    name: str
    site: Site
    keyword: str = "default"
    textual: bool = False


@dataclass(eq=False, slots=True)
class Const(Value):
    """A known value. A soft one is only a default. `root` is the constant that this one was computed from."""

    value: Any
    site: Site | None = None
    soft: bool = False
    option: Option | None = None
    root: Const | None = None

    def derive(self, value: object) -> Const:
        return Const(value, None, self.soft, self.option, self.root or self)


@dataclass(eq=False, slots=True)
class Ref(Value):
    """Something outside the project, by its qualified name. An op with an equivalent knows where it is `written`."""

    name: str
    written: Site | None = None


@dataclass(eq=False, slots=True)
class Union(Value):
    options: tuple[Value, ...]


@dataclass(eq=False, slots=True)
class Crowd(Value):
    """The options for which a union has no room. They are one unknown value, until called or looked into."""

    members: tuple[Value, ...]


@dataclass(eq=False, slots=True)
class Arguments:
    """`node` is the call that spells these arguments out, if one does. `open` means that there may be more."""

    positional: list[Value] = field(default_factory=list)
    keywords: dict[str, Value] = field(default_factory=dict)
    open: bool = False
    node: ast.Call | None = None

    def get(self, position: int | None, name: str = "") -> Value | None:
        if position is not None and position < len(self.positional):
            return self.positional[position]
        return self.keywords.get(name)

    def values(self) -> list[Value]:
        return [*self.positional, *self.keywords.values()]

    @property
    def first(self) -> Value:
        return self.positional[0] if self.positional else next(iter(self.keywords.values()), UNKNOWN)


@dataclass(eq=False, slots=True)
class Method(Value):
    """A method of a value whose code is not in the project."""

    receiver: Value
    name: str


@dataclass(eq=False, slots=True)
class Partial(Value):
    """A callable with some arguments given: a bound method or a `functools.partial`."""

    callee: Value
    arguments: Arguments


@dataclass(eq=False, slots=True)
class Within(Value):
    """A function decorated with a context manager."""

    callee: Value
    manager: Value


@dataclass(eq=False, slots=True)
class Super(Value):
    owner: Class
    receiver: Value


@dataclass(eq=False, slots=True)
class Disorder(Value):
    """Why the order of a sequence varies: `kind` is `set`, `listing` or `completion`.

    `is_written` says that the site is the very expression that gives the sequence, so that a fix can wrap it.
    `stepped` says that `next()` is called on it, and `settled` that it was sorted at its source.
    """

    kind: str
    site: Site
    name: str = ""
    source: Items | None = None
    item: Value | None = None
    is_written: bool = False
    settled: bool = False
    stepped: bool = False


class Cell(Value):
    """A value that can change. All writes go through the heap, so that a branch can be undone."""

    __slots__ = ("born", "slots")

    def __init__(self) -> None:
        self.slots: dict[Any, Value] = {}
        self.born = next(clock)


class Scope(Cell):
    """The variables of a module, a class body or one call."""

    __slots__ = ("file", "module", "outer", "parent", "stars")

    def __init__(self, file: SourceFile, parent: Scope | None) -> None:
        super().__init__()
        self.file = file
        self.parent = parent
        self.module: Scope = parent.module if parent else self
        self.outer: dict[str, Scope] | None = None  # Names declared `global` or `nonlocal`.
        self.stars: tuple[str, ...] = ()


@dataclass(eq=False, slots=True)
class Module(Value):
    """A module or package of the project. A namespace package and an unreadable file have no scope."""

    path: Path
    scope: Scope | None = None
    effects: list[Effect] = field(default_factory=list)
    loading: bool = True


FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Function(Cell):
    __slots__ = ("binding", "defaults", "node", "owner", "scope")

    def __init__(self, node: FunctionNode, scope: Scope, defaults: dict[str, Value]) -> None:
        super().__init__()
        self.node = node
        self.scope = scope
        self.defaults = defaults
        self.owner: Class | None = None
        self.binding = ""  # staticmethod, classmethod, property or contextmanager

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "<lambda>")

    @property
    def parameters(self) -> list[str]:
        return [parameter.arg for parameter in (*self.node.args.posonlyargs, *self.node.args.args)]


class Class(Cell):
    __slots__ = ("compared", "fields", "foreign", "lineage", "name", "record", "written")

    def __init__(self, name: str = "") -> None:
        super().__init__()
        self.name = name
        self.lineage: list[Class] = [self]
        self.foreign: list[str] = []  # Base classes outside the project; "?" for one that is not known.
        self.written: dict[str, Site | None] = {}  # Where each of them is named, as for a `Ref`.
        self.fields: list[str] = []
        self.compared = False  # A decorator gave it equality, and so a hash, by value.
        self.record = False  # Its fields make its constructor, as in a dataclass.

    def find(self, name: str, after: Class | None = None) -> Value | None:
        start = self.lineage.index(after) + 1 if after in self.lineage else 0
        for cls in self.lineage[start:]:
            if name in cls.slots:
                return cls.slots[name]
        return None


class Instance(Cell):
    """An object of a project class. The slot `BASE` holds the part of it that a library's base class made."""

    __slots__ = ("cls",)

    def __init__(self, cls: Class) -> None:
        super().__init__()
        self.cls = cls


class Thing(Cell):
    """An object made by a library."""

    __slots__ = ("arguments", "is_equivalent", "name", "receiver", "rows", "site", "stream", "type", "written")

    def __init__(self, type: str, site: Site, arguments: Arguments | None = None) -> None:
        super().__init__()
        self.type = type
        self.name = type  # What was called to make it.
        self.site = site
        self.arguments = arguments or Arguments()
        self.receiver: Value | None = None
        self.rows: tuple[Row, ...] = ()
        self.stream: Stream | None = None
        self.written: Site | None = None  # Where its class is named, as for a `Ref`.
        self.is_equivalent = False  # It was made by the deterministic equivalent of `name`.


class Items(Cell):
    """A `list`, `tuple`, `set`, `dict` or `iterator`.

    The slot `ITEM` is any one of the items, or of a dict's keys; `VALUE` is any one of a dict's values under a key
    that is not known. A dict's known entries are in slots of the form `(key,)`.
    """

    __slots__ = ("deferred", "from_manager", "kind", "literal", "needs_set", "site")

    def __init__(self, kind: str, item: Value | None = None, order: Disorder | None = None) -> None:
        super().__init__()
        self.kind = kind
        self.literal: tuple[Value, ...] | None = None
        self.deferred: Effect | None = None  # What a generator function does once it is iterated.
        self.site: Site | None = None
        self.from_manager = False  # It is what a `@contextmanager` function returned.
        self.needs_set = False  # It is used in ways that a dict of the same keys would not allow.
        if item is not None:
            self.slots[ITEM] = item
        if order is not None:
            self.slots[ORDER] = order

    @classmethod
    def of(cls, kind: str, values: Iterable[Value]) -> Items:
        made = cls(kind)
        made.literal = tuple(values)
        return made

    @property
    def exact(self) -> tuple[Value, ...] | None:
        return None if ITEM in self.slots else self.literal

    @property
    def entries(self) -> dict[Any, Value]:
        return {key[0]: value for key, value in self.slots.items() if type(key) is tuple}

    @property
    def item(self) -> Value:
        known = [Const(key) for key in self.entries] if self.kind == "dict" else self.literal or ()
        return join([*known, self.slots.get(ITEM, NOTHING)])

    @property
    def value(self) -> Value:
        return present(join([*self.entries.values(), self.slots.get(VALUE, NOTHING)]))

    @property
    def order(self) -> Disorder | None:
        return next((o for o in spread(self.slots.get(ORDER, NONE)) if isinstance(o, Disorder)), None)


ITEM, VALUE, ORDER, BASE, OPEN = "<item>", "<value>", "<order>", "<base>", "<open>"
PARTIAL = "<partial>"  # In an object of which any attribute may be missing.

UNKNOWN = Data()
INT, FLOAT, STR, BOOL, PATH = Data("int"), Data("float"), Data("str"), Data("bool"), Data("path")
NONE = Const(None)
ABSENT = Data("absent")  # An attribute, entry or argument that is missing on some path.
PICKED = Data("", pattern="<picked>")  # A module, class or object that was picked by a name which is not known.
NOTHING = Union(())  # The item of an empty container.


def spread(value: Value) -> tuple[Value, ...]:
    return value.options if type(value) is Union else (value,)


def crowd_of(value: Value) -> list[Value]:
    """The options that `spread` leaves in crowds."""
    found: dict[Value, None] = {}
    options = spread(value)
    pending: list[Value] = [option for option in options if type(option) is Crowd]
    while pending:
        member = pending.pop()
        if member not in found:
            found[member] = None
            pending += reversed(member.members) if type(member) is Crowd else ()
    return [member for member in found if type(member) is not Crowd and member not in options]


def present(value: Value, otherwise: Value = NOTHING) -> Value:
    if value is ABSENT or (type(value) is Union and ABSENT in value.options):
        return join([otherwise if option is ABSENT else option for option in spread(value)])
    return value


def kind_of(value: Value) -> str:
    """The kind that all options share, or the empty string."""
    if type(value) is Data or type(value) is Items:
        return value.kind
    if type(value) is Const:
        return type(value.value).__name__
    if type(value) is Union:
        kinds = {kind_of(option) for option in value.options}
        if len(kinds) > 1:
            return "float" if kinds == {"int", "float"} else "tensor" if kinds <= TENSORS else ""
        return kinds.pop() if kinds else ""
    return ""


def rank_of(value: Value) -> int | None:
    ranks = {option.rank if type(option) is Data else None for option in spread(value)}
    return ranks.pop() if len(ranks) == 1 else None


def taint_of(*values: Value) -> Entropy | Draw | PerWorker | None:
    found = None
    for value in values:
        for option in spread(value):
            if type(option) is Data and option.taint is not None:
                if type(option.taint) is Entropy:
                    return option.taint
                found = found or option.taint
    return found


def clock_in(value: Value) -> Entropy | None:
    """The reading of a clock that a value, or a list's item, was computed from."""
    taint = taint_of(value.item if type(value) is Items and value.kind != "dict" else value)
    return taint if type(taint) is Entropy and taint.is_clock else None


def is_none(value: Value) -> bool:
    return type(value) is Const and value.value is None


def is_setting(value: Value) -> bool:
    """Whether it is written in a settings file."""
    return any(type(o) is Const and o.site and type(o.site.file) is Document for o in spread(value))


def text_of(value: Value | None) -> str | None:
    return value.value if type(value) is Const and type(value.value) is str else None


def fingerprint(value: Value) -> object:
    """Equal for values that no analysis can tell apart."""
    if type(value) is Const:
        return (type(value.value), value.value, value.soft, value.option)
    if type(value) is Data:
        return (value.kind, value.rank, value.taint, value.pattern, value.path)
    if type(value) is Ref:
        return value.name
    return value


def join(values: Iterable[Value], depth: int = 0) -> Value:
    """A value that may be any of these."""
    found: dict[object, Value] = {}
    for value in values:
        for option in value.options if type(value) is Union else (value,):
            found.setdefault(fingerprint(option), option)
    options = list(found.values())
    if len(options) > 4:
        options = _condense(options, depth)
    return options[0] if len(options) == 1 else Union(tuple(options))


def _condense(options: list[Value], depth: int) -> list[Value]:
    groups: dict[object, list[Value]] = {}
    for option in options:
        if type(option) is Items:
            key: object = (option.kind, len(option.exact or ()) if option.kind == "tuple" else 0)
        elif type(option) is Data:
            key = option.path or option.pattern or option.kind
        elif type(option) is Const:
            is_name = type(option.value) is str and (_QUALIFIED.fullmatch(option.value) or is_setting(option))
            key = option if is_name else kind_of(option)
        else:
            key = option
        groups.setdefault(key, []).append(option)
    merged = [group[0] if len(group) == 1 else _merge(group, depth) for group in groups.values()]
    if len(merged) <= _MOST_OPTIONS:
        return merged
    return [*merged[: _MOST_OPTIONS - 1], Crowd(tuple(merged[_MOST_OPTIONS - 1 :]))]


def _merge(group: list[Value], depth: int) -> Value:
    containers = [option for option in group if type(option) is Items]
    if not containers:
        return Data(kind_of(group[0]), rank_of(Union(tuple(group))), taint_of(*group))
    if depth > 2:  # Containers can hold themselves.
        return UNKNOWN
    first = containers[0]
    if first.kind == "tuple" and first.exact:
        columns = zip(*(container.exact or () for container in containers), strict=True)
        return Items.of("tuple", (join(column, depth + 1) for column in columns))
    merged = Items(first.kind)
    for key in dict.fromkeys(key for container in containers for key in container.slots):
        merged.slots[key] = join((c.slots[key] for c in containers if key in c.slots), depth + 1)
    if first.kind != "dict":
        literals = (value for container in containers for value in container.literal or ())
        merged.slots[ITEM] = join((*literals, merged.slots.get(ITEM, NOTHING)), depth + 1)
    return merged
