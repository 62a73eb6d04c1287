"""Context managers, in a `with` statement or as decorators."""

from collections.abc import Iterator
from contextlib import contextmanager

from d9mlint.analysis.effects import Join, Scoped
from d9mlint.analysis.interpreter import calls, library, sequences, usage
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
            if vm.frame.suspended:  # The caller's block runs while this one is still open.
                block.scope = ""
    elif type(manager) is Instance and manager.cls.find("__enter__"):
        yield calls.call_method(vm, manager, "__enter__", Arguments(), site)
    elif type(manager) is Items and manager.from_manager:
        yield sequences.iterate(vm, manager, site)[0]
    else:
        yield manager if spread(manager) else UNKNOWN
        if type(manager) is Thing and manager.type.startswith(("concurrent.", "multiprocessing.")):
            vm.emit(Join())
