"""Calls: binding arguments, reading a function once per set of them, and making objects."""

import ast
from collections.abc import Callable
from contextlib import nullcontext

from d9mlint.analysis import strings
from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.effects import Call, Effects, Loop, Mark
from d9mlint.analysis.interpreter import (
    attributes,
    budget,
    contexts,
    definitions,
    expressions,
    library,
    mappings,
    ops,
    statements,
    unseen,
    usage,
    variables,
)
from d9mlint.analysis.interpreter.machine import Frame, Machine
from d9mlint.analysis.models import containers, environments, lookups, text
from d9mlint.analysis.names import SEEDING, dotted
from d9mlint.analysis.values import (
    ABSENT,
    BASE,
    ITEM,
    NONE,
    OPEN,
    PICKED,
    UNKNOWN,
    VALUE,
    Arguments,
    Cell,
    Class,
    Const,
    Data,
    Function,
    Instance,
    Items,
    Method,
    Module,
    Partial,
    Ref,
    Scope,
    Super,
    Thing,
    Union,
    Value,
    Within,
    fingerprint,
    join,
    present,
)
from d9mlint.source.files import Site

_DEEPEST = 400  # Nested calls. Deeper code is not read, and may have seeded.
_AS_IT_IS = nullcontext()
_NEAR = 2  # How deep a library's calls are followed where they have no lead.


def call(vm: Machine, callee: Value, arguments: Arguments, site: Site) -> Value:
    if type(callee) is Ref:
        return ops.call(vm, callee, arguments, site)
    if type(callee) is Function:
        return _call_function(vm, callee, arguments, site)
    if type(callee) is Partial:
        given = callee.arguments
        positional, keywords = given.positional + arguments.positional, given.keywords | arguments.keywords
        return call(vm, callee.callee, Arguments(positional, keywords, given.open or arguments.open), site)
    if type(callee) is Class:
        return _instantiate(vm, callee, arguments, site)
    if type(callee) is Union:
        return _dispatch(vm, callee, lambda option: call(vm, option, arguments, site), site)
    if type(callee) is Method:
        return _call_foreign(vm, callee.receiver, callee.name, arguments, site)
    if type(callee) is Within:
        with contexts.entered(vm, callee.manager, site):
            return call(vm, callee.callee, arguments, site)
    if type(callee) is Instance:
        method = next((name for name in ("__call__", "forward", "call") if callee.cls.find(name)), None)
        if method and type(callee.cls.find(method)) is not Instance:
            return call_method(vm, callee, method, arguments, site)
        callee = callee.slots.get(BASE, UNKNOWN)
    unseen.note_layer(vm, callee, site)
    if type(callee) is Thing:
        return library.call_object(vm, callee, arguments, site)
    name = dotted(site.node.func) if isinstance(site.node, ast.Call) else ""
    if callee is PICKED:
        vm.doubt(site, Reason.CODE)
    elif name == "_seed" and lookups.run_magic(vm, site):
        return NONE
    return library.call_unknown(vm, name.rpartition(".")[2], arguments, site)


def call_method(vm: Machine, receiver: Value, name: str, arguments: Arguments, site: Site) -> Value:
    if type(receiver) is Union:
        return _dispatch(vm, receiver, lambda option: call_method(vm, option, name, arguments, site), site)
    if receiver is PICKED and not any(hasattr(kind, name) for kind in (str, list, dict)):  # `eval` mostly gives data.
        return call(vm, lookups.defined_anywhere(vm, name, site), arguments, site)
    if isinstance(receiver, Ref | Module | Instance | Class | Super | Thing | Function):
        callee = attributes.get(vm, receiver, name, site)
        if callee is not UNKNOWN:
            return call(vm, callee, arguments, site)
    return _call_foreign(vm, receiver, name, arguments, site)


def _dispatch(vm: Machine, choices: Union, action: Callable[[Value], Value], site: Site) -> Value:
    steps = budget.steps(vm, choices, action, site)
    return vm.either(steps) if len(steps) > 1 else steps[0]() if steps else UNKNOWN


def _call_foreign(vm: Machine, receiver: Value, name: str, arguments: Arguments, site: Site) -> Value:
    """A method that no class of the project defines."""
    if type(receiver) is Items:
        return containers.call_method(vm, receiver, name, arguments, site)
    if folded := strings.call_method(receiver, name, arguments):
        return folded
    if isinstance(receiver, Const | Data | Method) and (
        result := text.call_method(vm, receiver, name, arguments, site)
    ):
        return result
    if type(receiver) is Class and name in ("__init__", "__init_subclass__"):
        return NONE
    if type(receiver) is Class and name == "__subclasses__":
        return Items("list", join(cls for cls, _ in vm.classes.values() if receiver in cls.lineage[1:]))
    if mapping := mappings.mapping_of(receiver):
        if name == "__init__":
            arguments = Arguments(arguments.positional[:1], arguments.keywords, arguments.open)
        return containers.call_method(vm, mapping, name.replace("__init__", "update"), arguments, site)
    if type(receiver) is Instance:
        if name == "__init__":
            _make_base(vm, receiver, arguments, site)
            return NONE
        if name == "add_module":
            vm.heap.add(receiver, "<modules>", arguments.get(1, "module") or UNKNOWN)
        elif name == "register_buffer" and type(key := arguments.first) is Const:
            vm.heap.store(receiver, key.value, arguments.get(1, "tensor") or UNKNOWN)
    if type(receiver) is Class and receiver.foreign and name.startswith(("load", "from_")):
        library.call_method(vm, receiver, name, arguments, site)
        return _instantiate(vm, receiver, Arguments(open=True), site, restored=True)
    return library.call_method(vm, receiver, name, arguments, site)


def _call_function(vm: Machine, function: Function, arguments: Arguments, site: Site) -> Value:
    if mappings.walks_settings(vm, function, arguments.values()):
        result, effects = _read(vm, function, arguments)
        if not (type(result) is Items and result.kind == "iterator"):
            vm.out += [Call(effects, site, function)] if effects else []
            return result
    with vm.unrolled(False) if vm.now.unrolling else _AS_IT_IS:
        return _call_within_bounds(vm, function, arguments, site)


def _call_within_bounds(vm: Machine, function: Function, arguments: Arguments, site: Site) -> Value:
    if function in vm.active:
        # One more pass, with arguments that decide nothing, stands for all the deeper ones.
        if function in vm.recursive:
            return UNKNOWN
        vm.recursive.add(function)
        kept: list[Value] = [value if isinstance(value, Cell) else UNKNOWN for value in arguments.positional]
        arguments = Arguments(kept, {}, open=True)
    if len(vm.active) > _DEEPEST:
        vm.doubt(site, Reason.BUDGET, function.name, seeds=True)
        return UNKNOWN
    now, node = vm.now, function.node
    known = now.summaries
    if known.leads and len(vm.active) >= _NEAR and not known.leads.in_code(function.scope.file, node):
        return UNKNOWN
    given = (*map(fingerprint, arguments.values()), *arguments.keywords, arguments.open)
    key = (function, site.node, given, now.walks, now.thread, now.fallback, now.looping > 0)
    summary = known.by_call.get(key)
    if summary is None:
        # A module's own statements run once each, so what they call directly is always read.
        is_top_level = len(vm.active) == now.depth and not now.looping
        # So is what registers a class as its module loads, or a registry would hold only its first few.
        registers = now.importing and function.owner and any(type(v) is Class for v in arguments.positional[1:])
        has_room = known.has_room_for(function) and not vm.has_read_enough_of(function)
        if is_top_level or registers or has_room or budget.must_read(vm, function, arguments):
            known.counts.update((function, node))
            vm.reads += 1
            summary = known.by_call[key] = _read(vm, function, arguments)
            budget.remember(vm, function, arguments, summary)
        else:
            summary = budget.borrow(vm, function, arguments, site)
    result, effects = summary
    if type(result) is Items and result.kind == "iterator" and result.site and result.site.node is node:
        result.deferred = Call(effects, site, function) if effects else None
    elif effects:
        vm.emit(Call(effects, site, function))
    return result


def _read(vm: Machine, function: Function, arguments: Arguments) -> tuple[Value, Effects]:
    node = function.node
    frame = Frame(_bind(function, arguments), function)
    effects: Effects = []
    in_program = vm.now.summaries.leads is None
    if in_program and SEEDING.search(" ".join([function.name, *function.parameters])):
        effects.append(Mark("seed-helper", Site(function.scope.file, node)))
    saved = vm.frame, vm.out
    vm.frame, vm.out = frame, effects
    vm.active.append(function)
    vm.reached.add(node)
    try:
        for name, value in frame.scope.slots.items():
            if in_program and type(value) in (Const, Instance, Items):
                variables.note_seed(vm, name, value, vm.site(node))
        if isinstance(node, ast.Lambda):
            frame.returns.append(expressions.evaluate(vm, node.body))
        elif statements.run_block(vm, node.body) is statements.Outcome.NEXT:
            frame.returns.append(NONE)
    finally:
        vm.active.pop()
        vm.frame, vm.out = saved
    if function in vm.recursive and function not in vm.active:
        vm.recursive.discard(function)
        effects = [Loop(effects, is_recursion=True)] if effects else []
    if frame.yields is not None:
        frame.yields.site = Site(function.scope.file, node)
        frame.yields.from_manager = function.binding == "contextmanager"
        return frame.yields, effects
    return join(frame.returns or [UNKNOWN]), effects


def _bind(function: Function, arguments: Arguments) -> Scope:
    scope = Scope(function.scope.file, function.scope)
    spec = function.node.args
    positional = [*spec.posonlyargs, *spec.args]
    keywords = dict(arguments.keywords)
    for index, parameter in enumerate([*positional, *spec.kwonlyargs]):
        name = parameter.arg
        given = arguments.positional[index] if index < min(len(positional), len(arguments.positional)) else None
        value = given or keywords.pop(name, ABSENT)
        value = present(value, UNKNOWN if arguments.open else function.defaults.get(name, UNKNOWN))
        if value is UNKNOWN and parameter.annotation:
            value = definitions.annotated(parameter.annotation) or value
        scope.slots[name] = value
    starred = keywords.pop("*", None)
    if spec.vararg:
        rest = scope.slots[spec.vararg.arg] = Items.of("tuple", arguments.positional[len(positional) :])
        if arguments.open:
            rest.slots[ITEM] = starred.item if type(starred) is Items else UNKNOWN
    if spec.kwarg:
        extra = scope.slots[spec.kwarg.arg] = Items("dict")
        extra.slots.update({(name,): value for name, value in keywords.items()})
        if arguments.open:
            extra.slots.update({OPEN: UNKNOWN, ITEM: Data("str"), VALUE: UNKNOWN})
    return scope


def _instantiate(vm: Machine, cls: Class, arguments: Arguments, site: Site, *, restored: bool = False) -> Value:
    instance = Instance(cls)
    has_constructor = cls.find("__init__") is not None
    if mappings.is_dict_class(cls):
        instance.slots[BASE] = Items("dict")
    if cls.record and not has_constructor:
        _fill_fields(vm, instance, arguments, site)
        if cls.find("__post_init__"):
            call_method(vm, instance, "__post_init__", Arguments(), site)
    elif not has_constructor:
        _make_base(vm, instance, arguments, site)
    else:
        if any(row.generator and not row.seed for base in cls.foreign for row in vm.tables.rows(base)):
            _make_base(vm, instance, Arguments(), site)  # An environment need not call `super().__init__()`.
        call_method(vm, instance, "__init__", arguments, site)
    if "torch.nn.Module" in cls.foreign:
        vm.now.networks.append(instance)
    if restored:
        vm.emit(Mark("loads-weights", site))
    return environments.unwrapped(vm, instance, arguments, site) if cls.foreign else instance


def _fill_fields(vm: Machine, instance: Instance, arguments: Arguments, site: Site) -> None:
    for index, name in enumerate(instance.cls.fields):
        value = arguments.get(index, name) or ABSENT
        default = instance.cls.find(name) or UNKNOWN
        if type(default) is Thing and default.type.lower().endswith((".field", ".ib")):
            factory = default.arguments.get(None, "default_factory") or default.arguments.get(None, "factory")
            if factory and value is ABSENT and not arguments.open:
                value = call(vm, factory, Arguments(), usage.keyword_site(default, "factory"))
            default = default.arguments.get(0, "default") or UNKNOWN
        instance.slots[name] = present(value, UNKNOWN if arguments.open else default)


def _make_base(vm: Machine, instance: Instance, arguments: Arguments, site: Site) -> None:
    bases = [name for name in instance.cls.foreign if name != "?"]
    made_before = instance.slots.get(BASE)
    if type(made_before) is Items:
        _call_foreign(vm, instance, "__init__", arguments, site)
    elif bases and not (type(made_before) is Thing and made_before.stream):
        name = next((name for name in bases if vm.tables.rows(name)), bases[0])
        base = ops.call(vm, Ref(name, instance.cls.written.get(name)), arguments, site)
        if type(base) is Thing and not isinstance(base.receiver, Cell):
            base.receiver = instance
            vm.heap.store(instance, BASE, base)
