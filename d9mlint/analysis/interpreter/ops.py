"""Ops that have a deterministic equivalent: where each is written, what it works on, and calls of the equivalents."""

import ast

from d9mlint.analysis.effects import Op
from d9mlint.analysis.interpreter import library
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.values import TENSORS, Arguments, Data, Ref, Thing, Value, is_none, kind_of, spread
from d9mlint.source.files import Site


def located(vm: Machine, ref: Ref, node: ast.expr) -> Ref:
    """An op keeps the place where it was first named, however far it is then passed."""
    return Ref(ref.name, vm.site(node)) if ref.written is None and vm.tables.has_equivalent(ref.name) else ref


def call(vm: Machine, callee: Ref, arguments: Arguments, site: Site) -> Value:
    """A call of a library's function or class. An equivalent does all that its original does, but for the op."""
    original = vm.tables.original_of(callee.name)
    if not (original or callee.written):
        return library.call(vm, callee.name, arguments, site)
    start = len(vm.out)
    if original.startswith("?."):
        rest = Arguments(arguments.positional[1:], arguments.keywords, arguments.open)
        result = library.call_method(vm, arguments.first, original.removeprefix("?."), rest, site)
    else:
        result = library.call(vm, original or callee.name, arguments, site)
    if type(result) is Thing and result.site is site:
        result.written, result.is_equivalent = callee.written, bool(original)
    for op in [effect for effect in vm.out[start:] if type(effect) is Op and effect.site is site]:
        if original:
            vm.out.remove(op)
        else:
            op.written = callee.written
    return result


def multiply(vm: Machine, node: ast.BinOp, left: Value, right: Value) -> None:
    """The effects of `left @ right`."""
    note_operand(vm, node, left)
    if "other" in map(_sort_of, spread(right)):
        note_operand(vm, node, right)
    if any(kind_of(option) == "sparse" for option in spread(left)):
        library.call(vm, "?.__matmul__", Arguments([right]), vm.site(node), left)


def note_operand(vm: Machine, node: ast.expr, value: Value) -> None:
    """An equivalent takes tensors only, so a fix must know of every call, and not just of those that are reported."""
    vm.operands.setdefault(node, set()).update(_sort_of(option) for option in spread(value) if not is_none(option))


def _sort_of(value: Value) -> str:
    if type(value) is Data and value.kind in ("", "absent"):
        return "unknown"
    return "tensor" if kind_of(value) in TENSORS else "other"
