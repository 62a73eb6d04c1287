"""The objects that settings describe: Hydra's `_target_`, and Lightning's `class_path` with its `init_args`."""

import ast

from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.effects import Call
from d9mlint.analysis.interpreter import attributes, calls, imports, mappings, sequences
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.values import (
    ITEM,
    NONE,
    UNKNOWN,
    Arguments,
    Const,
    Function,
    Items,
    Partial,
    Ref,
    Scope,
    Union,
    Value,
    is_none,
    join,
    spread,
    text_of,
)
from d9mlint.source.documents import CLASS_KEYS, Document
from d9mlint.source.files import Site

_RESERVED = (*CLASS_KEYS, "_partial_", "_recursive_", "_convert_", "_args_", "init_args", "dict_kwargs")
_DEEPEST = 12


def build(vm: Machine, settings: Value, extra: Arguments, site: Site) -> Value:
    """`extra` are the arguments that the code adds. The calls lie in the settings, so that findings do."""
    if not any(isinstance(option, Items | Const) or mappings.mapping_of(option) for option in spread(settings)):
        vm.doubt(site, Reason.CODE)
        return calls.call(vm, UNKNOWN, extra, site)
    node = ast.Lambda(ast.arguments([], [], None, [], [], None, []), ast.Constant(None))
    with vm.inside(Call([], site, Function(ast.copy_location(node, site.node), Scope(site.file, None), {}))):
        return _built(vm, settings, site, 0, extra)


def keywords_of(vm: Machine, settings: Value, site: Site, depth: int = 0) -> dict[str, Value]:
    entries = sequences.as_mapping(settings).entries
    return {str(key): _built(vm, value, site, depth + 1) for key, value in entries.items() if key not in _RESERVED}


def _built(vm: Machine, value: Value, site: Site, depth: int, extra: Arguments | None = None) -> Value:
    if depth > _DEEPEST:
        return UNKNOWN
    if type(value) is Union:
        return join(_built(vm, option, site, depth, extra) for option in value.options)
    if type(value) is Items and value.kind != "dict":
        if value.exact is None:
            return Items(value.kind, _built(vm, value.item, site, depth + 1) if ITEM in value.slots else None)
        return Items.of(value.kind, (_built(vm, item, site, depth + 1) for item in value.exact))
    if (mapping := mappings.mapping_of(value)) is None:
        return value
    if name := next(filter(None, (mappings.attribute(mapping, key) for key in CLASS_KEYS)), None):
        return _object(vm, mapping, name, extra or Arguments(), site, depth)
    made = Items("dict")
    made.slots = mapping.slots | {(key,): _built(vm, entry, site, depth + 1) for key, entry in mapping.entries.items()}
    return made


def _object(vm: Machine, mapping: Items, name: Value, extra: Arguments, site: Site, depth: int) -> Value:
    entries = mapping.entries | extra.keywords
    is_flat = getattr(entries.get("_recursive_"), "value", True) is False
    own = Items("dict")
    own.slots = {(key,): value for key, value in mapping.entries.items() if key not in extra.keywords}
    own = own if "_target_" in entries else sequences.as_mapping(entries.get("init_args", NONE))
    keywords = (own.entries if is_flat else keywords_of(vm, own, site, depth)) | extra.keywords
    keywords = {str(key): value for key, value in keywords.items() if key not in _RESERVED}
    listed = _built(vm, entries.get("_args_", NONE), site, depth + 1)
    positional = extra.positional or list(listed.literal or () if type(listed) is Items else ())
    is_open = extra.open or mappings.is_open(mapping)

    def make(option: Value) -> Value:
        callee = located(vm, option, site)
        if getattr(entries.get("_partial_"), "value", False) is True:
            return Partial(callee, Arguments(positional, keywords, is_open))
        place = _place_of(option) or site
        node = place.node if type(callee) is Ref and place is not site and isinstance(place.node, ast.Call) else None
        return calls.call(vm, callee, Arguments(list(positional), dict(keywords), is_open, node), place)

    return vm.for_each(name, make)


def _place_of(name: Value) -> Site | None:
    """The mapping in which a class is named."""
    if type(name) is Const and name.site and isinstance(name.site.file, Document):
        return name.site.file.around(name.site.node)
    return None


def located(vm: Machine, name: Value, site: Site) -> Value:
    """What a dotted name means, in the project or in a library."""
    if type(name) is Union:
        return join(located(vm, option, site) for option in name.options if not is_none(option))
    text = text_of(name)
    if text is None:
        return UNKNOWN if type(name) is Const else name
    parts = text.split(".")
    for count in range(len(parts) - 1, 0, -1):
        if vm.modules.resolve(site.file.path, module := ".".join(parts[:count])):
            value: Value = imports.load_chain(vm, module, 0, site)[-1]
            for part in parts[count:]:
                value = attributes.get(vm, value, part, site)
            return value
    if len(parts) > 1:
        return vm.ref(text)
    named = [
        cls for cls, _ in vm.classes.values() if cls.name == text
    ]  # Lightning takes an imported class's bare name.
    return join(named) if named else UNKNOWN
