"""What becomes of a call once the bounds allow no more reads."""

import ast
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.effects import Call, Draw, Effects, Gate, Import, Mark, Op, Seed, children, flatten
from d9mlint.analysis.interpreter import variables
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.values import (
    UNKNOWN,
    Arguments,
    Const,
    Crowd,
    Data,
    Entropy,
    Function,
    Instance,
    Items,
    Partial,
    Thing,
    Union,
    Value,
    crowd_of,
    is_none,
    kind_of,
)
from d9mlint.source.files import Site

T = TypeVar("T")
_MOST_SHAPES = 8  # Further reads of one function, where what it seeds, draws or runs may differ.
_READS_FOR_CROWDS = 300  # In one run.
_CHEAP_READS = 4000  # In a project. After these, each read for a crowd counts fivefold.


def steps(vm: Machine, choices: Union, action: Callable[[Value], T], site: Site) -> list[Callable[[], T | Value]]:
    """An action for each option. A crowd of any size is followed, until what its members call has cost too much.

    The crowd is what a union has no room for, such as a registry's members after the first 23. The members that are
    not followed become a doubt.
    """
    known = vm.now.summaries

    def follow(member: Value) -> T | Value:
        if known.for_crowds > _READS_FOR_CROWDS:
            vm.doubt(site, Reason.BUDGET)
            return UNKNOWN
        before = vm.reads
        result = action(member)
        known.for_crowds += max(vm.reads - before - 1, 0) if before < _CHEAP_READS else 5 * (vm.reads - before)
        return result

    crowd = [] if known.leads else crowd_of(choices)[: 1 if known.for_crowds > _READS_FOR_CROWDS else None]
    plain = (option for option in choices.options if not is_none(option) and (known.leads or type(option) is not Crowd))
    return [*(partial(action, option) for option in plain), *(partial(follow, member) for member in crowd)]


def remember(vm: Machine, function: Function, arguments: Arguments, summary: tuple[Value, Effects]) -> None:
    vm.latest[function.node] = vm.by_shape[function.node, _shape(arguments)] = (*summary, _batches_in(arguments))


def must_read(vm: Machine, function: Function, arguments: Arguments) -> bool:
    """Whether no earlier read can stand in: the call brings new code, or may change what is drawn or run."""
    node = function.node
    if vm.now.summaries.leads or (node, _shape(arguments)) in vm.by_shape:
        return False
    if any(type(value) is Function and value.node not in vm.reached for value in arguments.values()):
        return not vm.now.importing
    if vm.extra_reads[node] == _MOST_SHAPES or not (node in vm.latest and _acts(vm.latest[node][1])):
        return False
    vm.extra_reads[node] += 1
    return True


def borrow(vm: Machine, function: Function, arguments: Arguments, site: Site) -> tuple[Value, Effects]:
    """The summary of a like call, or else the latest, less what holds only for the arguments that it was read with."""
    node = function.node
    alike = vm.by_shape.get((node, _shape(arguments)))
    result, effects, batches = alike or vm.latest.get(node, (UNKNOWN, [], set()))
    if alike is None and _acts(effects) and not vm.now.importing:
        vm.doubt(Site(function.scope.file, node), Reason.BUDGET, _name(function))
    if batches and not batches <= _batches_in(arguments):
        if any(type(effect) is Op and effect.data_inputs for effect in flatten(effects)):
            effects = [Mark("tracks-data", site), *effects]
    return (variables.soften(result) if type(result) is Data else UNKNOWN), effects


def _name(function: Function) -> str:
    return f"{function.owner.name}.{function.name}" if function.owner else function.name


def _acts(effects: Effects) -> bool:
    """Whether a function seeds, draws or runs an op itself, as against those that it calls."""
    inner = (child for effect in effects if not isinstance(effect, Call | Import) for child in children(effect))
    return any(type(effect) in (Seed, Gate, Draw, Op) for effect in effects) or any(map(_acts, inner))


def _shape(arguments: Arguments) -> tuple[object, ...]:
    """Equal for calls that differ only in their numbers, text and data."""
    return (*map(_sort_of, arguments.values()), *arguments.keywords)


def _sort_of(value: Value) -> object:
    if type(value) is Const:
        return repr(value.value) if value.value is None or type(value.value) is bool else None
    if type(value) is Data:
        return Entropy if type(value.taint) is Entropy else None
    if type(value) is Items:
        return value.kind == "set" or value.order is not None or None
    if type(value) is Partial:
        return _sort_of(value.callee)
    node: ast.AST | None = value.node if type(value) is Function else None
    return value.cls if type(value) is Instance else value.type if type(value) is Thing and value.stream else node


def _batches_in(arguments: Arguments) -> set[int | str]:
    given: list[tuple[int | str, Value]] = [*enumerate(arguments.positional), *arguments.keywords.items()]
    return {key for key, value in given if kind_of(value) == "batch"}
