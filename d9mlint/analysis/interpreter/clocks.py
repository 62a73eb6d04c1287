"""Loops that stop when a clock says so, and so do another amount of work in each run."""

import ast
import math
from functools import partial

from d9mlint.analysis.effects import Arm, Draw, Effects, Forward, Mark, flatten
from d9mlint.analysis.interpreter import expressions, order_effects, variables
from d9mlint.analysis.interpreter.machine import Machine, Step
from d9mlint.analysis.modules import statements
from d9mlint.analysis.names import dotted
from d9mlint.analysis.values import UNKNOWN, Const, Data, FunctionNode, Value, clock_in, kind_of, spread

_STOP_FLAGS = ("stop_training", "should_stop", "should_training_stop")  # Keras's, Lightning's and Transformers'.
_WORKS = ("fit", "partial_fit", "train", "train_on_batch", "train_step", "step", "learn", "update", "tell")
_WAITS = ("sleep", "wait", "poll", "recv", "select", "waitKey")


def comparison(op: ast.cmpop, left: Value, right: Value) -> Value | None:
    """The result of holding a clock's reading against a limit. None if it is not that, or the limit is off."""
    clock = clock_in(left) or clock_in(right)
    if clock is None or not isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
        return None
    for limit in (side for side in (left, right) if type(side) is Const):
        if limit.value in (None, math.inf) or (limit.option and limit.value in (0, -1)):
            return None
    return Data("bool", None, clock)


def note_if(vm: Machine, node: ast.If, test: Value) -> None:
    """What a timed test decides depends on the clock: leaving a loop, a flag, or a function's answer."""
    if not _is_timed(test) or _is_left_off(vm, node.test):
        return
    site, step, timed = vm.site(node.test), vm.now.step, Data("bool", None, clock_in(test))
    for outer in site.file.ancestors(node):
        if isinstance(outer, FunctionNode):
            break
        if isinstance(outer, ast.If) and node in outer.body and _is_off(_value_of(vm, outer.test)):
            return
    for statement in (*node.body, *node.orelse):
        match statement:
            case ast.Break() | ast.Return() if step and vm.frame.loops:
                step.deadline = site
            case ast.Return(ast.Constant(bool())):
                vm.frame.returns.append(timed)
            case ast.Assign([ast.Attribute(_, flag)], ast.Constant(True)) if flag in _STOP_FLAGS:
                vm.emit(Mark("time-budget", site))
            case ast.Assign([ast.Name() | ast.Attribute() as flag], ast.Constant(bool())):
                variables.assign(vm, flag, timed)


def note_while(vm: Machine, node: ast.While, step: Step) -> None:
    """The test as it stands after a pass, which may be the first to have read the clock."""
    if not isinstance(node.test, ast.Constant) and _is_timed(_value_of(vm, node.test)):
        step.deadline = vm.site(node.test)


def does_work(vm: Machine, loop: order_effects.Loops, effects: Effects) -> bool:
    """Whether the passes build on each other, as against waiting for something or counting."""
    found = flatten(effects)
    if any(type(effect) is Mark and effect.name == "gradient" for effect in found):
        return True
    callees = {dotted(node.func).rpartition(".")[2] for node in ast.walk(loop) if isinstance(node, ast.Call)}
    if not callees.isdisjoint(_WAITS):
        return False
    if any(isinstance(effect, Draw | Forward) for effect in found) or not callees.isdisjoint(_WORKS):
        return True
    return any(_builds_up(vm, statement) for statement in statements(loop.body, into_functions=False))


def _builds_up(vm: Machine, statement: ast.stmt) -> bool:
    match statement:
        case ast.AugAssign(ast.Name(name)):
            pass
        case ast.Assign([ast.Name(name)]) if order_effects.updates_itself(statement):
            pass
        case ast.If(ast.Compare(left, [ast.Lt() | ast.Gt() | ast.LtE() | ast.GtE()], [right]), body):
            # A search keeps the best so far.
            kept = {part.id for s in body if isinstance(s, ast.Assign) for part in _names(s.targets[0])}
            return any(dotted(side) in kept and not clock_in(_value_of(vm, side)) for side in (left, right))
        case _:
            return False
    total = variables.load(vm, name)
    return kind_of(total) in order_effects.ROUNDED and not clock_in(total)


def _names(target: ast.expr) -> list[ast.Name]:
    return [node for node in ast.walk(target) if isinstance(node, ast.Name)]


def _value_of(vm: Machine, node: ast.expr) -> Value:
    return vm.try_arm(Arm(), partial(expressions.evaluate, vm, node))[0]


def _is_timed(test: Value) -> bool:
    return any(kind_of(option) == "bool" and clock_in(option) for option in spread(test)) and not _is_off(test)


def _is_off(test: Value) -> bool:
    """As in `args.limit and ...`, where no limit is the default."""
    return any(type(option) is Const and option.option and not option.value for option in spread(test))


def _is_left_off(vm: Machine, test: ast.expr) -> bool:
    """The same for a function's parameter, where its caller is not known."""
    function = vm.frame.function
    unread = (name.id for name in _names(test) if variables.load(vm, name.id) is UNKNOWN)
    defaults = [function.defaults.get(name) for name in unread] if function else []
    return any(type(default) is Const and not default.value for default in defaults)
