"""What is seeded where: one walk over an entry point's effects, with the state of each stream and switch."""

from __future__ import annotations

import ast
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from d9mlint.analysis.effects import (
    Block,
    Branch,
    Call,
    Doubt,
    Draw,
    Effect,
    Effects,
    Forward,
    Gate,
    Import,
    Join,
    Loop,
    Mark,
    Misuse,
    Scoped,
    Seed,
    Spawn,
    Switch,
    children,
)
from d9mlint.analysis.values import Entropy, Items, Value, is_none, taint_of
from d9mlint.tables.index import Tables
from d9mlint.tables.schema import Stream

E = TypeVar("E", bound=Effect, covariant=True)

SEEDED, UNSEEDED, PARTIAL, ENTROPY, UNKNOWN, DERIVED = "seeded", "unseeded", "partial", "entropy", "unknown", "derived"
GATE = "gate"
SUBSTITUTE = "d9m.substitute"
GUARD_SEED = "d9m.seed"  # It is on where a guard has a fixed seed to stand in for entropy.
PROCESSES = ("process", "rank", "pool")
_MOST_VISITS = 12  # Of one summary. Call graphs share subtrees, so a full walk can take exponential time.
_MOST_VISITS_IN_LIBRARY = 2
_MOST_IMPORTS = 4  # Of one module, on paths that exclude each other.
_WORST_FIRST = {"torch.benchmark": ("on", UNKNOWN, "off", ""), "torch.threads": ("on", "", UNKNOWN, "off")}
_MODE_WORST_FIRST = ("off", "", "warn", UNKNOWN, "on")


@dataclass(eq=False)
class Worker:
    spawn: Spawn
    parent: Context
    many: bool
    is_awaited: bool = False  # Its starter reads from a queue, so one started in a loop ends before the next.

    @property
    def is_one_of_several(self) -> bool:
        """Others run the same code, at the same time or in turn."""
        return self.many or self.parent.loops > 0


class Context(NamedTuple):
    stack: tuple[Call | Import, ...] = ()
    loops: int = 0
    arms: tuple[tuple[int, int], ...] = ()  # Each branch on the way here, and the arm taken.
    conditions: frozenset[str] = frozenset()
    scopes: frozenset[str] = frozenset()
    worker: Worker | None = None

    def workers(self) -> Iterator[Worker]:
        """The innermost first."""
        worker = self.worker
        while worker is not None:
            yield worker
            worker = worker.parent.worker

    @property
    def process(self) -> Worker | None:
        return self.worker and next((worker for worker in self.workers() if worker.spawn.kind in PROCESSES), None)

    def implies(self, other: Context) -> bool:
        """Whether coming here means taking every branch that leads to the other."""
        return self.arms[: len(other.arms)] == other.arms

    def excludes(self, other: Context) -> bool:
        """Branches nest, so two ways part at one of them or not at all."""
        size = min(len(self.arms), len(other.arms))
        fork = bisect(range(size), False, key=lambda depth: self.arms[depth] != other.arms[depth])
        return fork < size and self.arms[fork][0] == other.arms[fork][0]


class Status(NamedTuple):
    """A stream's or a switch's state, the visit that caused it, and the conditions under which a stream is seeded.

    `doubt` is what made it unknown: a `Doubt`, a call that was not walked, or a seed behind an undecided test.
    """

    kind: str
    cause: Visit[Any] | None = None
    conditions: frozenset[str] = frozenset()
    doubt: Visit[Any] | None = None


_NOT_KNOWN = Status(UNKNOWN)
State = dict[Stream | str, Status]  # Never changed in place, so that a visit can keep the one that it saw.


@dataclass(eq=False, slots=True)
class Visit(Generic[E]):
    effect: E
    context: Context
    state: State
    index: int
    beside: tuple[Worker, ...] = ()  # The workers that are running meanwhile.
    stream: Stream | None = None  # For a draw, the stream that decides it, and that stream's status.
    status: Status = _NOT_KNOWN
    is_derived: bool = False  # A DataLoader gave this worker a stream of its own, seeded from `stream`.


@dataclass
class Trace:
    visits: dict[type[Effect], list[Visit[Any]]] = field(default_factory=dict)
    counts: Counter[ast.AST] = field(default_factory=Counter)  # Two or more stands for "repeatedly".
    workers: list[Worker] = field(default_factory=list)
    tracked: dict[ast.AST, bool] = field(default_factory=dict)  # For each layer that runs: ever outside `no_grad`?
    _marks: dict[str, list[Visit[Mark]]] = field(default_factory=dict)
    _by_process: dict[tuple[str, Worker | None], list[Visit[Mark]]] = field(default_factory=dict)

    def of(self, kind: type[E]) -> list[Visit[E]]:
        return self.visits.get(kind, [])

    def marks(self, name: str) -> list[Visit[Mark]]:
        return self._marks.get(name, [])

    def marks_after(self, name: str, visit: Visit[Any], most: int) -> list[Visit[Mark]]:
        marks = self.marks(name)
        start = bisect(marks, visit.index, key=lambda mark: mark.index)
        return marks[start : start + most]

    def next_in_process(self, name: str, visit: Visit[Any]) -> Visit[Mark] | None:
        marks = self._by_process.get((name, visit.context.process), [])
        start = bisect(marks, visit.index, key=lambda mark: mark.index)
        return marks[start] if start < len(marks) else None

    def add(self, visit: Visit[Any]) -> None:
        self.visits.setdefault(type(visit.effect), []).append(visit)
        if type(visit.effect) is Mark:
            self._marks.setdefault(visit.effect.name, []).append(visit)
            self._by_process.setdefault((visit.effect.name, visit.context.process), []).append(visit)


def entropy_in(source: Value) -> Entropy | None:
    taint = taint_of(source.item if type(source) is Items else source)
    return taint if type(taint) is Entropy else None


def is_fixed(seed: Seed) -> bool:
    """Whether a seed is passed, and is neither None nor entropy."""
    return seed.source is not None and not is_none(seed.source) and not entropy_in(seed.source)


def trace(effects: Effects, tables: Tables, *, is_program: bool) -> Trace:
    """In a library, as against a program, the caller may have seeded any global stream."""
    walker = _Walker(tables, Status(UNSEEDED if is_program else UNKNOWN))
    walker.walk(effects, Context(), {})
    return walker.trace


class _Walker:
    def __init__(self, tables: Tables, initial: Status) -> None:
        self.trace = Trace()
        self._globals = [stream for stream in tables.streams.values() if stream.same_as is None]
        self._initial = initial
        self._index = 0
        self._walks: Counter[object] = Counter()
        self._lapsed: tuple[State | None, frozenset[Stream]] = None, frozenset()
        self._seeded_by: dict[int, set[Stream]] = {}
        self._imports: dict[object, list[Context]] = {}
        self._saved: dict[object, Status] = {}
        self._running: tuple[Worker, ...] = ()

    def walk(self, effects: Effects, context: Context, state: State) -> State:
        for effect in effects:
            if isinstance(effect, Block):
                state = self._block(effect, context, state)
            elif type(effect) is Branch:
                state = self._branch(effect, context, state)
            elif type(effect) is Forward:
                tracked, layer = self.trace.tracked, effect.site.node
                tracked[layer] = tracked.get(layer) or "no-grad" not in context.scopes
            elif type(effect) is Join:
                self._running = ()
            elif type(effect) is Doubt:
                anything: tuple[Stream | str, ...] = (*self._globals, "torch.mode", "tensorflow.mode", "jax.mode")
                visit = self._visit(effect, context, state)
                state = self._doubt(state, anything if effect.seeds is True else effect.seeds or (), visit)
            else:
                state = self._leaf(self._visit(effect, context, state))
        return state

    def _status(self, state: State, key: Stream | str) -> Status:
        if isinstance(key, str):
            return state.get(key, Status("" if self._initial.kind == UNSEEDED or key == SUBSTITUTE else UNKNOWN))
        return state.get(key, self._initial if key.name else Status(UNKNOWN))

    def _visit(self, effect: Effect, context: Context, state: State) -> Visit[Effect]:
        self._index += 1
        visit = Visit(effect, context, state, self._index, self._running)
        self.trace.add(visit)
        return visit

    def _count(self, node: ast.AST, context: Context) -> None:
        self.trace.counts[node] += 2 if context.loops or context.worker else 1

    def _doubt(self, state: State, keys: Iterable[Stream | str], cause: Visit[Any]) -> State:
        unknown = Status(UNKNOWN, doubt=cause)
        changes = {key: unknown for key in keys if self._status(state, key).kind not in (SEEDED, UNKNOWN, "on")}
        return state | changes if changes else state

    def _leaf(self, visit: Visit[Effect]) -> State:
        effect, context, state = visit.effect, visit.context, visit.state
        if type(effect) is Draw:
            visit.stream = effect.stream.base
            visit.status = self._status(state, visit.stream)
            cause = visit.status.cause
            if not (cause and cause.index == visit.index - 1 and cause.effect.site == effect.site):
                self._count(effect.site.node, context)  # A call that makes a generator and draws from it counts once.
            if effect.row.purpose == "state":
                self._saved[effect] = visit.status
            if visit.status.kind == DERIVED:
                loader = next(worker for worker in context.workers() if worker.spawn.kind == "loader")
                visit.stream = loader.spawn.parent_stream
                visit.status, visit.is_derived = state["loader"], True
            if visit.status.kind == PARTIAL and visit.status.conditions & context.conditions:
                visit.status = visit.status._replace(kind=SEEDED)
            if effect.is_last:
                return {key: status for key, status in state.items() if key is not effect.stream}
        elif type(effect) is Seed:
            if not effect.attribute:
                self._count(effect.site.node, context)
            source = effect.source
            if source and (saved := self._saved.get(taint_of(source))):
                return state | {stream.base: saved for stream in effect.streams}
            kind = SEEDED if is_fixed(effect) else ENTROPY
            if effect.name in ("d9m.enable", "d9m.guard"):
                state = state | {GUARD_SEED: Status("on" if kind == SEEDED else "off", visit)}
            return state | {stream.base: Status(kind, visit) for stream in effect.streams}
        elif type(effect) is Switch:
            return state | {effect.switch: Status(effect.position, visit)}
        elif type(effect) is Mark and effect.name == "reads-queue":
            for worker in self._running:
                worker.is_awaited = True
        elif type(effect) is Misuse:
            self._count(effect.site.node, context)
        elif type(effect) is Gate:
            self._count(effect.site.node, context)
            return state | {GATE: Status(GATE, visit)} if effect.skips_seeding else state
        return state

    def _block(self, block: Block, context: Context, state: State) -> State:
        if type(block) is Import:
            earlier = self._imports.setdefault((id(block.body), context.process), [])
            if len(earlier) >= _MOST_IMPORTS or any(map(context.implies, earlier)):
                return state
            earlier.append(context)
            inner = context._replace(stack=(*context.stack, block), loops=0, scopes=context.scopes - {"no-grad"})
            return self.walk(block.body, inner, state)
        if type(block) is Call:
            visit = self._visit(block, context, state)
            recurs = block.body and type(first := block.body[0]) is Loop and first.is_recursion
            self._count(block.function.node, context._replace(loops=1) if recurs else context)
            key = (id(block.body), "no-grad" in context.scopes)
            self._walks[key] += 1
            if self._is_spent(key, state):
                return self._doubt(state, self._seeded(block.body), visit)
            return self.walk(block.body, Context((*context.stack, block), *context[1:]), state)
        if type(block) is Loop:
            before, start, drawn = self._running, self._index, len(self.trace.of(Draw))
            state = self.walk(block.body, context._replace(loops=context.loops + 1), state)
            self._come_round(start, drawn, context, state)
            for worker in self._running:
                worker.many |= worker not in before and worker.spawn.kind != "prefetch" and not worker.is_awaited
            self._running = tuple(w for w in self._running if w in before or w.spawn.kind != "prefetch")
            return state
        if type(block) is Spawn:
            return self._spawn(block, context, state)
        assert type(block) is Scoped
        if block.scope == "task":
            state = {key: status for key, status in state.items() if key not in self._globals}
        after = self.walk(block.body, context._replace(scopes=context.scopes | {block.scope}), state)
        if block.scope == "guard":
            # On exit the guard puts back the switches, and the streams that it seeded.
            restored = [key for key, status in after.items() if key in _SWITCHES or _is_guards(status)]
            return after | {key: self._status(state, key) for key in restored}
        if block.scope == "detached":
            self._running = ()
            return state
        return after

    def _come_round(self, start: int, drawn: int, context: Context, state: State) -> None:
        """Entropy that one pass leaves in a global stream reaches the draws of the next that rely on an older seed."""
        for stream in self._globals:
            left = state.get(stream)
            if left and left.kind == ENTROPY and left.cause and left.cause.index > start:
                for draw in self.trace.of(Draw)[drawn:]:
                    seed = draw.status.cause if draw.stream is stream and draw.status.kind == SEEDED else None
                    if seed and seed.index <= start and draw.context.process is context.process:
                        draw.status = left

    def _is_spent(self, key: tuple[int, bool], state: State) -> bool:
        """A program's summary is walked once more for each new set of global streams that are not seeded.

        Of a call whose summary is spent, only the seeds count.
        """
        if self._initial.kind != UNSEEDED:
            return self._walks[key] > _MOST_VISITS_IN_LIBRARY
        if self._walks[key] <= _MOST_VISITS:
            return False
        if self._lapsed[0] is not state:
            lapsed = (stream for stream in self._globals if self._status(state, stream).kind not in (SEEDED, UNKNOWN))
            self._lapsed = state, frozenset(lapsed)
        self._walks[key, self._lapsed[1]] += 1
        return self._walks[key, self._lapsed[1]] > 1

    def _seeded(self, body: Effects) -> set[Stream]:
        """The streams that a summary seeds, other than those that it makes."""
        found = self._seeded_by.get(id(body))
        if found is None:
            found = self._seeded_by[id(body)] = set()
            for effect in body:
                if type(effect) is Seed and not effect.made:
                    found.update(stream.base for stream in effect.streams)
                found.update(*map(self._seeded, children(effect)))
        return found

    def _spawn(self, spawn: Spawn, context: Context, state: State) -> State:
        worker = Worker(spawn, context, spawn.many)
        self.trace.workers.append(worker)
        inner, outer = state, self._running
        if spawn.kind == "loader":
            parent = self._status(state, spawn.parent_stream) if spawn.parent_stream else Status(UNKNOWN)
            inner = state | dict.fromkeys(spawn.derived, Status(DERIVED)) | {"loader": parent}
        elif spawn.kind in PROCESSES and (spawn.fresh or self.trace.marks("fresh-processes")):
            # The child runs the imports again, but not the `__main__` block.
            inner = {
                k: s for k, s in state.items() if not (s.cause and "main" in s.cause.context.scopes) or _is_object(k)
            }
        elif spawn.kind in PROCESSES:
            inner = {
                key: status for key, status in state.items() if getattr(key, "name", "") != "random"
            }  # Fork reseeds it.
        is_shared = spawn.kind in ("thread", "prefetch", "map")
        self._running = outer if is_shared else ()
        after = self.walk(spawn.body, context._replace(worker=worker), inner)
        self._running = outer if spawn.kind in ("loader", "map") else (*outer, worker)
        return after if is_shared else state

    def _branch(self, branch: Branch, context: Context, state: State) -> State:
        self._index += 1
        number, running, results = self._index, self._running, []
        for position, arm in enumerate(branch.arms):
            after = state
            if arm.body:
                conditions = context.conditions | {arm.condition} if arm.condition else context.conditions
                arms = (*context.arms, (number, position))
                inner = Context(context.stack, context.loops, arms, conditions, context.scopes, context.worker)
                started, self._running = self._running, running
                after = self.walk(arm.body, inner, state)
                self._running = tuple(dict.fromkeys((*started, *self._running))) if position else self._running
            if not arm.ends:
                results.append((arm.condition, after))
        if all(after is state for _, after in results):
            return state
        changed = {
            key for _, after in results if after is not state for key in after if after[key] is not state.get(key)
        }
        # An arm that turns a deterministic mode on is the author's switch, whatever its test looks like.
        lenient = branch.lenient or any(
            after.get(k, _OFF).kind == "on" for _, after in results for k in changed & _MODES
        )
        joined = dict(state)
        for key in changed:
            if _is_object(key) or (key not in self._globals and key not in _SWITCHES):
                found = [(condition, after[key]) for condition, after in results if key in after]
            else:
                found = [(condition, self._status(after, key)) for condition, after in results]
            if isinstance(key, str):
                joined[key] = _join_switch(key, found, branch.lenient if key == GUARD_SEED else lenient)
            else:
                joined[key] = _join(found, branch.lenient)
        return joined


_OFF = Status("off")
_MODES = {"torch.mode", "torch.cudnn", "tensorflow.mode", "jax.mode", SUBSTITUTE}
_SWITCHES = {*_MODES, *_WORST_FIRST, GUARD_SEED}


def _is_guards(status: Status) -> bool:
    effect = status.cause.effect if status.cause else None
    return isinstance(effect, Seed) and effect.row.scope == "guard"


def _is_object(key: Stream | str) -> bool:
    return isinstance(key, Stream) and not key.name


def _join(found: list[tuple[str, Status]], lenient: bool) -> Status:
    by_kind: dict[str, Status] = {status.kind: status for _, status in reversed(found)}
    if len(by_kind) == 1:
        return found[0][1]
    if UNKNOWN in by_kind or DERIVED in by_kind:
        return by_kind.get(UNKNOWN, _NOT_KNOWN)
    if lenient and SEEDED in by_kind:
        condition = next(condition for condition, status in found if status.kind == SEEDED)
        return Status(UNKNOWN, None, frozenset([condition]), by_kind[SEEDED].cause)
    if ENTROPY in by_kind:
        return by_kind[ENTROPY]
    conditions = {condition for condition, status in found if condition and status.kind == SEEDED}
    conditions.update(*(status.conditions for _, status in found))
    return Status(PARTIAL, (by_kind.get(SEEDED) or by_kind[PARTIAL]).cause, frozenset(conditions))


def _join_switch(key: str, found: list[tuple[str, Status]], lenient: bool) -> Status:
    if key not in _SWITCHES:
        return found[0][1]
    ranking = _WORST_FIRST.get(key, _MODE_WORST_FIRST)
    return sorted((status for _, status in found), key=lambda status: ranking.index(status.kind))[-1 if lenient else 0]
