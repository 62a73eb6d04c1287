"""The interpreter's state, and the ways to nest effects."""

import ast
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.effects import Arm, Block, Branch, Doubt, Effect, Effects, Exposed, Gate, Loop
from d9mlint.analysis.interpreter.heap import Heap, Writes
from d9mlint.analysis.leads import Leads
from d9mlint.analysis.modules import Modules
from d9mlint.analysis.values import (
    UNKNOWN,
    Class,
    Const,
    Disorder,
    Function,
    Instance,
    Items,
    Module,
    Ref,
    Scope,
    Thing,
    Value,
    join,
    spread,
)
from d9mlint.source.files import Located, Site, SourceFile
from d9mlint.tables.index import Tables
from d9mlint.tables.schema import Stream

T = TypeVar("T")
_CONTEXTS_AT_IMPORT = 4
_LARGE, _OWN_READS = 3000, 150  # Calls read: in the whole project, and then, at most, for one entry point.
_SHORT = 12  # Lines. Helpers and decorators this short are cheap, and their result depends most on their arguments.
_HALVING = 800  # The limit halves with every so many calls read, so that a large program has each function read once.


Read = tuple[Value, Effects, set[int | str]]  # A call's result and effects, and the arguments that were loaded data.


@dataclass(slots=True)
class Frame:
    scope: Scope
    function: Function | None = None
    cls: Class | None = None
    enclosing: Scope | None = None  # In a class body, the scope that its methods close over.
    returns: list[Value] = field(default_factory=list)
    yields: Items | None = None
    loops: int = 0


class Walk(NamedTuple):
    """A loop, or a set of workers, whose order varies. Cells made before `since` outlive one step of it."""

    disorder: Disorder
    since: int
    item: Value


@dataclass(slots=True)
class Step:
    """One pass of a loop. Its order is that of its items, or of a queue that it takes from."""

    since: int
    disorder: Disorder | None
    deadline: Site | None = None  # A test of the clock that ends the loop.


@dataclass(slots=True)
class Summaries:
    """The result and effects of each call so far. A function is read anew for at most `limit` sets of arguments.

    Later calls reuse the summary of a like call, and their result is unknown (see `budget.borrow`).

    With `leads`, the code is a library's: its calls are followed only a short way, unless the callee has a lead.
    """

    limit: int
    leads: Leads | None = None
    by_call: dict[object, tuple[Value, Effects]] = field(default_factory=dict)
    counts: Counter[object] = field(default_factory=Counter)
    for_crowds: int = 0  # Reads that the members of crowds took, beyond their own.

    def has_room_for(self, function: Function) -> bool:
        node = function.node
        limit = self.limit * (4 if (node.end_lineno or 0) - node.lineno < _SHORT else 1)
        limit >>= len(self.by_call) // _HALVING
        # The closures that a decorator makes share one node.
        return not self.counts[node] or (self.counts[function] < limit and self.counts[node] < 8 * limit)


@dataclass(slots=True)
class Situation:
    """What holds for the code being read and for all that it calls. An imported module starts afresh."""

    summaries: Summaries
    depth: int = 0  # Calls that were open when this situation began.
    importing: bool = False
    walks: tuple[Walk, ...] = ()
    step: Step | None = None
    jobs: Thing | None = None  # The `joblib.parallel_config` that is open.
    looping: int = 0
    script: SourceFile | None = None  # The entry point's file.
    unrolling: bool = False  # Settings are being copied key by key, which has taken so many `steps`.
    steps: int = 0
    thread: object = None
    dataset: Value = UNKNOWN  # The dataset of the DataLoader worker that is being read.
    networks: list[Instance] = field(default_factory=list)  # The `torch.nn.Module` objects made so far.
    gate: Gate | None = None
    fallback: str = ""  # The open test of a seed or generator that could not be decided.


class Machine:
    frame: Frame

    def __init__(self, modules: Modules, tables: Tables) -> None:
        self.modules = modules
        self.tables = tables
        modules.searches |= tables.vintage.searches
        self.heap = Heap()
        self.out: Effects = []
        self.now = Situation(Summaries(1))
        self.at_import = Summaries(_CONTEXTS_AT_IMPORT)
        self.latest: dict[ast.AST, Read] = {}
        self.by_shape: dict[tuple[ast.AST, object], Read] = {}  # See `budget`.
        self.extra_reads: Counter[ast.AST] = Counter()
        self.reads = 0
        self.open_imports = 0
        self.loaded: dict[Path, Module] = {}
        self.active: list[object] = []
        self.recursive: set[Function] = set()
        self.using: set[Value] = set()
        self.tested: tuple[Site, Const] | None = None
        self.reached: set[ast.AST] = set()
        self.escaped: set[object] = set()  # Functions and method names that code we cannot read may call.
        self.operands: dict[ast.AST, set[str]] = {}  # See `ops.note_operand`.
        self.functions: dict[ast.AST, Function] = {}
        self.methods: dict[str, dict[ast.AST, Function]] = {}  # By name.
        self.mentions_draws: dict[ast.AST, bool] = {}
        self.classes: dict[ast.AST, tuple[Class, Site]] = {}
        self.tasks: dict[ast.AST, Function] = {}
        self.alike: dict[ast.AST, list[Site]] = {}  # For a setting, the same in other files that a run may be given.
        self.flags = Instance(Class())  # absl's FLAGS
        self._refs: dict[str, Ref] = {}

    def site(self, node: Located) -> Site:
        return tuple.__new__(Site, (self.frame.scope.file, node))  # Twice as fast as the constructor.

    def ref(self, name: str) -> Ref:
        ref = self._refs.get(name)
        if ref is None:
            ref = self._refs[name] = Ref(self.tables.canonical(name))
        return ref

    def has_read_enough_of(self, function: Function) -> bool:
        """In a large project, entry points share the summaries of the deeper functions that they have in common.

        That loses the numbers and text that differ between entry points.
        """
        own = _OWN_READS * _LARGE // max(self.reads, 1)
        is_deep = len(self.active) - self.now.depth > 2 and len(self.now.summaries.by_call) > own
        return self.reads > _LARGE and is_deep and function.node in self.latest

    def emit(self, effect: Effect) -> None:
        self.out.append(effect)

    def doubt(self, site: Site, reason: Reason, subject: str = "", *, seeds: tuple[Stream, ...] | bool = False) -> None:
        """Record what could not be seen. The user is told of it where a result depends on it."""
        if seeds or self.now.summaries.leads is None:
            self.out.append(Doubt(site, reason, subject, seeds))

    def expose(self, disorder: Disorder | None, site: Site) -> None:
        if disorder is not None:
            self.out.append(Exposed(disorder, site))

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """Collect effects in a block, which is dropped if it stays empty."""
        outer, self.out = self.out, block.body
        try:
            yield
        finally:
            self.out = outer
        if block.body:
            outer.append(block)

    @contextmanager
    def repeatedly(self) -> Iterator[Loop]:
        loop, now = Loop([]), self.now
        now.looping += 1
        try:
            with self.inside(loop):
                yield loop
        finally:
            now.looping -= 1

    @contextmanager
    def unrolled(self, is_on: bool = True) -> Iterator[None]:
        now = self.now
        saved, now.unrolling = now.unrolling, is_on
        try:
            yield
        finally:
            now.unrolling = saved

    def try_arm(self, arm: Arm, action: Callable[[], T]) -> tuple[T, Writes]:
        outer, self.out = self.out, arm.body
        try:
            return self.heap.trial(action)
        finally:
            self.out = outer

    def either(self, actions: Sequence[Callable[[], Value]], *, lenient: bool = True, test: str = "") -> Value:
        """One of the actions happens: with a `test`, the first if that holds and otherwise the second."""
        arms = [Arm([], test), Arm([], f"not {test}")] if test else [Arm() for _ in actions]
        trials = [self.try_arm(arm, action) for arm, action in zip(arms, actions, strict=True)]
        self.heap.merge([writes for _, writes in trials])
        if any(arm.body for arm in arms):
            self.emit(Branch(arms, lenient))
        return join(result for result, _ in trials)

    def for_each(self, value: Value, action: Callable[[Value], Value]) -> Value:
        """Apply an action to whichever option the value is."""
        options = spread(value)
        if len(options) == 1:
            return action(options[0])
        return self.either([partial(action, option) for option in options]) if options else UNKNOWN
