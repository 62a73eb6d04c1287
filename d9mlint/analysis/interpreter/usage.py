"""What a library does with the objects that it is handed: it calls functions, runs hooks and draws from generators."""

import ast
from fnmatch import fnmatchcase
from functools import partial

from d9mlint.analysis.conditions import Bound, constructor_arguments
from d9mlint.analysis.effects import Forward, Scoped
from d9mlint.analysis.interpreter import budget, calls, library, row_effects, sequences
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.models import workers
from d9mlint.analysis.models.registry import ON_USE, Invocation
from d9mlint.analysis.names import SEED
from d9mlint.analysis.values import (
    BASE,
    ITEM,
    UNKNOWN,
    Arguments,
    Const,
    Data,
    Function,
    Instance,
    Items,
    Partial,
    Ref,
    Thing,
    Union,
    Value,
    Within,
    join,
    spread,
)
from d9mlint.source.files import Site

_PROTOCOLS = ("__call__", "__iter__", "__getitem__")
_MOST_NESTED = 40


def use(vm: Machine, value: Value, site: Site, *, objects: bool = True) -> None:
    """With `objects` false, only functions are taken to be run."""
    if type(value) is Ref and any(row.draws and not (row.at or row.purpose) for row in vm.tables.rows(value.name)):
        with vm.repeatedly():
            calls.call(vm, value, Arguments(), site)
    if not isinstance(value, Union | Items | Function | Partial | Within | Instance | Thing):
        return
    if value in vm.using or len(vm.using) > _MOST_NESTED:
        return
    vm.using.add(value)
    try:
        if type(value) is Union:
            for step in budget.steps(vm, value, partial(use, vm, site=site, objects=objects), site):
                step()
        elif type(value) is Items:
            if value.deferred:
                vm.emit(value.deferred)
            for part in (*(value.literal or ()), *value.slots.values()):
                use(vm, part, site, objects=objects)
        elif isinstance(value, Function | Partial | Within):
            with vm.repeatedly():
                result = calls.call(vm, value, Arguments(open=True), site)
                if type(result) is Items and result.deferred:
                    vm.emit(result.deferred)
        elif objects and type(value) is Instance:
            _run_hooks(vm, value, site)
        elif objects and type(value) is Thing:
            _use_thing(vm, value, site)
    finally:
        vm.using.discard(value)


def hand_over(vm: Machine, arguments: Arguments, site: Site, *, objects: bool = False) -> None:
    """Code that we cannot read gets these arguments. It may use them now, later or never."""
    candidates = [value for value in arguments.values() if not isinstance(value, Const | Data)]
    if vm.now.importing:  # What a module hands over as it loads is being registered, not run.
        vm.escaped.update(candidates)
    elif candidates:
        with vm.inside(Scoped([], "untimed")):
            for value in candidates:
                use(vm, value, site, objects=objects)


def item_of(vm: Machine, thing: Thing, site: Site) -> Value:
    if thing.type.endswith(("ModuleList", "ModuleDict", "Sequential")):
        parts = [*thing.arguments.values(), thing.slots.get(ITEM, Union(()))]
        items = [o.value if o.kind == "dict" else o.item for part in parts for o in spread(part) if type(o) is Items]
        return join([*items, *(o for part in parts for o in spread(part) if type(o) is not Items)] or [UNKNOWN])
    use(vm, thing, site)
    return Data("batch") if thing.type == "torch.utils.data.DataLoader" else UNKNOWN


def keyword_site(thing: Thing, suffix: str) -> Site:
    """Where the call that made a thing passes a keyword."""
    node = thing.site.node
    keywords = node.keywords if isinstance(node, ast.Call) else []
    return next((thing.site.at(k.value) for k in keywords if (k.arg or "").endswith(suffix)), thing.site)


def expose_arguments(vm: Machine, arguments: Arguments, site: Site) -> None:
    for value in arguments.values():
        for option in spread(value):
            if type(option) is Items and option.kind not in ("dict", "set"):
                inner = [item.order for item in option.literal or () if type(item) is Items and item.kind != "dict"]
                vm.expose(next(filter(None, (option.order, *inner)), None), site)


def _use_thing(vm: Machine, thing: Thing, site: Site) -> None:
    arguments = workers.with_default_jobs(vm, thing.rows, constructor_arguments(thing))
    grids = (value.entries for value in arguments.values() if type(value) is Items and value.kind == "dict")
    if thing.type.startswith("sklearn.") and any(SEED.search(str(key)) for grid in grids for key in grid):
        return  # The search gives its estimator a seed.
    if thing.type.startswith("torch.nn.") and any(row.op or row.purpose == "weights" for row in thing.rows):
        vm.emit(Forward(thing.site))
    handled: list[Value] = []
    for row in sorted(thing.rows, key=lambda row: row.does in ON_USE):
        bound = Bound(row, arguments, thing.receiver)
        if row.at == "use":
            handled += row_effects.apply(vm, bound, bound.verdict(), thing.name, thing, thing.site)
        if row.does in ON_USE:
            where = site if row.does == "pipeline" else thing.site  # A fix reseeds a pipeline where it is called.
            ON_USE[row.does](Invocation(vm, thing.name, arguments, where, thing, bound))
            return
    # An environment may be seeded by whoever receives it, and a function's result, such as a JAX key, has no state.
    if thing.stream and not any(row.seed_with.get("after") or row.draws == "self" for row in thing.rows):
        library.draw_from(vm, thing, site)
    parts = (*arguments.values(), thing.receiver, thing.slots.get(ITEM))
    with vm.inside(Scoped([], "pipeline" if thing.type == "tensorflow.data.Dataset" else "")):
        for part in parts:
            if part is not None and part not in handled:
                use(vm, part, site)


def _run_hooks(vm: Machine, instance: Instance, site: Site) -> None:
    cls = instance.cls
    patterns = [pattern for base in cls.foreign for pattern in vm.tables.hooks.get(base, ())]
    if "threading.Thread" in cls.foreign or "multiprocessing.Process" in cls.foreign:
        return
    defined = list(dict.fromkeys(name for known in cls.lineage for name in known.slots))
    hooks = [name for pattern in patterns for name in defined if fnmatchcase(name, pattern)]
    if "forward" in hooks and len(hooks) > 1:  # The other hooks call it, with better arguments than we could give.
        hooks.remove("forward")
    with vm.repeatedly():
        for name in dict.fromkeys(hooks or [name for name in _PROTOCOLS if cls.find(name)]):
            given = Arguments([Data("int")] if name == "__getitem__" else [], open=True)
            result = calls.call_method(vm, instance, name, given, site)
            if name.endswith(("dataloader", "__iter__")):
                sequences.iterate(vm, result, site)
    use(vm, instance.slots.get(BASE, UNKNOWN), site)
    use(vm, instance.slots.get("<modules>", UNKNOWN), site)
