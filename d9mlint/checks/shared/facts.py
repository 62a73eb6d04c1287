"""What the rules share: the draws that matter, and why each stream is unseeded where it is."""

import ast
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import dropwhile
from typing import Any, TypeVar, cast

from d9mlint.analysis.effects import Call, Draw, Gate, Misuse, Op, Seed
from d9mlint.analysis.flow import (
    ENTROPY,
    GATE,
    GUARD_SEED,
    PARTIAL,
    SEEDED,
    UNKNOWN,
    UNSEEDED,
    Status,
    Visit,
    Worker,
    entropy_in,
    is_fixed,
)
from d9mlint.analysis.names import SEED, dotted
from d9mlint.analysis.program import Program, Run
from d9mlint.analysis.values import Const, is_none, taint_of
from d9mlint.checks.finding import Finding, Fix
from d9mlint.checks.shared.benchmarks import is_probe, only_measures_time, outputs_of
from d9mlint.checks.shared.burden import assumed_draws
from d9mlint.checks.shared.phrases import called
from d9mlint.checks.shared.relevance import is_in_retry, is_incidental
from d9mlint.checks.shared.throwaway import is_throwaway
from d9mlint.checks.shared.weights import is_overwritten, tries_out_a_model
from d9mlint.source.files import Site, SourceFile
from d9mlint.tables.schema import Stream

A = TypeVar("A")
T = TypeVar("T", bound=Hashable)
V = TypeVar("V", bound=Visit[Any])
# The arm that `if self.training` takes, or the one that `if not training` leaves.
_WHILE_TRAINING = re.compile(r"^(?!not )(.* and )?(self\.)?training\b(?!.* or )|^not (.* or )?not (self\.)?training\b")


class Cause(Enum):
    NEVER = auto()
    SOME_PATHS = auto()
    LATE = auto()
    SKIPPED = auto()  # A test of the seed turned seeding off.
    MISTAKEN = auto()  # Another call or statement was meant to seed it.
    DRAWN_SEED = auto()  # The draw picks the seed itself.
    IN_PROCESS = auto()


@dataclass
class Gap:
    """The draws from one global stream that come, in one process of one run, while nothing has seeded it."""

    run: Run
    stream: Stream
    draws: list[Visit[Draw]]
    cause: Cause
    evidence: Visit[Any] | None

    @property
    def first(self) -> Visit[Draw]:
        return self.draws[0]

    @property
    def title(self) -> str:
        """The stream as the first draw knows it."""
        return (self.stream if self.first.is_derived else self.first.effect.stream).title

    @property
    def seeder(self) -> Stream:
        """The stream whose seed call suits the draws: Keras has one of its own for Python's `random`."""
        return next((d.effect.stream for d in self.draws if d.effect.stream.same_as is self.stream), self.stream)


class Facts:
    def __init__(self, program: Program, is_suppressed: Callable[[Site | SourceFile, str], bool]) -> None:
        self.is_suppressed = is_suppressed
        self.program = program
        self.runs = program.runs
        self.tables = program.tables
        self.settings = program.project.settings
        self.live_ops: dict[Run, list[Visit[Op]]] = {}
        self.enabling: dict[tuple[Run, Worker | None], Fix | None] = {}
        self._answers: dict[tuple[object, Hashable], object] = {}
        self._draws: dict[Run, list[Visit[Draw]]] = {}
        self._throwaway: dict[ast.AST, bool] = {}
        self._incidental: dict[object, bool] = {}

    def is_once(self, node: ast.AST) -> bool:
        return self.program.counts[node] <= 1

    def once(self, question: Callable[["Facts", T], A], subject: T) -> A:
        """Ask something that takes a search of the project, or recall the answer."""
        if (question, subject) not in self._answers:
            self._answers[question, subject] = question(self, subject)
        return cast(A, self._answers[question, subject])

    def files_of(self, run: Run) -> list[SourceFile]:
        """The entry point's file and all that it imports."""
        paths = self.program.files_of(run.entry) if run.entry else ()
        return list(filter(None, map(self.program.project.files.get, sorted(paths))))

    def files_with(self, run: Run, pattern: re.Pattern[str]) -> list[SourceFile]:
        """Those of them whose text matches. The others stay unread, so that an edit to one can keep the result."""
        paths = self.program.files_of(run.entry) if run.entry else ()
        return [file for file in self.program.modules.matching(pattern) if file.path in paths]

    def mentions(self, pattern: re.Pattern[str]) -> bool:
        """Whether the text of any file matches. For doubts that must take in code which is never traced."""
        return bool(self.program.modules.matching(pattern))

    def draws(self, run: Run) -> list[Visit[Draw]]:
        """The draws that count in this program. See also `matters`, which costs more."""
        if run not in self._draws:
            draws = [draw for draw in run.trace.of(Draw) if draw.stream and not _is_plain(draw) and counts(run, draw)]
            has_no_result = draws and tries_out_a_model(self.program, run)
            self._draws[run] = [] if has_no_result else draws
        return self._draws[run]

    def matters(self, draw: Visit[Draw]) -> bool:
        effect = draw.effect
        if not effect.direct or effect.row.at == "use" or effect.row.purpose:
            return True
        if effect.site.node not in self._throwaway:
            trains = effect.site.file in self._training_files
            self._throwaway[effect.site.node] = is_throwaway(effect.site, trains=trains) or is_in_retry(effect.site)
        return not (self._throwaway[effect.site.node] or self.is_incidental(draw))

    @cached_property
    def _training_files(self) -> set[SourceFile]:
        """The files that draw in a program which takes gradients, or for a caller that may."""
        runs = (run for run in self.runs if run.entry is None or run.trace.marks("gradient"))
        return {draw.effect.site.file for run in runs for draw in run.trace.of(Draw)}

    def is_incidental(self, draw: Visit[Draw]) -> bool:
        """Whether the draw makes an id, a scratch name or a pause, which must go on varying."""
        if draw.effect.row.at == "use" or draw.effect.row.purpose:  # The call's value is a loader or a layer.
            return False
        callers = tuple(frame.site for frame in draw.context.stack if isinstance(frame, Call))
        key = (draw.effect.site.node, callers[-3:])
        if key not in self._incidental:
            self._incidental[key] = is_incidental(draw.effect.site, callers)
        return self._incidental[key]

    def gaps(self, *causes: Cause) -> list[Gap]:
        return [gap for gap in self._gaps if gap.cause in causes]

    def as_reported(self, gap: Gap, rule: str) -> Gap | None:
        """A gap from its first draw that is not suppressed, if it has one."""
        draws = self.from_first_unsuppressed(gap.run, gap.draws, rule)
        return replace(gap, draws=draws) if draws else None

    def from_first_unsuppressed(self, run: Run, visits: list[V], rule: str) -> list[V]:
        """A comment covers its own line. Only an entry point's file is ignored for all that the program does."""
        if run.entry and self.is_suppressed(run.entry.file, rule):
            return []
        return list(dropwhile(lambda visit: self.is_suppressed(visit.effect.site, rule), visits))

    def standing_for(self, finding: Finding, visits: Sequence[Visit[Any]], rule: str) -> Finding:
        """A finding at the first of these visits answers for them all, but a baseline's entry for only one."""
        if self.settings.baseline is not None:
            first = called(visits[0].effect)
            for site, visit in {visit.effect.site: visit for visit in visits}.items():
                if site != finding.site and not self.is_suppressed(site, rule):
                    finding.others.append((site, finding.message.replace(first, called(visit.effect), 1)))
                    finding.related.update(place.site.file.path for place in (visit.effect, *visit.context.stack))
        return finding

    @cached_property
    def entropy_seeds(self) -> list[tuple[Run, Visit[Seed], Visit[Draw]]]:
        """Each seed call or generator that takes entropy and is then drawn from, with its first draw."""
        found = []
        for run in self.runs:
            seen = set()
            for draw in self.draws(run):
                seed = draw.status.cause
                if draw.status.kind == ENTROPY and seed and seed.effect not in seen and self.matters(draw):
                    if _is_guarded(seed, draw) or ("untimed" in draw.context.scopes and _is_seeded_later(run, draw)):
                        continue
                    seen.add(seed.effect)
                    found.append((run, seed, draw))
        return found

    @cached_property
    def _gaps(self) -> list[Gap]:
        gaps = []
        for run in self.runs:
            picks = {t: s for s in run.trace.of(Seed) if s.effect.source and (t := taint_of(s.effect.source))}
            groups: dict[tuple[Stream, object], list[Visit[Draw]]] = {}
            for draw in self.draws(run):
                if draw.stream and draw.stream.name and draw.status.kind in (UNSEEDED, PARTIAL) and self.matters(draw):
                    if "untimed" in draw.context.scopes and _is_seeded_later(run, draw):
                        continue
                    seed = picks.get(draw.effect)
                    if seed and self._is_picked_seed(draw, seed):
                        gaps.append(Gap(run, draw.stream, [draw], Cause.DRAWN_SEED, seed))
                    else:
                        process = draw.context.process
                        groups.setdefault((draw.stream, process and process.spawn.site), []).append(draw)
            for assumed in assumed_draws(self.program, run):
                process = assumed.context.process
                if (
                    assumed.stream
                    and (assumed.effect.row.library.framework or not groups)
                    and not only_measures_time(run)
                ):
                    groups.setdefault((assumed.stream, process and process.spawn.site), [assumed])
            gaps += [Gap(run, stream, draws, *_cause(run, stream, draws)) for (stream, _), draws in groups.items()]
        return gaps

    def _is_picked_seed(self, draw: Visit[Draw], seed: Visit[Seed]) -> bool:
        if not any(stream.name for stream in seed.effect.streams):
            if seed.effect.site.node in draw.effect.site.file.ancestors(draw.effect.site.node):
                return False  # An object takes its seed from a global stream, which is the one to seed.
        is_scalar = draw.effect.direct and seed_expression(draw.effect.site, seed.effect) is not None
        return not seed.effect.made and is_scalar and (self.is_once(draw.effect.site.node) or bool(draw.effect.gate))


def _is_plain(draw: Visit[Draw]) -> bool:
    """No rule has anything to say of a framework's draw that is seeded and alone, and there may be very many."""
    row, context = draw.effect.row, draw.context
    is_alone = not (context.worker or draw.beside or "xla" in context.scopes)
    return is_alone and draw.status.kind in (SEEDED, UNKNOWN) and bool(row.purpose or row.library.framework)


def counts(run: Run, draw: Visit[Draw]) -> bool:
    row, context = draw.effect.row, draw.context
    if row.purpose == "state" or context.scopes & {"ops-only", "assert"}:
        return False
    if is_probe(run, draw):
        return False
    if not (row.purpose or row.library.framework):
        return True
    trains = run.entry is None or any(not mark.context.excludes(context) for mark in run.trace.marks("gradient"))
    if (not trains or "no-grad" in context.scopes) and _is_for_training(draw):
        return False
    if is_overwritten(run, draw, trains=trains):
        return False
    # A script that exports, profiles or smoke-tests a model feeds it noise, and no value is its result.
    return trains or not (run.trace.marks("inspects") or outputs_of(run) == {"shape"})


def _is_for_training(draw: Visit[Draw]) -> bool:
    functions = (frame.function.name for frame in draw.context.stack if isinstance(frame, Call))
    if draw.effect.direct and draw.effect.name.startswith("torch.nn.functional.") and _is_always_on(draw.effect.site):
        return "training_step" in functions or any(map(_WHILE_TRAINING.search, draw.context.conditions))
    if draw.effect.row.purpose == "training" or "training_step" in functions:
        return True
    if draw.effect.row.at == "use":  # The object was made elsewhere.
        around = draw.effect.site.file.ancestors(draw.effect.site.node)
        return any(getattr(node, "name", "") == "train_dataloader" for node in around)
    return any(map(_WHILE_TRAINING.search, draw.context.conditions))


def _is_always_on(dropout: Site) -> bool:
    """A function does not know its model's mode, unless it is passed `training`."""
    call = dropout.node
    return isinstance(call, ast.Call) and len(call.args) < 3 and {k.arg for k in call.keywords} <= {"p", "inplace"}


def _cause(run: Run, stream: Stream, draws: list[Visit[Draw]]) -> tuple[Cause, Visit[Any] | None]:
    first = draws[0]
    if first.context.process:
        return Cause.IN_PROCESS, None
    gate = first.state.get(GATE)
    if gate and gate.cause and is_authors_default(gate.cause.effect):
        return Cause.SKIPPED, gate.cause
    if first.status.kind == PARTIAL:
        return Cause.SOME_PATHS, first.status.cause
    for misuse in run.trace.of(Misuse):
        row = misuse.effect.row
        if misuse.index < first.index and stream.name in (row.mistaken_for if row.generator else row.seeds):
            return Cause.MISTAKEN, misuse
    seeds = [
        seed
        for seed in run.trace.of(Seed)
        if not (seed.effect.made or _restores(seed.effect) or seed.context.excludes(first.context))
    ]
    for seed in seeds:
        if seed.index > first.index and is_fixed(seed.effect) and not seed.context.worker:
            if any(seeded.base is stream for seeded in seed.effect.streams):
                return Cause.LATE, seed
    wanted = {draw.effect.stream.name for draw in draws}
    for seed in reversed(seeds):
        if seed.index < first.index and seed.effect.source and wanted & set(seed.effect.row.mistaken_for):
            return Cause.MISTAKEN, seed
    return Cause.NEVER, None


def _is_guarded(seed: Visit[Seed], draw: Visit[Draw]) -> bool:
    """Whether a guard's seed stands in for a generator's entropy, which some take only at their first draw.

    In another process it may be a copy, or be kept between tasks.
    """
    source = seed.effect.source
    return (seed.effect.row.guarded and (source is None or is_none(source))) and all(
        visit.state.get(GUARD_SEED, Status("")).kind == "on"
        and all(worker.spawn.kind == "thread" for worker in visit.context.workers())
        for visit in (seed, draw)
    )


def _is_seeded_later(run: Run, draw: Visit[Draw]) -> bool:
    later = (seed.effect for seed in run.trace.of(Seed) if seed.index > draw.index and not seed.context.process)
    return not draw.context.process and any(stream.base is draw.stream for seed in later for stream in seed.streams)


def _restores(seed: Seed) -> bool:
    taint = taint_of(seed.source) if seed.source else None
    return type(taint) is Draw and taint.row.purpose == "state"


def gate_of(seed: Seed) -> Gate | None:
    """The test of a seed that led to entropy."""
    entropy = entropy_in(seed.source) if seed.source else None
    return entropy.gate if entropy else seed.gate


def is_authors_default(gate: Gate) -> bool:
    """False for `def f(seed=None)`, which leaves seeding to the caller and does not ask for entropy."""
    seed = gate.seed
    return seed.value is not None or bool(seed.option or (seed.site and not is_parameter_default(seed)))


def is_parameter_default(value: Const) -> bool:
    return value.site is not None and isinstance(value.site.parent, ast.arguments)


def seed_expression(origin: Site, seed: Seed) -> Site | None:
    """The whole expression that turns a varying value into a seed, if that is all the value is for."""
    node = origin.node
    assert isinstance(node, ast.expr)
    for parent in origin.file.ancestors(node):
        if parent is seed.site.node or (isinstance(parent, ast.keyword) and SEED.search(parent.arg or "")):
            return origin.at(node)
        if isinstance(parent, ast.keyword) and origin.file.parent(parent) is seed.site.node:
            return origin.at(node)
        if not isinstance(parent, ast.expr) or not _adds_nothing(parent, node):
            break
        node = parent
    statement = origin.at(node).statement
    if isinstance(statement.node, ast.Return):
        functions = (n for n in origin.file.ancestors(node) if isinstance(n, ast.FunctionDef))
        return origin.at(node) if SEED.search(getattr(next(functions, None), "name", "")) else None
    before = origin.file.text[origin.file.span(statement.node)[0] : origin.file.span(node)[0]]
    return origin.at(node) if SEED.search(before) else None


def _adds_nothing(parent: ast.expr, node: ast.expr) -> bool:
    """Whether an expression is made of the node, constants and conversions alone."""
    if isinstance(parent, ast.Attribute | ast.Subscript):
        return parent.value is node
    if isinstance(parent, ast.Call):
        converts = dotted(parent.func).rpartition(".")[2] in ("int", "round", "abs", "hash", "from_bytes", "unpack")
        return parent.func is node or converts
    if isinstance(parent, ast.BinOp):
        other = parent.right if parent.left is node else parent.left
        varying = {"time", "os", "int", "datetime", "np"}
        return all(name.id in varying for name in ast.walk(other) if isinstance(name, ast.Name))
    return False
