"""Reading and binding names, and assignment to any target."""

import ast
import builtins
from collections.abc import Iterator

from d9mlint.analysis.effects import SeedVariable
from d9mlint.analysis.interpreter import attributes, expressions, mappings, sequences
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.values import PARTIAL, UNKNOWN, Const, Data, Instance, Items, Scope, Union, Value, join, spread
from d9mlint.source.files import Site
from d9mlint.source.settings import MAX_SEED

_SEED_NAMES = ("seed", "random_seed", "manual_seed", "manualSeed", "rng_seed", "global_seed", "random_state")
_BUILTINS = frozenset(dir(builtins))


def load(vm: Machine, name: str) -> Value:
    start = vm.frame.scope
    scope: Scope | None = start
    while scope is not None:
        value = scope.slots.get(name)
        if value is not None:
            if type(value) is Const and scope is not start and name in vm.modules.outline(scope.file).changing:
                return soften(value)
            return value
        scope = scope.parent
    return starred(vm, start.module, name) or (vm.ref(f"builtins.{name}") if name in _BUILTINS else UNKNOWN)


def starred(vm: Machine, module: Scope, name: str) -> Value | None:
    """A name that `from library import *` brought in."""
    refs = (vm.ref(f"{star}.{name}") for star in reversed(module.stars))
    return next((ref for ref in refs if vm.tables.provides(ref.name)), None)


def store(vm: Machine, name: str, value: Value) -> None:
    scope = vm.frame.scope
    vm.heap.store(scope.outer.get(name, scope) if scope.outer else scope, name, value)


def soften(value: Value) -> Value:
    """The same value as a first value only: code that runs repeatedly may find another."""
    if type(value) is Union:
        return join(map(soften, value.options))
    if type(value) is Const and not value.soft:
        return Const(value.value, value.site, True, None, value.root)
    if type(value) is Data and value.kind == "batch":
        return Data("tensor", value.rank, value.taint)
    return value


def note_seed(vm: Machine, name: str, value: Value, site: Site) -> None:
    """Remember a variable that holds the author's seed, for a fix to use."""
    if origin := mappings.origin_of(value):
        name, value = next(seeds_in(name, value, origin.is_dotted), (name, value))
    elif type(value) is Instance and PARTIAL not in value.slots:
        name, value = next(((f"{name}.{a}", value.slots[a]) for a in _SEED_NAMES if a in value.slots), (name, value))
    elif name.lower().strip("_") not in _SEED_NAMES:
        return
    if type(value) is Const and type(value.value) is int and 0 <= value.value <= MAX_SEED:
        vm.emit(SeedVariable(site, name, value.value))


def seeds_in(text: str, settings: Value, is_dotted: bool) -> Iterator[tuple[str, Value]]:
    """Each seed at the top of the settings, or else one level down, with the code that reads it."""
    level = [(text, settings)]
    for _ in range(2):
        entries = [
            (f"{text}.{key}" if is_dotted else f'{text}["{key}"]', key.lower(), value)
            for text, mapping in level
            for key, value in sequences.as_mapping(mapping).entries.items()
            if type(key) is str and key.isidentifier()
        ]
        yield from ((text, value) for text, key, value in entries if key in _SEED_NAMES)
        level = [(text, value) for text, _, value in entries if mappings.mapping_of(value)]


def assign(vm: Machine, target: ast.expr, value: Value) -> None:
    if type(target) is ast.Name:
        store(vm, target.id, value)
    elif type(target) is ast.Attribute:
        attributes.put(vm, expressions.evaluate(vm, target.value), target.attr, value, vm.site(target))
    elif type(target) is ast.Subscript:
        container, key = expressions.evaluate(vm, target.value), expressions.evaluate(vm, target.slice)
        sequences.set_item(vm, container, key, value, vm.site(target))
    elif type(target) is ast.Starred:
        assign(vm, target.value, Items("list", value))
    elif isinstance(target, ast.Tuple | ast.List):
        rows = [_unpack(vm, option, target) for option in spread(value) or (UNKNOWN,)]
        for element, column in zip(target.elts, zip(*rows, strict=True), strict=True):
            assign(vm, element, join(column))


def _unpack(vm: Machine, value: Value, target: ast.Tuple | ast.List) -> tuple[Value, ...]:
    count = len(target.elts)
    if type(value) is Items and value.kind != "set" and value.exact is not None and len(value.exact) == count:
        return value.exact
    if type(value) is Data and not value.kind:
        return (value,) * count
    item, disorder = sequences.iterate(vm, value, vm.site(target))
    if count > 1 and disorder and disorder.site.node is not target:
        vm.expose(disorder, vm.site(target))
    return (item,) * count
