"""The effects of one row of a table, for one call."""

from d9mlint.analysis.conditions import Bound, Verdict
from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.effects import Doubt, Draw, Mark, Op, Reorder, Seed, Switch
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.models import workers
from d9mlint.analysis.names import SEED
from d9mlint.analysis.values import (
    ABSENT,
    INT,
    UNKNOWN,
    Arguments,
    Const,
    Data,
    Entropy,
    Ref,
    Thing,
    Value,
    is_none,
    kind_of,
    spread,
)
from d9mlint.source.files import Site
from d9mlint.tables.schema import Stream


def apply(vm: Machine, bound: Bound, verdict: Verdict, name: str, subject: Value | None, site: Site) -> list[Value]:
    """Emit one row's effects. Returns the arguments that it has dealt with."""
    if verdict is Verdict.NEVER:
        return []
    row = bound.row
    where = (site, name, row, bound.arguments.node is site.node)
    unread = bound.unread() if verdict is Verdict.UNKNOWN and vm.now.summaries.leads is None else []
    if unread and (row.draws or row.op) and not row.generator:
        verdict = _despite(vm, bound, unread, name, site)
    if row.workers and verdict is Verdict.UNKNOWN and not bound.arguments.open:
        verdict = Verdict.SOMETIMES  # Nobody passes a number of workers that is always one.
    literals = {key: v.site for key in row.mend if type(v := bound.get(key)) is Const and v.site}
    if row.generator and type(subject) is Thing:
        _make_generator(vm, bound, verdict, subject)
    if row.stream and type(subject) is Thing and verdict is Verdict.ALWAYS:
        subject.stream = vm.tables.streams[row.stream]
    if row.seeds:
        _seed(vm, bound, verdict, _streams(vm, row.seeds, subject), name, site)
    if row.sets and (not unread or any(map(bound.is_spelled, unread))):  # Unknown `**kwargs` are no sign of a switch.
        is_option = any(type(v) is Const and v.option for v in bound.deciding())
        for switch, position in row.sets.items():
            known = position if verdict is Verdict.ALWAYS and not is_option else "unknown"
            vm.emit(Switch(*where, literals, switch, known, bool(unread)))
    for mark in row.marks:
        if verdict.possible or mark in ("gpu", "loads-weights", "tracks-data"):
            vm.emit(Mark(mark, site, row.library.framework, row))
    if not verdict.possible:
        return []
    if row.draws:
        _draw(vm, bound, name, subject, site)
    if row.op and not (type(subject) is Thing and subject.is_equivalent):
        first = bound.receiver if name.startswith("?.") else bound.arguments.get(0, "input")
        is_data = [kind_of(value or UNKNOWN) in ("batch", "indices") for value in (first, bound.arguments.get(1))]
        vm.emit(Op(*where, subject.written if type(subject) is Thing else None, [*is_data, False].index(False)))
    if row.reorders:
        vm.emit(Reorder(*where, literals))
    sent = [bound.get(parameter) for parameter in row.sends]
    for value in sent:
        workers.send(vm, value, row.workers, site)
    return [*sent, *map(bound.get, row.reseeds), *filter(None, [bound.seed()])]


def _despite(vm: Machine, bound: Bound, unread: list[str], name: str, site: Site) -> Verdict:
    """A draw or op that hangs on unread options counts if their defaults give it, and is otherwise in doubt."""
    if bound.likely_verdict().possible:
        return Verdict.SOMETIMES
    if spelled := next(filter(bound.is_spelled, unread), None):
        callee = name.removesuffix(".__call__").rpartition(".")[2]
        vm.emit(Doubt(site, Reason.OPTION, f"{callee}({spelled}=)", row=bound.row))
    return Verdict.UNKNOWN


def _streams(vm: Machine, names: list[str], subject: Value | None) -> tuple[Stream, ...]:
    own = subject.stream if type(subject) is Thing else None
    return tuple(filter(None, (own if name == "self" else vm.tables.streams[name] for name in names)))


def _seed(vm: Machine, bound: Bound, verdict: Verdict, streams: tuple[Stream, ...], name: str, site: Site) -> None:
    row = bound.row
    source = Data("int", None, Entropy(site)) if row.entropy else bound.seed() if row.seed else UNKNOWN
    if source is None and row.seed[0] in row.defaults and not is_none(default := bound.get(row.seed[0])):
        source = default
    if not streams:
        return
    if verdict is not Verdict.ALWAYS or (vm.now.fallback and (source is None or row.entropy)):
        vm.doubt(site, Reason.SEED, seeds=streams)
    else:
        vm.emit(Seed(site, name, row, bound.arguments.node is site.node, streams, source, gate=vm.now.gate))


def _make_generator(vm: Machine, bound: Bound, verdict: Verdict, thing: Thing, attribute: str = "") -> None:
    row, source = bound.row, bound.seed()
    if type(source) is Thing and source.stream:
        thing.stream = source.stream
        return
    thing.stream = Stream()
    if source is None and row.generator == "fixed":
        source = INT
    elif not verdict.possible or (source is None and vm.now.fallback):
        is_given = source is not None and not is_none(source)
        source = INT if is_given or not (vm.now.fallback or bound.unread()) else UNKNOWN
    direct = bound.arguments.node is thing.site.node
    vm.emit(Seed(thing.site, thing.name, row, direct, (thing.stream,), source, True, vm.now.gate, attribute))
    parts = {"self": thing}
    for name, type_name in row.attributes.items():
        if type_name not in parts:
            part = parts[type_name] = Thing(type_name, thing.site)
            part.rows = vm.tables.rows(type_name)
            for part_row in part.rows:
                _make_generator(vm, Bound(part_row, Arguments(), None), verdict, part, name)
        thing.slots[name] = parts[type_name]


def _draw(vm: Machine, bound: Bound, name: str, subject: Value | None, site: Site) -> None:
    row = bound.row
    where = (site, name, row, bound.arguments.node is site.node)
    streams = _streams(vm, [row.draws], subject)
    source = None if row.generator or row.seeds else bound.seed()
    choices = [option for option in spread(source) if option is not ABSENT and not is_none(option)] if source else []
    if choices:
        streams = tuple(option.stream for option in choices if type(option) is Thing and option.stream)
        if not streams and not any(type(option) is Ref for option in choices):
            own = Stream()
            vm.out += [Seed(*where, (own,), source, True, vm.now.gate), Draw(*where, own, vm.now.gate, is_last=True)]
    if SEED.search(vm.now.fallback):
        return  # As in `if seed is None: seed = randint(...)`, where we cannot tell whether a seed was given.
    vm.out += [Draw(*where, stream, vm.now.gate) for stream in streams]
