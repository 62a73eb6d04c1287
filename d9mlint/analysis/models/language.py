"""Built-in functions and standard helpers that are part of how Python programs are put together."""

from d9mlint.analysis.effects import Hashed
from d9mlint.analysis.interpreter import attributes, calls, library, mappings, order_effects, sequences, unseen, usage
from d9mlint.analysis.models import lookups, registries
from d9mlint.analysis.models.registry import Invocation, model
from d9mlint.analysis.values import (
    BOOL,
    INT,
    NONE,
    OPEN,
    PICKED,
    UNKNOWN,
    Arguments,
    Cell,
    Class,
    Const,
    Data,
    Entropy,
    Function,
    Instance,
    Items,
    Module,
    Partial,
    Ref,
    Scope,
    Super,
    Thing,
    Value,
    crowd_of,
    is_none,
    join,
    kind_of,
    spread,
    taint_of,
    text_of,
)

_CONVERSIONS = {"int": int, "float": float, "str": str, "bool": bool}


@model(*(f"builtins.{name}" for name in _CONVERSIONS))
def _convert(call: Invocation) -> Value:
    kind = call.name.removeprefix("builtins.")

    def convert(value: Value) -> Value:
        if type(value) is Const and len(call.arguments.values()) == 1:
            try:
                converted = value.derive(_CONVERSIONS[kind](value.value))
            except (TypeError, ValueError, OverflowError):
                return Data(kind)
            return value if type(value.value) is type(converted.value) else converted
        return Data(kind, None, taint_of(value))

    return join(map(convert, spread(call.arguments.first) or [UNKNOWN]))


@model("builtins.abs", "builtins.round", "math.floor", "math.ceil", "builtins.repr", "builtins.int.from_bytes")
@model("struct.unpack", "zlib.crc32", "zlib.adler32", "hashlib.md5", "hashlib.sha1", "hashlib.sha256")
def _pure(call: Invocation) -> Value:
    """The result varies if the argument does."""
    kind = kind_of(call.arguments.first) if call.name.endswith(("abs", "round")) else ""
    return Data(kind, None, taint_of(*call.arguments.values()))


@model("builtins.len")
def _len(call: Invocation) -> Value:
    return INT


@model("builtins.hash")
def _hash(call: Invocation) -> Value:
    value, function = call.arguments.first, call.vm.frame.function
    if order_effects.hash_basis(value) in ("text", "enum") and not (function and function.name == "__hash__"):
        call.vm.emit(Hashed(call.site, kind_of(value) == "str"))
        return Data("int", None, Entropy(call.site, hashed=True))
    return Data("int", None, taint_of(value))


@model("builtins.print")
def _print(call: Invocation) -> Value:
    if "file" not in call.arguments.keywords:
        for position, value in enumerate(call.arguments.positional):
            if type(value) is Items and value.kind != "iterator":
                site = sequences.argument_site(call.site, call.arguments, position)
                disorder = sequences.iterate(call.vm, value, site)[1]
                if disorder and not (disorder.kind == "listing" and disorder.site.node is site.node):
                    call.vm.expose(disorder, call.site)
    return NONE


@model("json.dump", "json.dumps", "pickle.dump")
def _dump(call: Invocation) -> Value:
    usage.expose_arguments(call.vm, call.arguments, call.site)
    return Data("str")


@model("builtins.isinstance")
def _is_instance(call: Invocation) -> Value:
    value, kinds = call.arguments.first, call.arguments.get(1) or UNKNOWN
    classes = kinds.exact or (UNKNOWN,) if type(kinds) is Items else (kinds,)
    if (answer := mappings.is_instance(call.vm, value, classes)) is not None:
        return Const(answer)
    if type(value) is Const and not value.soft:
        names = [cls.name.rpartition(".")[2] for cls in classes if type(cls) is Ref]
        if type(value.value).__name__ in names or value.value is None:
            return value.derive(type(value.value).__name__ in names)
    if type(value) is Instance and all(type(cls) is Class for cls in classes):
        return Const(any(cls in value.cls.lineage for cls in classes))
    if type(value) in (Function, Class, Items) and all(getattr(cls, "name", "") == "builtins.str" for cls in classes):
        return Const(False)
    return BOOL


@model("builtins.hasattr")
def _has_attribute(call: Invocation) -> Value:
    name = text_of(call.arguments.get(1))
    found = attributes.has(call.vm, call.arguments.first, name, call.site) if name else None
    return BOOL if found is None else Const(found)


@model("builtins.getattr")
def _get_attribute(call: Invocation) -> Value:
    vm, owner, default = call.vm, call.arguments.first, call.arguments.get(2)
    names = [text_of(option) for option in spread(call.arguments.get(1) or UNKNOWN)]
    if not names or None in names:
        if type(owner) is Instance:
            vm.escaped.update(name for cls in owner.cls.lineage for name in cls.slots)
            unseen.note_candidates(
                vm, (member for cls in owner.cls.lineage for member in cls.slots.values()), call.site
            )
        elif type(owner) is Ref:
            unseen.note_library(vm, owner.name, call.site)
        owners = (*spread(owner), *crowd_of(owner)) or (UNKNOWN,)
        return join(PICKED if o is PICKED else registries.offered_by(vm, o, is_only=len(owners) == 1) for o in owners)
    if default and is_none(default) and (missing := mappings.missing_seed(vm, owner, Const(names[0]))):
        return missing
    if default and names[0] and attributes.has(vm, owner, names[0], call.site) is False:
        return default
    if owner is PICKED:
        return join(lookups.defined_anywhere(vm, name or "", call.site) for name in names)
    found = join(attributes.get(vm, owner, name or "", call.site) for name in names)
    return PICKED if found is UNKNOWN and all(type(option) is Module for option in spread(owner)) else found


@model("builtins.setattr")
def _set_attribute(call: Invocation) -> Value:
    owner, name = call.arguments.first, text_of(call.arguments.get(1))
    if name:
        attributes.put(call.vm, owner, name, call.arguments.get(2) or UNKNOWN, call.site)
    elif isinstance(owner, Cell):
        attributes.forget(call.vm, owner)
    return NONE


@model("builtins.vars", "dataclasses.asdict", "builtins.globals")
def _vars(call: Invocation) -> Value:
    owner = call.vm.frame.scope.module if call.name.endswith("globals") else call.arguments.first
    if type(owner) is not Scope:
        return mappings.takes_attributes(owner) or (mappings.view_of(owner) if type(owner) is Instance else UNKNOWN)
    made = Items("dict")
    made.slots.update({(name,): value for name, value in owner.slots.items() if isinstance(value, Function | Class)})
    return made


@model(*(f"builtins.dict.{name}" for name in ("__init__", "__getitem__", "__setitem__", "get", "update")))
def _dict_method(call: Invocation) -> Value:
    """As a subclass calls it."""
    given, name = call.arguments, call.name.rpartition(".")[2].replace("__init__", "update")
    rest = Arguments(given.positional[1:], given.keywords, given.open)
    return calls.call_method(call.vm, mappings.mapping_of(given.first) or UNKNOWN, name, rest, call.site)


@model("builtins.super")
def _super(call: Invocation) -> Value:
    function = call.vm.frame.function
    if function is None or function.owner is None or not function.parameters:
        return UNKNOWN
    return Super(function.owner, call.vm.frame.scope.slots.get(function.parameters[0], UNKNOWN))


@model("builtins.type")
def _type(call: Invocation) -> Value:
    return (
        call.arguments.first.cls
        if type(call.arguments.first) is Instance
        else mappings.type_of(call.vm, call.arguments.first)
    )


@model("functools.partial")
def _partial(call: Invocation) -> Value:
    given = call.arguments
    return Partial(given.first, Arguments(given.positional[1:], given.keywords, given.open))


@model("dataclasses.field", "attr.ib", "attrs.field")
def _field(call: Invocation) -> Value:
    return Thing(call.name, call.site, call.arguments)


@model("dataclasses.replace", "types.SimpleNamespace", "argparse.Namespace")
def _record(call: Invocation) -> Value:
    source = call.arguments.get(0)
    made = Instance(source.cls if type(source) is Instance else Class())
    if type(source) is Instance:
        made.slots.update(source.slots)
    elif source is not None:
        made.slots.update({**sequences.as_mapping(source).entries, OPEN: UNKNOWN})
    if call.arguments.open:
        attributes.forget(call.vm, made)
    made.slots.update(call.arguments.keywords)
    return made


@model("configure")
def _configure(call: Invocation) -> Value:
    if type(call.receiver) is Thing:
        library.configure(call.vm, call.receiver, call.arguments)
    return call.receiver or UNKNOWN


@model("apply")
def _apply(call: Invocation) -> Value:
    usage.use(call.vm, call.arguments.first, call.site)
    return call.receiver if isinstance(call.receiver, Instance | Thing) else UNKNOWN


@model("parts")
def _parts(call: Invocation) -> Value:
    """The layers of a library's model, each of which stands for the whole."""
    is_whole = type(call.receiver) is Thing and call.receiver.name != call.receiver.type
    return Items("iterator", call.receiver) if is_whole else UNKNOWN
