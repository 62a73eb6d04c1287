"""`def`, `class`, and what decorators make of them."""

import ast

from d9mlint.analysis.interpreter import calls, expressions, statements, variables
from d9mlint.analysis.interpreter.machine import Frame, Machine
from d9mlint.analysis.names import dotted
from d9mlint.analysis.values import (
    ITEM,
    VALUE,
    Arguments,
    Class,
    Const,
    Data,
    Function,
    FunctionNode,
    Instance,
    Items,
    Method,
    Partial,
    Ref,
    Scope,
    Thing,
    Union,
    Value,
    Within,
)

_BINDINGS = {
    "builtins.staticmethod": "staticmethod",
    "builtins.classmethod": "classmethod",
    "builtins.property": "property",
    "functools.cached_property": "property",
    "contextlib.contextmanager": "contextmanager",
}
_NO_BEHAVIOUR = ("builtins.object", "abc.ABC", "typing.Generic", "typing.Protocol")
_SCALARS = {"str": "str", "int": "int", "float": "float", "Path": "path", "Tensor": "tensor"}
_CONTAINERS = {"list": "list", "sequence": "list", "iterable": "list", "set": "set", "frozenset": "set", "dict": "dict"}


def make_function(vm: Machine, node: FunctionNode) -> Function:
    spec = node.args
    defaults = {}
    if spec.defaults or spec.kw_defaults:
        positional = [*spec.posonlyargs, *spec.args]
        pairs = zip(positional[len(positional) - len(spec.defaults) :], spec.defaults, strict=True)
        for parameter, default in (*pairs, *zip(spec.kwonlyargs, spec.kw_defaults, strict=True)):
            if default is not None:
                defaults[parameter.arg] = expressions.evaluate(vm, default)
    return Function(node, vm.frame.enclosing or vm.frame.scope, defaults)


def define_function(vm: Machine, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
    function = vm.functions[node] = make_function(vm, node)
    function.owner = vm.frame.cls
    if function.owner:
        vm.methods.setdefault(node.name, {})[node] = function
    if not any(dotted(decorator).endswith((".setter", ".deleter")) for decorator in node.decorator_list):
        variables.store(vm, node.name, _decorate(vm, function, node.decorator_list))


def define_class(vm: Machine, node: ast.ClassDef) -> None:
    cls = Class(node.name)
    for expression in node.bases:
        base = expressions.evaluate(vm, expression.value if isinstance(expression, ast.Subscript) else expression)
        base = base.options[0] if type(base) is Union and base.options else base
        if type(base) is Class:
            cls.lineage = [known for known in cls.lineage if known not in base.lineage] + base.lineage
            cls.foreign += base.foreign
            cls.written = base.written | cls.written
            cls.fields += base.fields
            cls.record |= base.record
        elif not (type(base) is Ref and base.name in _NO_BEHAVIOUR):
            cls.foreign.append(base.name if type(base) is Ref else "?")
            cls.written[cls.foreign[-1]] = base.written if type(base) is Ref else None
            cls.foreign += vm.tables.bases(cls.foreign[-1])
    outer = vm.frame
    vm.frame = Frame(Scope(outer.scope.file, outer.scope), cls=cls, enclosing=outer.enclosing or outer.scope)
    try:
        statements.run_block(vm, node.body)
        cls.slots = vm.frame.scope.slots
    finally:
        vm.frame = outer
    fields = [s.target.id for s in node.body if isinstance(s, ast.AnnAssign) and isinstance(s.target, ast.Name)]
    cls.fields = list(dict.fromkeys([*cls.fields, *fields]))
    cls.record |= bool(fields and (node.decorator_list or cls.foreign))
    cls.compared = bool(node.decorator_list) and not any("eq=False" in ast.unparse(d) for d in node.decorator_list)
    if any(base.startswith("enum.") for base in cls.foreign):
        for name, value in cls.slots.items():
            if not isinstance(value, Function):
                member = cls.slots[name] = Instance(cls)
                member.slots.update(name=Const(name), value=value if type(value) is Const else Data())
    vm.classes[node] = (cls, vm.site(node))
    if type(hook := cls.find("__init_subclass__", after=cls)) is Function:
        keywords = {keyword.arg: expressions.evaluate(vm, keyword.value) for keyword in node.keywords if keyword.arg}
        keywords.pop("metaclass", None)
        calls.call(vm, hook, Arguments([cls], keywords), vm.site(node))
    variables.store(vm, node.name, _decorate(vm, cls, node.decorator_list))


def annotated(annotation: ast.expr | None) -> Value | None:
    """What a type annotation says of a value that is otherwise unknown."""
    if isinstance(annotation, ast.Subscript):
        kind = _CONTAINERS.get(dotted(annotation.value).rpartition(".")[2].lower())
        if kind is None:
            return None
        parts = annotation.slice.elts if isinstance(annotation.slice, ast.Tuple) else [annotation.slice]
        made = Items(kind)
        made.slots.update(zip((ITEM, VALUE), (annotated(part) or Data() for part in parts), strict=False))
        return made
    kind = _SCALARS.get(dotted(annotation).rpartition(".")[2]) if annotation else None
    return Data(kind) if kind else None


def _decorate(vm: Machine, defined: Function | Class, decorators: list[ast.expr]) -> Value:
    value: Value = defined
    for node in reversed(decorators):
        decorator = expressions.evaluate(vm, node)
        if type(decorator) is Ref and decorator.name in _BINDINGS:
            if type(value) is Function:
                value.binding = _BINDINGS[decorator.name]
            continue
        vm.escaped.add(defined)
        if (type(decorator) is Items and decorator.from_manager) or (
            type(decorator) is Thing and any(row.scope for row in decorator.rows)
        ):
            value = Within(value, decorator)
        elif isinstance(decorator, Function | Partial | Class | Instance) or _is_modelled(vm, decorator):
            result = calls.call(vm, decorator, Arguments([value]), vm.site(node))
            if isinstance(result, Function | Partial | Class | Instance | Within | Thing):
                value = result
    return value


def _is_modelled(vm: Machine, decorator: Value) -> bool:
    """A library's decorator is taken to leave the function as it is, unless a table says otherwise."""
    if type(decorator) is Method and type(decorator.receiver) is Thing:
        name = f"{decorator.receiver.type}.{decorator.name}"
    else:
        name = decorator.name if type(decorator) is Ref else ""
    return any(row.does for row in vm.tables.rows(name))
