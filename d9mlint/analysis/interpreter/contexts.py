"""Context managers, in a `with` statement or as decorators."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from d9mlint.analysis.effects import Call, Effects, Import, Join, Mark, Scoped, children
from d9mlint.analysis.interpreter import calls, library, usage
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.values import UNKNOWN, Arguments, Instance, Items, Thing, Value, spread
from d9mlint.source.files import Site


@contextmanager
def entered(vm: Machine, manager: Value, site: Site) -> Iterator[Value]:
    # `no_grad() if evaluating else nullcontext()` counts as the scope, which only silences.
    scopes = [(o, scope) for o in spread(manager) if type(o) is Thing and (scope := library.scope_of(o))]
    if scopes:
        thing, scope = scopes[0]
        block = Scoped([], scope)
        with vm.inside(block):
            usage.use(vm, thing, site)
            yield thing
            if _yields(block.body):  # The caller's block runs while this one is still open.
                block.scope = ""
    elif type(manager) is Instance and manager.cls.find("__enter__"):
        yield calls.call_method(vm, manager, "__enter__", Arguments(), site)
    elif type(manager) is Items and manager.from_manager:
        call = manager.deferred
        body = call.body if isinstance(call, Call) else []
        cut = next((index + 1 for index, effect in enumerate(body) if _yields([effect])), len(body))
        before, after = (
            [replace(call, body=part)] if isinstance(call, Call) else [] for part in (body[:cut], body[cut:])
        )
        vm.out += before
        yield manager.item
        vm.out += after if cut < len(body) else []
    elif type(manager) is Thing and manager.type == "joblib.parallel_config":
        outer, vm.now.jobs = vm.now.jobs, manager
        try:
            yield manager
        finally:
            vm.now.jobs = outer
    else:
        yield manager if spread(manager) else UNKNOWN
        if type(manager) is Thing and manager.type.startswith(("concurrent.", "multiprocessing.")):
            vm.emit(Join())


def _yields(effects: Effects) -> bool:
    """Whether a context manager hands over to its caller in these effects, and not in a function that they call."""
    return any(
        (type(effect) is Mark and effect.name == "yield")
        or (not isinstance(effect, Call | Import) and any(map(_yields, children(effect))))
        for effect in effects
    )
