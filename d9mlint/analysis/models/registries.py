"""Code that is picked by a name which is not known: it may be any that the project offers there."""

from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.values import (
    PICKED,
    STR,
    UNKNOWN,
    VALUE,
    Class,
    Function,
    Items,
    Module,
    Value,
    join,
)


def offered_by(vm: Machine, module: Value, *, is_only: bool = True) -> Value:
    """Any of a module's classes, or if it has none, of its functions. The only candidate offers its own ones too."""
    if type(module) is not Module or module.scope is None:
        return UNKNOWN
    vm.escaped.update(module.scope.slots.values())
    if vm.now.summaries.leads:
        return UNKNOWN
    public = [value for name, value in module.scope.slots.items() if not name.startswith("_")]
    classes = [value for value in public if type(value) is Class]
    functions = [f for f in public if type(f) is Function and (not classes or (is_only and f.scope is module.scope))]
    return join([*classes, *functions, UNKNOWN if classes or functions else PICKED])


def as_dict(vm: Machine, module: Module) -> Items:
    """`module.__dict__`, for a lookup by name."""
    made = Items("dict", STR)
    made.slots[VALUE] = offered_by(vm, module)
    return made
