"""The effect of each kind of statement."""

import ast
import sys
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any

from d9mlint.analysis.effects import Arm, Branch, Effects, Mark, Scoped
from d9mlint.analysis.interpreter import (
    calls,
    clocks,
    contexts,
    decisions,
    definitions,
    expressions,
    imports,
    library,
    mappings,
    operators,
    order_effects,
    sequences,
    variables,
)
from d9mlint.analysis.interpreter.machine import Machine, Step
from d9mlint.analysis.models import workers
from d9mlint.analysis.modules import is_main_test, statements, targets
from d9mlint.analysis.names import dotted
from d9mlint.analysis.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Const,
    Data,
    Function,
    Instance,
    Items,
    Ref,
    Value,
    join,
    kind_of,
    spread,
)

_EXITS = {"sys.exit", "exit", "quit", "os._exit", "parser.error"}


class Outcome(Enum):
    NEXT = 0
    JUMP = 1  # `break` or `continue`
    RETURN = 2
    RAISE = 3


def run_block(vm: Machine, body: Sequence[ast.stmt]) -> Outcome:
    out = vm.out
    outcome = None
    for node in body:
        handler = _HANDLERS.get(type(node))
        outcome = handler(vm, node) if handler else None
        if outcome is not None and outcome is not Outcome.NEXT:
            break
    if vm.out is not out:  # After an early return, the rest of the block went into the other arm.
        vm.out = out
        _prune(out)
    return outcome or Outcome.NEXT


def _prune(effects: Effects) -> None:
    last = effects[-1] if effects else None
    if type(last) is Branch:
        for arm in last.arms:
            _prune(arm.body)
        if not any(arm.body for arm in last.arms):
            effects.pop()


def _fork(vm: Machine, paths: Sequence[tuple[Arm, Callable[[], Outcome]]], lenient: bool) -> Outcome:
    """Run each path from the same state, and go on from those that come back."""
    frame = vm.frame
    trials = []
    for arm, action in paths:
        outcome, writes = vm.try_arm(arm, action)
        arm.ends = outcome is Outcome.RAISE
        if not arm.ends:
            trials.append((arm, outcome, writes))
    # A path that returns leaves its mark on objects, but not on the variables of those that go on.
    vm.heap.merge([w for _, outcome, w in trials if outcome is not Outcome.RETURN], only=frame.scope)
    vm.heap.merge([writes for _, _, writes in trials], without=frame.scope)
    open_arms = [arm for arm, outcome, _ in trials if outcome is Outcome.NEXT]
    continues_in_arm = len(open_arms) == 1 and len(trials) > 1
    if continues_in_arm or any(arm.body for arm, _ in paths):
        vm.emit(Branch([arm for arm, _ in paths], lenient))
    if continues_in_arm:
        vm.out = open_arms[0].body
    return min((outcome for _, outcome, _ in trials), key=lambda outcome: outcome.value, default=Outcome.RAISE)


def _if(vm: Machine, node: ast.If) -> Outcome:
    if vm.frame.function is None and is_main_test(node.test):
        name = variables.load(vm, "__name__")
        if type(name) is Const and name.value == "__main__":
            with vm.inside(Scoped([], "main")):
                return run_block(vm, node.body)
        return run_block(vm, node.orelse)
    vm.tested = None
    value = expressions.evaluate(vm, node.test)
    if type(value) is Const and value.option and value.option.name == workers.FORK:
        child, parent = (node.body, node.orelse) if value.value else (node.orelse, node.body)
        if child:
            workers.in_child(vm, value.option.site, partial(run_block, vm, child))
            return run_block(vm, parent)
    clocks.note_if(vm, node, value)
    truth = decisions.truth(vm, value, node.test)
    if truth is not None:
        taken, skipped = (node.body, node.orelse) if truth else (node.orelse, node.body)
        gate = decisions.take_gate(vm, *_texts(vm, node, taken, skipped)) if vm.tested else None
        return decisions.behind(vm, partial(run_block, vm, taken), gate=gate)
    if dotted(node.test).endswith("TYPE_CHECKING"):
        return run_block(vm, node.orelse)
    doubt = decisions.doubt(vm, value, node.test)

    def path(outcome: bool) -> Outcome:
        decisions.narrow(vm, node.test, outcome)
        return run_block(vm, node.body if outcome else node.orelse)

    paths = [(Arm([], doubt.text), partial(path, True)), (Arm([], f"not {doubt.text}"), partial(path, False))]
    return decisions.behind(vm, partial(_fork, vm, paths, doubt.lenient), fallback=doubt.fallback)


def _texts(vm: Machine, node: ast.If, taken: list[ast.stmt], skipped: list[ast.stmt]) -> list[str]:
    function = vm.frame.function
    if taken and isinstance(taken[-1], ast.Return) and function and not isinstance(function.node, ast.Lambda):
        skipped = [*skipped, *(later for later in function.node.body if later.lineno > node.lineno)]
    return ["\n".join(vm.site(statement).text for statement in block) for block in (taken, skipped)]


def _match(vm: Machine, node: ast.Match) -> Outcome:
    expressions.evaluate(vm, node.subject)
    for case in node.cases:
        for pattern in ast.walk(case.pattern):
            if isinstance(pattern, ast.MatchAs | ast.MatchStar) and pattern.name:
                variables.store(vm, pattern.name, UNKNOWN)
    bodies = [case.body for case in node.cases]
    return _fork(vm, [(Arm(), partial(run_block, vm, body)) for body in (*bodies, [])], lenient=True)


def _for(vm: Machine, node: ast.For | ast.AsyncFor) -> Outcome:
    source = expressions.evaluate(vm, node.iter)
    exact = source.exact if type(source) is Items and source.kind in ("list", "tuple") else None
    if exact and len(exact) <= 8 and all(isinstance(item, Ref | Function) for item in exact):
        for item in exact:  # As in `for seed in (random.seed, np.random.seed): seed(0)`.
            variables.assign(vm, node.target, item)
            run_block(vm, node.body)
        return Outcome.NEXT
    if (steps := mappings.steps_of(vm, source, node.body)) is not None:
        return _for_each_setting(vm, node, steps)
    with vm.repeatedly() as loop:
        item, disorder = sequences.iterate(vm, source, vm.site(node.iter))
        if disorder and disorder.name.endswith("walk") and isinstance(node.body[-1], ast.Break | ast.Return):
            disorder = disorder if "topdown" in disorder.site.text else None  # The top folder always comes first.
        variables.assign(vm, node.target, item)
        with order_effects.stepping(vm, disorder, item) as step:
            _repeat(vm, node.body, [dotted(part) for part in getattr(node.target, "elts", [node.target])])
    return _after_loop(vm, node, step, loop.body)


def _for_each_setting(vm: Machine, node: ast.For | ast.AsyncFor, steps: list[tuple[Value, bool]]) -> Outcome:
    def step(item: Value) -> Value:
        variables.assign(vm, node.target, item)
        run_block(vm, node.body)
        return NONE

    with vm.repeatedly(), vm.unrolled():
        for item, is_sure in steps:
            if is_sure:
                step(item)
            else:
                vm.either([partial(step, item), lambda: NONE])
    return _optional(vm, node.orelse)


def _while(vm: Machine, node: ast.While) -> Outcome:
    with vm.repeatedly() as loop, order_effects.stepping(vm) as step:
        _repeat(vm, [ast.copy_location(ast.Expr(node.test), node.test), *node.body])
        clocks.note_while(vm, node, step)
    return _after_loop(vm, node, step, loop.body)


def _after_loop(vm: Machine, node: ast.For | ast.AsyncFor | ast.While, step: Step, effects: Effects) -> Outcome:
    if step.disorder and order_effects.loop_depends_on_order(vm, node, step.disorder, effects):
        vm.expose(step.disorder, vm.site(node))
    if step.deadline and clocks.does_work(vm, node, effects):
        vm.emit(Mark("time-budget", step.deadline))
    return _optional(vm, node.orelse)


def _repeat(vm: Machine, body: list[ast.stmt], fresh: Sequence[str] = ()) -> None:
    """One pass stands for all, so what the body assigns is no longer certain at its top. A `fresh` batch is."""
    scope, before = vm.frame.scope, {}
    for statement in statements(body, into_functions=False):
        for target in targets(statement):
            if type(target) is ast.Name and (value := scope.slots.get(target.id)) is not None:
                if target.id in fresh and kind_of(value) == "batch":
                    continue
                is_counter = type(statement) is ast.AugAssign and type(value) is Const
                before[target.id] = Data(kind_of(value)) if is_counter else variables.soften(value)
                vm.heap.store(scope, target.id, before[target.id])
    vm.frame.loops += 1
    run_block(vm, body)
    vm.frame.loops -= 1
    for name, value in before.items():
        if any(type(option) is Const for option in spread(value)):
            vm.heap.store(scope, name, join((variables.soften(scope.slots[name]), value)))


def _optional(vm: Machine, body: list[ast.stmt]) -> Outcome:
    if not body:
        return Outcome.NEXT
    return _fork(vm, [(Arm(), partial(run_block, vm, body)), (Arm(), lambda: Outcome.NEXT)], lenient=True)


def _try(vm: Machine, node: ast.Try) -> Outcome:
    if fallback := _handler_for_missing_library(vm, node):
        blocks = ([*node.body, *node.orelse], fallback.body)
        outcome = _fork(vm, [(Arm(), partial(run_block, vm, block)) for block in blocks], lenient=False)
        run_block(vm, node.finalbody)
        return outcome
    outcome = run_block(vm, [*node.body, *node.orelse])
    handlers = [] if isinstance(node.body[0], ast.Import | ast.ImportFrom) else node.handlers
    if handlers:
        paths: list[tuple[Arm, Callable[[], Outcome]]] = [(Arm(), lambda: outcome)]
        for handler in handlers:
            if handler.name:
                variables.store(vm, handler.name, UNKNOWN)
            paths.append((Arm(), partial(run_block, vm, handler.body)))
        outcome = _fork(vm, paths, lenient=True)
    final = run_block(vm, node.finalbody)
    return outcome if final is Outcome.NEXT else final


def _handler_for_missing_library(vm: Machine, node: ast.Try) -> ast.ExceptHandler | None:
    """Where a `try` starts by importing a library that may well be missing. One that we know is taken to be there."""
    first = node.body[0]
    if not (node.handlers and isinstance(first, ast.Import | ast.ImportFrom)):
        return None
    name = first.names[0].name if isinstance(first, ast.Import) else first.module or ""
    level = first.level if isinstance(first, ast.ImportFrom) else 0
    is_there = name.partition(".")[0] in sys.stdlib_module_names or vm.tables.library_of(name)
    return None if is_there or vm.modules.resolve(vm.frame.scope.file.path, name, level) else node.handlers[0]


def _with(vm: Machine, node: ast.With | ast.AsyncWith, index: int = 0) -> Outcome:
    if index == len(node.items):
        return run_block(vm, node.body)
    item = node.items[index]
    with contexts.entered(vm, expressions.evaluate(vm, item.context_expr), vm.site(item.context_expr)) as value:
        if item.optional_vars:
            variables.assign(vm, item.optional_vars, value)
        return _with(vm, node, index + 1)


def _assign(vm: Machine, node: ast.Assign) -> None:
    value = expressions.evaluate(vm, node.value)
    for target in node.targets:
        variables.assign(vm, target, value)
        if type(target) is ast.Name and type(value) in (Const, Instance, Items) and vm.frame.cls is None:
            variables.note_seed(vm, target.id, value, vm.site(node))


def _annotated_assign(vm: Machine, node: ast.AnnAssign) -> None:
    if node.value:
        value = expressions.evaluate(vm, node.value)
        variables.assign(
            vm, node.target, definitions.annotated(node.annotation) or value if value is UNKNOWN else value
        )


def _augmented_assign(vm: Machine, node: ast.AugAssign) -> None:
    old, change = expressions.evaluate(vm, node.target), expressions.evaluate(vm, node.value)
    if type(old) is Items and old.kind != "tuple":
        old.needs_set = True
        if old.kind == "dict":
            sequences.update(vm, old, change)
        elif isinstance(node.op, ast.Add | ast.BitOr):
            sequences.append(vm, old, *sequences.iterate(vm, change, vm.site(node.value)))
        return
    if type(old) is Instance:
        if old.cls.find(method := f"__i{type(node.op).__name__.lower()[:3]}__"):
            calls.call_method(vm, old, method, Arguments([change]), vm.site(node))
        return
    new = operators.binary(node.op, old, change)
    if type(new) is Const and (vm.now.looping or type(node.target) is not ast.Name):
        new = Data(kind_of(new))
    if vm.now.walks and type(node.target) is ast.Attribute:
        order_effects.accumulate(vm, expressions.evaluate(vm, node.target.value), new, vm.site(node))
    variables.assign(vm, node.target, new)


def _expression(vm: Machine, node: ast.Expr) -> Outcome | None:
    if type(node.value) is ast.Constant:
        return None
    library.discard(vm, expressions.evaluate(vm, node.value), vm.site(node.value))
    return Outcome.RAISE if type(node.value) is ast.Call and dotted(node.value.func) in _EXITS else None


def _assert(vm: Machine, node: ast.Assert) -> None:
    with vm.inside(Scoped([], "assert")):
        expressions.evaluate(vm, node.test)
    decisions.narrow(vm, node.test, True)


def _return(vm: Machine, node: ast.Return) -> Outcome:
    value: Value = expressions.evaluate(vm, node.value) if node.value else NONE
    vm.frame.returns.append(value)
    return Outcome.RETURN


def _declare(vm: Machine, node: ast.Global | ast.Nonlocal) -> None:
    scope = vm.frame.scope
    for name in node.names:
        owner = scope.module if isinstance(node, ast.Global) else scope.parent
        while owner and owner.parent and name not in owner.slots:
            owner = owner.parent
        scope.outer = {**(scope.outer or {}), name: owner or scope}


_HANDLERS: dict[type[ast.stmt], Callable[[Machine, Any], Outcome | None]] = {
    ast.AnnAssign: _annotated_assign,
    ast.Assert: _assert,
    ast.Assign: _assign,
    ast.AsyncFor: _for,
    ast.AsyncFunctionDef: lambda vm, node: definitions.define_function(vm, node),
    ast.AsyncWith: _with,
    ast.AugAssign: _augmented_assign,
    ast.Break: lambda vm, node: Outcome.JUMP,
    ast.ClassDef: lambda vm, node: definitions.define_class(vm, node),
    ast.Continue: lambda vm, node: Outcome.JUMP,
    ast.Expr: _expression,
    ast.For: _for,
    ast.FunctionDef: lambda vm, node: definitions.define_function(vm, node),
    ast.Global: _declare,
    ast.If: _if,
    ast.Import: lambda vm, node: imports.run_import(vm, node),
    ast.ImportFrom: lambda vm, node: imports.run_import_from(vm, node),
    ast.Match: _match,
    ast.Nonlocal: _declare,
    ast.Raise: lambda vm, node: Outcome.RAISE,
    ast.Return: _return,
    ast.Try: _try,
    getattr(ast, "TryStar", ast.Try): _try,
    ast.While: _while,
    ast.With: _with,
}
