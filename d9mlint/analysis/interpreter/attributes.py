"""Reading and writing attributes."""

from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.interpreter import calls, imports, library, mappings, sequences, variables
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.models import environments, registries, workers
from d9mlint.analysis.values import (
    BASE,
    NOTHING,
    OPEN,
    PATH,
    STR,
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
    Method,
    Module,
    Partial,
    Ref,
    Super,
    Thing,
    Union,
    Value,
    Within,
    crowd_of,
    join,
    present,
    spread,
)
from d9mlint.source.files import Site

_PATH_PARTS = {"name": STR, "stem": STR, "suffix": STR, "path": STR, "parent": PATH}
_THREAD_LOCAL = "threading.local"


def get(vm: Machine, value: Value, name: str, site: Site) -> Value:
    if type(value) is Ref:
        ref = vm.ref(f"{value.name}.{name}")
        return vm.flags if ref.name == "absl.flags.FLAGS" else ref
    if type(value) is Data:
        if name == "columns":
            return Items("list", STR)
        if value.kind == "sparse" and name in ("T", "mT"):
            return value
        if value.kind == "parameter" and name in ("data", "grad"):
            return Data("tensor", value.rank)
        if value.kind == "texts" and name in ("values", "T", "str"):
            return value
        if value.kind == "path":
            return _PATH_PARTS.get(name, UNKNOWN)
        return Data("", None, value.taint) if type(value.taint) is Entropy else UNKNOWN
    if type(value) is Instance:
        return _of_instance(vm, value, name, site)
    if type(value) is Module:
        if name == "__dict__":
            return registries.as_dict(vm, value)
        return imports.member(vm, value, name, site)
    if type(value) is Thing:
        return _of_thing(vm, value, name)
    if type(value) is Union:
        options = [option for option in (*value.options, *crowd_of(value)) if type(option) is not Const]
        return join(get(vm, option, name, site) for option in options) if options else UNKNOWN
    if type(value) is Class:
        found = value.find(name)
        if found:
            return _bind(vm, found, value, site)
        return Const(value.name) if name == "__name__" else Method(value, name)
    if type(value) is Super:
        cls = value.receiver.cls if type(value.receiver) is Instance else value.receiver
        found = cls.find(name, after=value.owner) if type(cls) is Class else None
        if not found and name != "__init__" and type(value.receiver) is Instance:
            if inner := environments.wrapped(value.receiver):
                return get(vm, inner, name, site)
        return _bind(vm, found, value.receiver, site) if found else Method(value.receiver, name)
    if type(value) is Function:
        return value.slots.get(name, UNKNOWN)
    return (mappings.attribute(value, name) or Method(value, name)) if type(value) is Items else UNKNOWN


def put(vm: Machine, owner: Value, name: str, value: Value, site: Site) -> None:
    if name == "requires_grad":
        library.alter(vm, owner, site)
    options = spread(owner)
    for option in options:
        target = option.scope if type(option) is Module else option
        if type(target) is Ref:
            library.assign(vm, vm.ref(f"{target.name}.{name}").name, value, site)
        elif name == "state" and type(target) is Method and type(target.receiver) is Thing and target.receiver.stream:
            vm.doubt(site, Reason.SEED, seeds=(target.receiver.stream,))  # As in `rng.bit_generator.state = saved`.
        elif name == "__dict__" and type(target) is Instance and value is not target:
            sequences.update(vm, mappings.view_of(target), value)
        elif mapping := mappings.takes_attributes(option):
            if len(options) > 1:
                vm.heap.add(mapping, (name,), value)
            else:
                sequences.put(vm, mapping, Const(name), value)
        elif isinstance(target, Cell):
            if type(target) is Thing:
                library.assign(vm, f"{target.type}.{name}", value, site)
                if target.stream and any(row.seed_with.get("keyword") == name for row in target.rows):
                    vm.doubt(site, Reason.SEED, seeds=(target.stream,))  # As in `study.sampler = ...`.
                    library.configure(vm, target, Arguments([], {name: value}))
                if name == "random_state":
                    library.configure(vm, target, Arguments([], {name: value}))
            if slot(vm, target, name) != name:
                workers.keep_in_thread(vm, value, site)
            (vm.heap.store if len(options) == 1 else vm.heap.add)(target, slot(vm, target, name), value)


def has(vm: Machine, value: Value, name: str, site: Site) -> bool | None:
    if mappings.takes_attributes(value) and (found := mappings.contains(vm, value, Const(name))):
        return bool(found.value)
    if not isinstance(value, Instance | Thing):
        return None
    own = value.slots.get(slot(vm, value, name)) or (value.cls.find(name) if type(value) is Instance else None)
    if own is not None:
        return True if present(own) is own else None
    is_closed = type(value) is Instance and not (value.cls.foreign or value.cls.find("__getattr__"))
    return False if OPEN not in value.slots and (is_closed or name in vm.modules.outline(site.file).changing) else None


def forget(vm: Machine, cell: Cell) -> None:
    """Unknown values were written over its entries, as from a configuration file."""
    for key, value in list(cell.slots.items()):
        if any(type(option) is Const for option in spread(value)):
            vm.heap.store(cell, key, UNKNOWN)
    vm.heap.store(cell, OPEN, UNKNOWN)


def slot(vm: Machine, owner: Cell, name: str) -> object:
    if vm.now.thread is None:
        return name
    bases = owner.cls.foreign if type(owner) is Instance else [owner.type] if type(owner) is Thing else []
    return f"{name} in {id(vm.now.thread)}" if _THREAD_LOCAL in bases else name


def _of_instance(vm: Machine, instance: Instance, name: str, site: Site) -> Value:
    key = slot(vm, instance, name)
    if key != name and (started := slot(vm, instance, "<started>")) not in instance.slots:
        vm.heap.store(instance, started, UNKNOWN)  # A `threading.local` runs its constructor again in each thread.
        if instance.cls.find("__init__"):
            calls.call_method(vm, instance, "__init__", Arguments(open=True), site)
    own = instance.slots.get(key)
    if own is not None and (own := present(own)) is not NOTHING:
        return variables.soften(own) if name in vm.modules.outline(site.file).changing else own
    found = instance.cls.find(name)
    if found is not None:
        return _bind(vm, found, instance, site)
    if name not in ("__init__", "__class__") and (inner := environments.wrapped(instance)):
        return inner if name == "env" else get(vm, inner, name, site)
    if entry := mappings.attribute(instance, name):
        return entry
    if name == "__dict__":
        return mappings.view_of(instance)
    if type(instance.cls.find("__getattr__")) is Function and any(
        map(mappings.holds_settings, instance.slots.values())
    ):
        if mappings.mapping_of(instance) is None:
            return calls.call_method(vm, instance, "__getattr__", Arguments([Const(name)]), site)
    if name in ("module", "unwrapped"):  # Wrappers such as DistributedDataParallel are taken as what they wrap.
        return instance
    if name == "__class__":
        return instance.cls
    base = instance.slots.get(BASE)
    inherited = _of_thing(vm, base, name) if type(base) is Thing else None
    return inherited if isinstance(inherited, Thing | Data) else Method(instance, name)


def _of_thing(vm: Machine, thing: Thing, name: str) -> Value:
    if own := thing.slots.get(slot(vm, thing, name)):
        return present(own)
    if name == "columns" and thing.type.startswith("pandas."):
        return Items("list", STR)
    if thing.type.endswith("ModuleDict") and type(layers := thing.arguments.first) is Items:
        return layers.entries.get(name) or Method(thing, name)
    if name == "weight" and thing.type.startswith("torch."):
        return Data("parameter")
    return Method(thing, name)


def _bind(vm: Machine, found: Value, receiver: Value, site: Site) -> Value:
    function = found
    while type(function) is Within:
        function = function.callee
    if type(function) is not Function or function.binding == "staticmethod":
        return found
    if function.binding == "classmethod":
        return Partial(found, Arguments([receiver.cls if type(receiver) is Instance else receiver]))
    if type(receiver) is Class:
        return found
    if function.binding == "property":
        return calls.call(vm, found, Arguments([receiver]), site)
    return Partial(found, Arguments([receiver]))
