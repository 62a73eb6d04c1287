"""Iterating over, indexing and filling containers."""

import ast

from d9mlint.analysis.interpreter import attributes, calls, library, mappings, order_effects, usage
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.models import options
from d9mlint.analysis.values import (
    ABSENT,
    BASE,
    INT,
    ITEM,
    NOTHING,
    OPEN,
    ORDER,
    STR,
    TENSORS,
    UNKNOWN,
    VALUE,
    Arguments,
    Const,
    Data,
    Disorder,
    Entropy,
    Instance,
    Items,
    Ref,
    Thing,
    Union,
    Value,
    is_none,
    join,
    kind_of,
    present,
    spread,
    text_of,
)
from d9mlint.source.files import Site

PART, WHOLE = Data("slice"), Data("slice")
COUNTER = Data("int")  # An item of a `range`, or the index from `enumerate`: no two steps share one.
_ENVIRON = "os.environ"


def iterate(vm: Machine, value: Value, site: Site) -> tuple[Value, Disorder | None]:
    """Any one item, and why their order varies if it does."""
    if type(value) is Items:
        if value.deferred:
            vm.emit(value.deferred)
        item = value.item
        disorder = order_effects.of_set(value, item, site) if value.kind == "set" else value.order
        return (item if spread(item) else UNKNOWN), disorder
    if type(value) is Union:
        results = [iterate(vm, option, site) for option in value.options if not (is_none(option) or _is_empty(option))]
        return join([item for item, _ in results] or [UNKNOWN]), next((d for _, d in results if d), None)
    if type(value) is Instance:
        if value.cls.find("__iter__"):
            iterator = calls.call_method(vm, value, "__iter__", Arguments(), site)
            if iterator is value and value.cls.find("__next__"):
                return calls.call_method(vm, value, "__next__", Arguments(), site), None
            return iterate(vm, iterator, site) if type(iterator) is not Instance else (UNKNOWN, None)
        if value.cls.find("__getitem__") and not mappings.mapping_of(value):
            return get_item(vm, value, INT, site), None
        if mapping := mappings.mapping_of(value):
            return iterate(vm, mapping, site)
        value = value.slots.get(BASE, UNKNOWN)
    if type(value) is Thing:
        return usage.item_of(vm, value, site), None
    kind = kind_of(value)
    if kind in ("str", "lines"):
        return STR, None
    return (Data(kind) if kind in ("array", "texts") or kind in TENSORS else UNKNOWN), None


def get_item(vm: Machine, container: Value, key: Value, site: Site) -> Value:
    if type(key) is Items:
        vm.expose(key.order, site)
    if type(container) is Data:
        if container.kind in TENSORS:
            return library.index_tensor(vm, container, key, site)
        if container.kind in ("str", "texts", "bytes", "array") or type(container.taint) is Entropy:
            return Data(container.kind, None, container.taint)
        return UNKNOWN
    if type(container) is Items:
        container.needs_set = True
        return _look_up(vm, container, key, site) if container.kind == "dict" else _index(vm, container, key, site)
    if type(container) is Union:
        return vm.for_each(container, lambda option: NOTHING if is_none(option) else get_item(vm, option, key, site))
    if type(container) is Instance and container.cls.find("__getitem__"):
        return calls.call_method(vm, container, "__getitem__", Arguments([key]), site)
    if mapping := mappings.mapping_of(container):
        return _look_up(vm, mapping, key, site)
    if type(container) is Ref and container.name == _ENVIRON:
        return options.variable_that_is_set(vm, key)
    if type(container) is Thing:
        is_table = container.type.startswith(("pandas.", "polars.")) or (
            container.type.startswith("datasets.") and text_of(key)
        )
        return container if is_table else usage.item_of(vm, container, site)
    return STR if kind_of(container) == "str" else UNKNOWN


def set_item(vm: Machine, container: Value, key: Value, value: Value, site: Site) -> None:
    if type(value) is not Const:
        library.alter(vm, container, site)
    for option in spread(container):
        if type(option) is Items and option.kind == "dict":
            put(vm, option, key, value)
            if vm.now.walks and site.statement.text.count(site.text) == 1:  # `d[k] = f(d[k])` adds no key.
                order_effects.inherit(vm, option)
        elif type(option) is Items:
            vm.heap.add(option, ITEM, value)
        elif type(option) is Ref and option.name == _ENVIRON and (name := text_of(key)):
            options.set_variable(vm, name, value, site)
        elif type(option) is Instance and option.cls.find("__setitem__"):
            calls.call_method(vm, option, "__setitem__", Arguments([key, value]), site)
        elif mapping := mappings.mapping_of(option):
            put(vm, mapping, key, value)


def append(vm: Machine, container: Items, item: Value, disorder: Disorder | None = None) -> None:
    vm.heap.add(container, ITEM, item)
    if container.kind != "set":
        if disorder:
            vm.heap.store(container, ORDER, disorder)
        order_effects.inherit(vm, container)


def put(vm: Machine, mapping: Items, key: Value, value: Value) -> None:
    if type(key) is Const and not key.soft and (len(mapping.slots) < 200 or mappings.origin_of(mapping)):
        vm.heap.store(mapping, (key.value,), value)
        if type(owner := mapping.slots.get(mappings.OWNER)) is Instance:
            vm.heap.store(owner, key.value, value)
    else:
        vm.heap.add(mapping, ITEM, key)
        vm.heap.add(mapping, VALUE, value)


def update(vm: Machine, mapping: Items, other: Value) -> None:
    source = as_mapping(other)
    owner = mapping.slots.get(mappings.OWNER)
    if mappings.is_open(source):
        for cell in (mapping, owner) if type(owner) is Instance else (mapping,):
            attributes.forget(vm, cell)
    for key, value in list(source.slots.items()):
        if type(key) is tuple:
            vm.heap.store(mapping, key, present(value, mapping.slots.get(key, ABSENT)))
            if type(owner) is Instance:
                vm.heap.store(owner, key[0], mapping.slots[key])
        elif key != mappings.OWNER:
            vm.heap.add(mapping, key, value)


def as_mapping(value: Value) -> Items:
    """One dict that stands for whatever mapping the value may be."""
    choices = [option for option in spread(value) if not is_none(option)]
    dicts = list(filter(None, map(mappings.mapping_of, choices)))
    if len(choices) == len(dicts) == 1:
        return dicts[0]
    merged = Items("dict")
    for key in {key: None for mapping in dicts for key in mapping.slots}:
        merged.slots[key] = join(m.slots.get(key, ABSENT if type(key) is tuple else NOTHING) for m in dicts)
    if len(dicts) < len(choices):
        merged.slots.update({OPEN: UNKNOWN, ITEM: UNKNOWN, VALUE: UNKNOWN})
    return merged


def entry(mapping: Items, key: Value) -> Value:
    """The value under a key, with `ABSENT` among its options if the key may be missing."""
    others = mapping.slots.get(VALUE, UNKNOWN if OPEN in mapping.slots else None)
    if type(key) is not Const or (key.soft and key.option):
        return join((mapping.value, ABSENT))
    found = mapping.slots.get((key.value,))
    return found or (ABSENT if others is None else join((others, ABSENT)))


def _look_up(vm: Machine, mapping: Items, key: Value, site: Site) -> Value:
    found = present(entry(mapping, key))
    factory = mapping.slots.get("<factory>")
    if not spread(found) and factory is not None:
        found = calls.call(vm, factory, Arguments(), site)
        adopt(vm, mapping, key, found)
    return found if spread(found) else UNKNOWN


def adopt(vm: Machine, mapping: Items, key: Value, default: Value) -> None:
    """Store a default under a missing key. It lives as long as the dict, not for one step of a loop."""
    if type(default) is Items:
        default.born = mapping.born
    put(vm, mapping, key, default)
    order_effects.inherit(vm, mapping)


def _index(vm: Machine, items: Items, key: Value, site: Site) -> Value:
    exact = items.exact
    if exact and type(key) is Const and type(key.value) is int and not key.soft and abs(key.value) < len(exact):
        return exact[key.value]
    if key is not WHOLE:
        vm.expose(items.order, site)
    if key is WHOLE or key is PART:
        return Items(items.kind, items.item, items.order if key is WHOLE else None)
    if not isinstance(site.node, ast.Subscript) or kind_of(key) == "array":
        return UNKNOWN
    return items.item if spread(items.item) else UNKNOWN


def _is_empty(value: Value) -> bool:
    return type(value) is Items and not spread(value.item) and not value.deferred


def argument_site(site: Site, arguments: Arguments, position: int = 0) -> Site:
    """Where a call spells out one of its arguments; the call itself if it does not."""
    node = arguments.node
    return site.at(node.args[position]) if node is site.node and node and position < len(node.args) else site
