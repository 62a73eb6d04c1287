"""Objects that derive many streams from one seed: `d9m.Seeder`, NVIDIA's, and pipelines of transforms."""

from collections.abc import Iterator

from d9mlint.analysis.effects import Seed
from d9mlint.analysis.interpreter import calls, library, usage
from d9mlint.analysis.models.registry import ON_USE, Invocation, model
from d9mlint.analysis.values import (
    INT,
    NONE,
    UNKNOWN,
    Arguments,
    Function,
    Instance,
    Items,
    Method,
    Partial,
    Thing,
    Union,
    Value,
    spread,
)
from d9mlint.tables.schema import Stream

_REGISTERED = "<registered>"


@model("register-generator")
def _register(call: Invocation) -> Value:
    assert call.bound is not None
    target = call.get(call.bound.row.positional[0])
    if type(call.receiver) is Thing:
        call.vm.heap.add(call.receiver, _REGISTERED, target)
    if isinstance(target, Function | Method | Partial):
        calls.call(call.vm, target, Arguments([INT]), call.site)
    else:
        _seed_held(call, target)
    return target


@model("seed-worker")
def _seed_worker(call: Invocation) -> Value:
    registered = call.receiver.slots.get(_REGISTERED, NONE) if type(call.receiver) is Thing else NONE
    _seed_held(call, call.vm.now.dataset, registered)
    return NONE


@model("pipeline", into=ON_USE)
def _pipeline(call: Invocation) -> Value:
    """It gives its own generator to its steps, and so draws only if one of them is random."""
    assert type(call.receiver) is Thing
    steps = call.get("transforms")
    if any(_streams_in((steps,))):
        library.draw_from(call.vm, call.receiver, call.site)
    for step in spread(steps.item) if type(steps) is Items else ():
        if type(step) is Instance:  # The project's own may draw from a global stream.
            usage.use(call.vm, step, call.site)
    return UNKNOWN


def _seed_held(call: Invocation, *holders: Value) -> None:
    assert call.bound is not None
    if streams := tuple(dict.fromkeys(_streams_in(holders))):
        call.vm.emit(Seed(call.site, call.name, call.bound.row, False, streams, UNKNOWN))


def _streams_in(holders: tuple[Value, ...]) -> Iterator[Stream]:
    """The streams of the generator objects that these values are, or hold at any depth."""
    pending, seen = list(holders), set()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is Union:
            pending += value.options
        elif type(value) is Items:
            pending += [*(value.literal or ()), *value.slots.values()]
        elif type(value) is Instance:
            pending += value.slots.values()
        elif type(value) is Method:
            pending.append(value.receiver)
        elif type(value) is Partial:
            pending += [value.callee, *value.arguments.values()]
        elif type(value) is Thing:
            if value.stream and not value.stream.name:
                yield value.stream
            pending += [*value.arguments.values(), *value.slots.values()]
