"""What becomes of a call once its function has been read as often as the bounds allow."""

import ast

from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.effects import Call, Effects, Gate, Import, Mark, Op, Seed, children, flatten
from d9mlint.analysis.interpreter import variables
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.values import (
    UNKNOWN,
    Arguments,
    Const,
    Data,
    Entropy,
    Function,
    Instance,
    Items,
    Partial,
    Thing,
    Value,
    kind_of,
)
from d9mlint.source.files import Site

_MOST_SHAPES = 8  # Further reads of one function, where its seed may differ.


def remember(vm: Machine, function: Function, arguments: Arguments, summary: tuple[Value, Effects]) -> None:
    vm.latest[function.node] = vm.by_shape[function.node, _shape(arguments)] = (*summary, _batches_in(arguments))


def must_read(vm: Machine, function: Function, arguments: Arguments) -> bool:
    """Whether no earlier read can stand in: the call brings new code to run, or may change how something is seeded."""
    node = function.node
    if vm.now.summaries.leads or (node, _shape(arguments)) in vm.by_shape:
        return False
    if any(type(value) is Function and value.node not in vm.reached for value in arguments.values()):
        return not vm.now.importing
    if vm.extra_reads[node] == _MOST_SHAPES or not (node in vm.latest and _seeds(vm.latest[node][1])):
        return False
    vm.extra_reads[node] += 1
    return True


def borrow(vm: Machine, function: Function, arguments: Arguments, site: Site) -> tuple[Value, Effects]:
    """The summary of a like call, or else the latest, less what holds only for the arguments that it was read with."""
    node = function.node
    alike = vm.by_shape.get((node, _shape(arguments)))
    result, effects, batches = alike or vm.latest.get(node, (UNKNOWN, [], set()))
    if alike is None and effects and not vm.now.importing:
        vm.doubt(Site(function.scope.file, node), Reason.BUDGET, _name(function))
    if batches and not batches <= _batches_in(arguments):
        if any(type(effect) is Op and effect.on_batch for effect in flatten(effects)):
            effects = [Mark("tracks-data", site), *effects]
    return (variables.soften(result) if type(result) is Data else UNKNOWN), effects


def _name(function: Function) -> str:
    return f"{function.owner.name}.{function.name}" if function.owner else function.name


def _seeds(effects: Effects) -> bool:
    """In the function itself, as against those that it calls."""
    inner = (child for effect in effects if not isinstance(effect, Call | Import) for child in children(effect))
    return any(type(effect) in (Seed, Gate) for effect in effects) or any(map(_seeds, inner))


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
