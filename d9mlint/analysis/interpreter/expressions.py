"""The value of each kind of expression."""

import ast
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from d9mlint.analysis import strings
from d9mlint.analysis.effects import Mark
from d9mlint.analysis.interpreter import (
    attributes,
    calls,
    clocks,
    decisions,
    definitions,
    mappings,
    operators,
    ops,
    order_effects,
    sequences,
    variables,
)
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.models import lookups, options
from d9mlint.analysis.names import dotted
from d9mlint.analysis.settings import paths
from d9mlint.analysis.values import (
    ABSENT,
    BOOL,
    INT,
    ITEM,
    NONE,
    OPEN,
    ORDER,
    STR,
    UNKNOWN,
    Arguments,
    Const,
    Data,
    Disorder,
    Items,
    Ref,
    Scope,
    Value,
    clock_in,
    join,
    kind_of,
    taint_of,
    text_of,
)

_CUDA = re.compile(r"cuda(:.*)?")
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_CONTAINERS = {
    ast.List: "list",
    ast.ListComp: "list",
    ast.Tuple: "tuple",
    ast.Set: "set",
    ast.SetComp: "set",
    ast.DictComp: "dict",
    ast.GeneratorExp: "iterator",
}


def evaluate(vm: Machine, node: ast.expr) -> Value:
    handler = _HANDLERS.get(type(node))
    return handler(vm, node) if handler else UNKNOWN


def arguments_of(vm: Machine, node: ast.Call) -> Arguments:
    arguments = Arguments([], {}, False, node)
    for argument in node.args:
        if type(argument) is not ast.Starred:
            value = evaluate(vm, argument)
            if not arguments.open:
                arguments.positional.append(value)
            continue
        values = evaluate(vm, argument.value)
        if type(values) is Items and values.exact is not None and values.kind != "set":
            arguments.positional += values.exact
        else:
            # The items stand in for the positions, so that `Sequential(*layers)` still holds its layers.
            item, disorder = sequences.iterate(vm, values, vm.site(argument.value))
            arguments.keywords["*"] = Items("list", item, disorder)
            arguments.open = True
    for keyword in node.keywords:
        value = evaluate(vm, keyword.value)
        if keyword.arg:
            arguments.keywords[keyword.arg] = value
            continue
        mapping = sequences.as_mapping(value)
        arguments.keywords.update({key: entry for key, entry in mapping.entries.items() if isinstance(key, str)})
        arguments.open |= OPEN in mapping.slots or ITEM in mapping.slots
    return arguments


def _constant(vm: Machine, node: ast.Constant) -> Value:
    value = node.value
    if type(value) is str:
        if value.startswith("cuda") and _CUDA.fullmatch(value):
            vm.emit(Mark("gpu", vm.site(node), "torch"))
        return Const(value)
    return Const(value, vm.site(node))


def _name(vm: Machine, node: ast.Name) -> Value:
    value = variables.load(vm, node.id)
    return ops.located(vm, value, node) if type(value) is Ref else value


def _attribute(vm: Machine, node: ast.Attribute) -> Value:
    value = attributes.get(vm, evaluate(vm, node.value), node.attr, vm.site(node))
    return ops.located(vm, value, node) if type(value) is Ref else value


def _call(vm: Machine, node: ast.Call) -> Value:
    if type(node.func) is ast.Attribute:
        receiver = evaluate(vm, node.func.value)
        if vm.tables.has_equivalent(f"?.{node.func.attr}"):
            ops.note_operand(vm, node, receiver)
        if type(receiver) is not Ref:
            name, arguments = node.func.attr, arguments_of(vm, node)
            result = calls.call_method(vm, receiver, name, arguments, vm.site(node))
            return paths.called(name, receiver, arguments, result) if name in paths.CALLS else result
        callee = attributes.get(vm, receiver, node.func.attr, vm.site(node))
        callee = ops.located(vm, callee, node.func) if type(callee) is Ref else callee
    else:
        callee = evaluate(vm, node.func)
    name, arguments = callee.name.rpartition(".")[2] if type(callee) is Ref else "", arguments_of(vm, node)
    result = calls.call(vm, callee, arguments, vm.site(node))
    return paths.called(name, None, arguments, result) if name in paths.CALLS else result


def _subscript(vm: Machine, node: ast.Subscript) -> Value:
    if type(node.value) is ast.Attribute and node.value.attr == "modules" and dotted(node.value) == "sys.modules":
        return lookups.loaded_module(vm, evaluate(vm, node.slice), vm.site(node))
    return sequences.get_item(vm, evaluate(vm, node.value), evaluate(vm, node.slice), vm.site(node))


def _slice(vm: Machine, node: ast.Slice) -> Value:
    bounds = [evaluate(vm, part) for part in (node.lower, node.upper, node.step) if part]
    return sequences.PART if bounds else sequences.WHOLE


def _binary(vm: Machine, node: ast.BinOp) -> Value:
    chain = [node]
    while type(chain[-1].left) is ast.BinOp:  # Generated code has sums of thousands of terms.
        chain.append(chain[-1].left)
    value = evaluate(vm, chain[-1].left)
    operands = [value]
    for link in reversed(chain):
        right = evaluate(vm, link.right)
        operands.append(right)
        if type(link.op) is ast.MatMult:
            ops.multiply(vm, link, value, right)
        value = operators.binary(link.op, value, right)
    return paths.operated(node.op, operands, value)


def _unary(vm: Machine, node: ast.UnaryOp) -> Value:
    value = evaluate(vm, node.operand)
    if isinstance(node.op, ast.Not):
        if type(value) is Const:
            return value.derive(not value.value)
        truth = decisions.truth(vm, value, node.operand)
        return Data("bool", None, clock_in(value)) if truth is None else Const(not truth)
    if type(value) is Const and isinstance(node.op, ast.USub) and isinstance(value.value, int | float):
        return Const(-value.value, vm.site(node)) if type(node.operand) is ast.Constant else value.derive(-value.value)
    return value if type(value) is Data else UNKNOWN


def _compare(vm: Machine, node: ast.Compare) -> Value:
    # Comparing with "cuda" moves nothing there, so a literal's own effect is skipped.
    left, *rights = (
        Const(side.value) if type(side) is ast.Constant else evaluate(vm, side)
        for side in (node.left, *node.comparators)
    )
    if len(rights) > 1:
        return BOOL
    is_membership = isinstance(node.ops[0], ast.In | ast.NotIn)
    if is_membership and type(rights[0]) is Ref and rights[0].name == "os.environ" and (name := text_of(left)):
        variable = options.variable(vm, name, Const(None), vm.site(node))
        return operators.compare(ast.IsNot() if isinstance(node.ops[0], ast.In) else ast.Is(), variable, NONE)
    if is_membership and (found := mappings.contains(vm, rights[0], left)):
        return found.derive(found.value is isinstance(node.ops[0], ast.In))
    for side in (left, rights[0]):
        if type(side) is Items and not is_membership:
            side.needs_set = True
    return clocks.comparison(node.ops[0], left, rights[0]) or operators.compare(node.ops[0], left, rights[0])


def _boolean(vm: Machine, node: ast.BoolOp, start: int = 0) -> Value:
    operand = node.values[start]
    value = evaluate(vm, operand)
    if start == len(node.values) - 1:
        return value
    is_or = isinstance(node.op, ast.Or)
    rest = partial(_boolean, vm, node, start + 1)
    vm.tested = None
    truth = decisions.truth(vm, value, operand)
    if truth is is_or:
        return value
    if truth is not None:
        return decisions.behind(vm, rest, gate=decisions.take_gate(vm))
    other = decisions.behind(vm, rest, fallback=decisions.doubt(vm, value, operand).fallback)
    if not is_or and type(other) is Const and not other.soft and not other.value:
        return other
    return join((decisions.without_none(value) if is_or else value, other, *([BOOL] if type(value) is Const else [])))


def _conditional(vm: Machine, node: ast.IfExp) -> Value:
    value = evaluate(vm, node.test)
    vm.tested = None
    truth = decisions.truth(vm, value, node.test)
    if truth is not None:
        chosen = node.body if truth else node.orelse
        return decisions.behind(vm, partial(evaluate, vm, chosen), gate=decisions.take_gate(vm))
    doubt = decisions.doubt(vm, value, node.test)

    def arm(outcome: bool) -> Value:
        decisions.narrow(vm, node.test, outcome)
        return evaluate(vm, node.body if outcome else node.orelse)

    arms = [partial(arm, True), partial(arm, False)]
    return decisions.behind(
        vm, partial(vm.either, arms, lenient=doubt.lenient, test=doubt.text), fallback=doubt.fallback
    )


def _display(vm: Machine, node: ast.List | ast.Tuple | ast.Set) -> Value:
    made = Items(_CONTAINERS[type(node)])
    values = []
    for element in node.elts:
        if type(element) is ast.Starred:
            item, disorder = sequences.iterate(vm, evaluate(vm, element.value), vm.site(element.value))
            made.slots[ITEM] = join((made.slots.get(ITEM, item), item))
            if disorder and made.kind != "set":
                made.slots[ORDER] = disorder
        else:
            values.append(evaluate(vm, element))
    made.literal = tuple(values) if len(values) <= 64 else (join(values),)
    if len(values) > 64:
        made.slots.setdefault(ITEM, made.literal[0])
    made.site = vm.site(node)
    return made


def _dict(vm: Machine, node: ast.Dict) -> Value:
    made = Items("dict")
    for key, value in zip(node.keys, node.values, strict=True):
        if key is None:
            sequences.update(vm, made, evaluate(vm, value))
        else:
            sequences.put(vm, made, evaluate(vm, key), evaluate(vm, value))
    return made


def _comprehension(vm: Machine, node: Comprehension) -> Value:
    made = Items(_CONTAINERS[type(node)])
    made.site = vm.site(node)
    outer = vm.frame.scope
    source = evaluate(vm, node.generators[0].iter)
    vm.frame.scope = Scope(outer.file, outer)
    try:
        if type(node) is ast.DictComp and len(node.generators) == 1 and (steps := mappings.steps_of(vm, source)):
            return _of_settings(vm, node, steps, made)
        with vm.repeatedly() as loop, order_effects.stepping(vm) as step:
            disorder = _fill(vm, node, made, node.generators, source) or step.disorder
    finally:
        vm.frame.scope = outer
    if disorder and made.kind != "set":
        made.slots[ORDER] = disorder
    if disorder and order_effects.draws(loop.body, disorder):
        vm.expose(disorder, made.site)
    return made


def _of_settings(vm: Machine, node: ast.DictComp, steps: list[tuple[Value, bool]], made: Items) -> Items:
    """A dict that is made from settings, entry by entry."""
    clause = node.generators[0]
    made.slots[mappings.ORIGIN] = mappings.Origin()
    with vm.repeatedly(), vm.unrolled():
        for item, is_sure in steps:
            variables.assign(vm, clause.target, item)
            tests = [evaluate(vm, test) for test in clause.ifs]  # An option counts with its default here.
            if not any(type(test) is Const and not test.value for test in tests):
                key, value = evaluate(vm, node.key), evaluate(vm, node.value)
                is_kept = is_sure and all(type(test) is Const for test in tests)
                sequences.put(vm, made, key, value if is_kept else join((value, ABSENT)))
    return made


def _fill(
    vm: Machine, node: Comprehension, made: Items, clauses: Sequence[ast.comprehension], source: Value
) -> Disorder | None:
    item, disorder = sequences.iterate(vm, source, vm.site(clauses[0].iter))
    is_nested = len(node.generators) > 1  # Then a counter takes each of its values many times.
    variables.assign(vm, clauses[0].target, INT if is_nested and item is sequences.COUNTER else item)
    for test in clauses[0].ifs:
        evaluate(vm, test)
        decisions.narrow(vm, test, True)
    if len(clauses) > 1:
        inner = _fill(vm, node, made, clauses[1:], evaluate(vm, clauses[1].iter))
        return disorder or inner
    if isinstance(node, ast.DictComp):
        key = evaluate(vm, node.key)
        sequences.put(vm, made, Data(kind_of(key)) if type(key) is Const else key, evaluate(vm, node.value))
    else:
        made.slots[ITEM] = evaluate(vm, node.elt)
    return disorder


def _formatted(vm: Machine, node: ast.JoinedStr) -> Value:
    parts = [evaluate(vm, part.value if isinstance(part, ast.FormattedValue) else part) for part in node.values]
    for part in parts:
        if type(part) is Items and part.order and dotted(getattr(vm.site(node).parent, "func", node)) == "print":
            vm.expose(part.order, vm.site(node))
    taint = taint_of(*parts)
    is_plain = not any(type(p) is ast.FormattedValue and (p.format_spec or p.conversion > 0) for p in node.values)
    text = Data("str", None, taint) if taint else (strings.concatenated(parts) if is_plain else None) or STR
    return paths.formatted(parts, text)


def _named(vm: Machine, node: ast.NamedExpr) -> Value:
    value = evaluate(vm, node.value)
    variables.assign(vm, node.target, value)
    return value


def _yield(vm: Machine, node: ast.Yield | ast.YieldFrom) -> Value:
    frame = vm.frame
    value = evaluate(vm, node.value) if node.value else NONE
    disorder = None
    if isinstance(node, ast.YieldFrom):
        value, disorder = sequences.iterate(vm, value, vm.site(node.value))
    if frame.yields is None:
        frame.yields = Items("iterator")
        frame.yields.born = frame.scope.born
    sequences.append(vm, frame.yields, value, disorder)
    if frame.function and frame.function.binding == "contextmanager":
        vm.emit(Mark("yield", vm.site(node)))
    return UNKNOWN


def _inner(vm: Machine, node: ast.Await | ast.Starred) -> Value:
    return evaluate(vm, node.value)


def _lambda(vm: Machine, node: ast.Lambda) -> Value:
    return definitions.make_function(vm, node)


_HANDLERS: dict[type[ast.expr], Callable[[Machine, Any], Value]] = {
    ast.Attribute: _attribute,
    ast.Await: _inner,
    ast.BinOp: _binary,
    ast.BoolOp: _boolean,
    ast.Call: _call,
    ast.Compare: _compare,
    ast.Constant: _constant,
    ast.Dict: _dict,
    ast.DictComp: _comprehension,
    ast.GeneratorExp: _comprehension,
    ast.IfExp: _conditional,
    ast.JoinedStr: _formatted,
    ast.Lambda: _lambda,
    ast.List: _display,
    ast.ListComp: _comprehension,
    ast.Name: _name,
    ast.NamedExpr: _named,
    ast.Set: _display,
    ast.SetComp: _comprehension,
    ast.Slice: _slice,
    ast.Starred: _inner,
    ast.Subscript: _subscript,
    ast.Tuple: _display,
    ast.UnaryOp: _unary,
    ast.Yield: _yield,
    ast.YieldFrom: _yield,
}
