"""Methods of lists, sets and dicts."""

from d9mlint.analysis.effects import Mark
from d9mlint.analysis.interpreter import library, mappings, order_effects, sequences
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.models import iterables
from d9mlint.analysis.settings import loaders
from d9mlint.analysis.values import (
    ABSENT,
    BOOL,
    INT,
    ITEM,
    NONE,
    ORDER,
    UNKNOWN,
    VALUE,
    Arguments,
    Const,
    Items,
    Value,
    is_none,
    join,
    present,
    spread,
)
from d9mlint.source.files import Site


def call_method(vm: Machine, items: Items, name: str, arguments: Arguments, site: Site) -> Value:
    items.needs_set = True
    if name == "copy":
        copy = Items(items.kind)
        copy.literal, copy.slots = items.literal, dict(items.slots)
        copy.slots.pop(mappings.OWNER, None)
        return copy
    handler = {"dict": _of_dict, "set": _of_set}.get(items.kind, _of_list)
    result = handler(vm, items, name, arguments, site) or library.call_unknown(vm, name, arguments, site)
    return result if spread(result) else UNKNOWN


def _of_list(vm: Machine, items: Items, name: str, arguments: Arguments, site: Site) -> Value | None:
    if name in ("append", "appendleft", "insert", "put", "put_nowait") and arguments.positional:
        sequences.append(vm, items, arguments.positional[0 if name == "put" else -1])
    elif name == "extend":
        sequences.append(vm, items, *sequences.iterate(vm, arguments.first, sequences.argument_site(site, arguments)))
    elif name == "sort":
        if (order := items.order) and not iterables.leaves_ties(vm, order, items.item, arguments, site):
            order.settled |= order.source is items
            vm.heap.store(items, ORDER, NONE)
        vm.heap.add(items, ITEM, items.item)
    elif name in ("get", "get_nowait"):
        vm.emit(Mark("reads-queue", site))
        order_effects.take(vm, items, site)
        return items.item
    elif name in ("pop", "popleft", "index"):
        vm.expose(items.order, site)
        vm.heap.add(items, ITEM, items.item)
        return INT if name == "index" else items.item
    elif name in ("remove", "reverse", "clear"):
        vm.heap.add(items, ITEM, items.item)
    elif name == "count":
        return INT
    elif name in ("tolist", "astype"):
        return items
    else:
        return None
    return NONE


def _of_set(vm: Machine, items: Items, name: str, arguments: Arguments, site: Site) -> Value | None:
    if name == "add":
        sequences.append(vm, items, arguments.first)
        return NONE
    if name == "pop":
        item, disorder = sequences.iterate(vm, items, site)
        if disorder and (vm.frame.loops or items.literal):  # A lone `pop` usually takes the only item.
            vm.expose(disorder, site)
        return item
    starred = arguments.keywords.get("*")
    operands = [*arguments.positional, *([starred.item] if type(starred) is Items else [])]
    others = [sequences.iterate(vm, other, site)[0] for other in operands if name.endswith(("update", "union"))]
    for other in operands:
        if type(other) is Items:
            other.needs_set = True
    if name == "update":
        sequences.append(vm, items, join(others))
        return NONE
    if name in ("union", "difference", "intersection", "symmetric_difference"):
        return Items("set", join((items.item, *others)))
    return BOOL if name.startswith("is") else NONE


def _of_dict(vm: Machine, items: Items, name: str, arguments: Arguments, site: Site) -> Value | None:
    if name in ("__getitem__", "__getattr__"):
        return sequences.get_item(vm, items, arguments.first, site)
    if name in ("__setitem__", "__setattr__"):
        sequences.put(vm, items, arguments.first, arguments.get(1) or UNKNOWN)
        return NONE
    if name in ("get", "pop", "setdefault"):
        key, default = arguments.first, arguments.get(1, "default") or NONE
        missing = mappings.missing_seed(vm, items, key) if is_none(default) else None
        default = missing or mappings.default_for(vm, items, key, default)
        found = sequences.entry(items, key)
        if name == "setdefault" and ABSENT in spread(found):
            sequences.adopt(vm, items, key, present(found, default))
        elif name == "pop" and found is not ABSENT and (slot := (getattr(key, "value", None),)) in items.slots:
            vm.heap.store(items, slot, ABSENT)
        return missing or present(found, default)
    if name == "update":
        if "<counter>" in items.slots:
            iterables.count_into(vm, items, arguments, site)
        elif arguments.positional:
            sequences.update(vm, items, arguments.first)
        for keyword, value in arguments.keywords.items():
            sequences.put(vm, items, Const(keyword), value)
        if arguments.open:
            sequences.update(vm, items, UNKNOWN)
        return NONE
    if name in ("keys", "values", "items", "most_common"):
        key, value = items.item, items.value if spread(items.value) else items.slots.get(VALUE, UNKNOWN)
        if name == "most_common" and arguments.values():
            vm.expose(items.order, site)
        item = key if name == "keys" else value if name == "values" else Items.of("tuple", (key, value))
        return mappings.with_rows(items, name, Items("list", item if spread(key) else UNKNOWN, items.order))
    return loaders.call_method(vm, items, name, arguments, site)
