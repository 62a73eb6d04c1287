"""Reading and binding names, and assignment to any target."""

import ast
import builtins
import re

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
    if mappings.origin_of(value):
        name, value = _read_as_nearby(vm, name, value, site)
    elif type(value) is Instance and PARTIAL not in value.slots:
        name, value = next(((f"{name}.{a}", value.slots[a]) for a in _SEED_NAMES if a in value.slots), (name, value))
    elif name.lower().strip("_") not in _SEED_NAMES:
        return
    if type(value) is Const and type(value.value) is int and 0 <= value.value <= MAX_SEED:
        vm.emit(SeedVariable(site, name, value.value))


def seed_in(settings: Value) -> list[tuple[str, Value]]:
    """The way to a seed at the top of the settings, or else one level down: each key, with what it leads to."""
    ways: list[list[tuple[str, Value]]] = [[("", settings)]]
    for _ in range(2):
        dicts = ((way, mappings.mapping_of(way[-1][1])) for way in ways)
        ways = [
            [*way, step]
            for way, mapping in dicts
            if mapping
            for step in mapping.entries.items()
            if type(step[0]) is str
        ]
        if found := next((way for way in ways if {way[-1][0], way[-1][0].lower()} & {*_SEED_NAMES}), None):
            return found[1:] if all(key.isidentifier() for key, _ in found[1:]) else []
    return []


def _read_as_nearby(vm: Machine, text: str, settings: Value, site: Site) -> tuple[str, Value]:
    """Any mapping takes a subscript. An attribute is used only where the code around already reads one so."""
    function = vm.frame.function
    for key, value in seed_in(settings):
        around = site.at(function.node).text if function else site.file.text
        used = re.findall(rf"(?<![\w.]){re.escape(text)}\.(\w+)\b(?!\()", around)
        text = f"{text}.{key}" if any(mappings.attribute(settings, name) for name in used) else f'{text}["{key}"]'
        settings = value
    return text, settings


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
