"""Arithmetic and comparison on abstract values."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from d9mlint.analysis import strings
from d9mlint.analysis.conditions import COMPARISONS
from d9mlint.analysis.values import (
    BOOL,
    ITEM,
    NOTHING,
    OPEN,
    ORDER,
    TENSORS,
    UNKNOWN,
    VALUE,
    Cell,
    Const,
    Data,
    Items,
    Module,
    Partial,
    Ref,
    Union,
    Value,
    join,
    kind_of,
    rank_of,
    spread,
    taint_of,
)

_ARITHMETIC: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_DOMINANCE = ("activation", "tensor", "batch", "array", "path", "str", "bytes", "float", "number")


def binary(op: ast.operator, left: Value, right: Value) -> Value:
    if type(left) is Const and type(right) is Const:
        fold = _ARITHMETIC.get(type(op))
        if fold and _is_small(left.value) and _is_small(right.value) and (right.value or fold is operator.add):
            return (right if right.soft else left).derive(fold(left.value, right.value))
    if text := _as_text(op, left, right):
        return text
    containers = [option for side in (left, right) for option in spread(side) if type(option) is Items]
    if containers:
        return _combine(op, containers, left, right)
    kinds = {kind_of(left), kind_of(right)}
    if "sparse" in kinds and _stays_sparse(op, kinds):
        return Data("sparse")
    if kinds & TENSORS:
        is_data = kinds <= {"batch", "indices", "int", "float"}
        kinds.add("batch" if is_data else "activation" if "parameter" in kinds else "tensor")
    kind = next((kind for kind in _DOMINANCE if kind in kinds), "int" if kinds <= {"int", "bool"} else "")
    if kind == "int" and isinstance(op, ast.Div):
        kind = "float"
    ranks = [rank_of(side) for side in (left, right) if kind_of(side) not in ("int", "float")]
    rank = None if None in ranks or isinstance(op, ast.MatMult) else max(filter(None, ranks), default=None)
    taint = taint_of(left, right)
    return Data(kind, rank, taint) if kind or taint else UNKNOWN


def compare(op: ast.cmpop, left: Value, right: Value) -> Value:
    if type(left) is Union:
        return join(compare(op, option, right) for option in left.options) if left.options else BOOL
    if type(left) is Ref and type(right) is Ref and left.name.startswith("builtins."):
        return Const((left.name == right.name) is isinstance(op, ast.Is | ast.Eq))
    if type(left) is not Const:
        is_something = isinstance(left, Cell | Partial | Module) or (type(left) is Data and left.kind)
        if isinstance(op, ast.Is | ast.IsNot) and type(right) is Const and right.value is None:
            if type(left) is Data and left.kind == "absent":
                return BOOL
            if is_something or (type(left) is Ref and "." not in left.name):
                return Const(isinstance(op, ast.IsNot))
        return BOOL
    if type(right) is Items and right.kind == "dict" and isinstance(op, ast.In | ast.NotIn):
        entry = right.entries.get(left.value)
        return left.derive(isinstance(op, ast.In)) if entry and kind_of(entry) not in ("", "absent") else BOOL
    if type(right) is Items and right.exact and all(type(item) is Const for item in right.exact):
        right = Const(tuple(item.value for item in right.exact if type(item) is Const))
    if type(right) is not Const:
        return BOOL
    try:
        result = COMPARISONS[type(op)](left.value, right.value)
    except TypeError:
        return BOOL
    if left.option and left.value is not None and right.value is None:
        return Const(result)  # No command line turns a default into None.
    return (right if right.soft else left).derive(result)


def _as_text(op: ast.operator, left: Value, right: Value) -> Value | None:
    if kind_of(left) != "str" or taint_of(left, right):
        return None
    if isinstance(op, ast.Mod):
        return strings.formatted(left, right.exact or () if type(right) is Items else (right,))
    return strings.concatenated((left, right)) if isinstance(op, ast.Add) else None


def _stays_sparse(op: ast.operator, kinds: set[str]) -> bool:
    return kinds == {"sparse"} or (isinstance(op, ast.Mult | ast.Div) and kinds <= {"sparse", "int", "float"})


def _is_small(number: object) -> bool:
    return isinstance(number, int | float) and abs(number) < 2**64


def _combine(op: ast.operator, containers: list[Items], left: Value, right: Value) -> Value:
    first = containers[0]
    if isinstance(op, ast.Mod):
        return Data(kind_of(left), None, taint_of(first.item))
    if {kind_of(left), kind_of(right)} & {"array", *TENSORS} or isinstance(op, ast.MatMult | ast.Div):
        return Data("tensor" if {kind_of(left), kind_of(right)} & TENSORS else "array")
    is_set = isinstance(op, ast.BitOr | ast.BitAnd | ast.BitXor | ast.Sub) and first.kind != "dict"
    result = Items("set" if is_set else first.kind)
    for container in containers:
        container.needs_set |= is_set
        if container.order and not is_set:
            result.slots[ORDER] = container.order
    if first.kind == "dict":
        for container in containers:
            result.slots.update(container.slots)
        if not (type(left) is Items and type(right) is Items):
            result.slots = {OPEN: UNKNOWN, ITEM: UNKNOWN, VALUE: UNKNOWN}
        return result
    sides = (left,) if isinstance(op, ast.Sub) else (left, right)
    keeps_unknown = isinstance(op, ast.Add | ast.BitOr | ast.BitXor | ast.Sub)
    unknown = UNKNOWN if keeps_unknown else NOTHING
    result.slots[ITEM] = join(o.item if type(o) is Items else unknown for side in sides for o in spread(side))
    return result
