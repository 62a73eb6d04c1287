"""Which way a test goes, and what an undecided test says about its arms."""

import ast
import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, TypeVar

from d9mlint.analysis.effects import Gate, Mark
from d9mlint.analysis.interpreter import mappings, order_effects
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.names import A_SEED, DETERMINISM, DEVICE, NEGATED, OPTIONAL, RANDOMNESS, SEED, dotted
from d9mlint.analysis.values import (
    UNKNOWN,
    Class,
    Const,
    Function,
    Instance,
    Items,
    Partial,
    Thing,
    Union,
    Value,
    is_none,
    is_setting,
    join,
    spread,
)
from d9mlint.source.files import Site

T = TypeVar("T")
_SEEDS = re.compile(r"seed\w*\(|\w\([\w.\[\]'\"]*seed[\w\]'\"]*\)", re.IGNORECASE)


class OpenTest(NamedTuple):
    """An undecided test. `fallback` is its text if it asks whether a seed or a generator was given."""

    text: str
    lenient: bool
    fallback: str


def truth(vm: Machine, value: Value, node: ast.expr) -> bool | None:
    if type(value) is Const:
        root = value.root or value
        is_off = root.value is None or (type(root.value) is int and root.value <= 0)
        if not (value.soft or is_off):
            if type(root.value) is bool and root.site and is_setting(root) and _leaves_mode_off(root.site):
                vm.emit(Mark("mode-setting", root.site))
            return bool(value.value)
        site = vm.site(node)
        text = site.text + (value.option.name if value.option else "")
        if SEED.search(text) and (is_off or not value.option or A_SEED.search(value.option.name)):
            # A seed option is judged by its default, since that is what a plain run gets.
            if is_off and (vm.tested is None or vm.tested[1] is not root):
                vm.tested = (site, root)
        elif value.soft and not (root.value is None and RANDOMNESS.search(text)):
            return None
        return bool(value.value)
    if type(value) is Union:
        truths = {truth(vm, option, node) for option in sorted(value.options, key=_is_from_file)}
        if len(truths) > 1 or not (vm.tested and is_setting(vm.tested[1])):
            vm.tested = None
        return truths.pop() if len(truths) == 1 else None
    if value is UNKNOWN and vm.now.summaries.leads and dotted(node).rpartition(".")[2] == "deterministic":
        return True  # A library's own switch is judged switched on, as a program's option is.
    if type(value) is Items:
        if value.entries and mappings.origin_of(value):
            return True
        return bool(value.exact) if value.kind == "tuple" and value.exact is not None else None
    return True if isinstance(value, Function | Class | Instance | Thing | Partial) else None


def _is_from_file(value: Value) -> bool:
    return type(value) is Const and is_setting(value.root or value)


def _leaves_mode_off(setting: Site) -> bool:
    entry = setting.statement.text
    return bool(DETERMINISM.search(entry)) and getattr(setting.node, "value", None) is bool(NEGATED.search(entry))


def doubt(vm: Machine, value: Value, node: ast.expr) -> OpenTest:
    text = vm.site(node).text
    is_fallback, is_optional = _wording(text)
    if type(value) is Const and value.option and type((value.root or value).value) in (int, float):
        is_fallback &= bool(A_SEED.search(value.option.name))
    # A flag that the program sets itself, or a test in a loop, is the usual way to seed only once.
    once = (type(value) is Const and value.option is None) or vm.frame.loops > 0
    return OpenTest(text, is_fallback or is_optional or once, text if is_fallback else "")


@lru_cache(maxsize=4096)
def _wording(test: str) -> tuple[bool, bool]:
    return bool(RANDOMNESS.search(test)), bool(OPTIONAL.search(test)) and not DEVICE.search(test)


def take_gate(vm: Machine, taken: str = "", skipped: str = "") -> Gate | None:
    """The seed test that was just decided, given the text of the code that runs and of the code that does not."""
    tested, vm.tested = vm.tested, None
    if tested is None:
        return None
    gate = Gate(*tested, skips_seeding=bool(_SEEDS.search(skipped)) and not _SEEDS.search(taken))
    if vm.now.summaries.leads is None:
        vm.emit(gate)
    return gate


def behind(vm: Machine, action: Callable[[], T], *, gate: Gate | None = None, fallback: str = "") -> T:
    now = vm.now
    saved = now.gate, now.fallback
    now.gate, now.fallback = gate or now.gate, fallback or now.fallback
    try:
        return action()
    finally:
        now.gate, now.fallback = saved


def narrow(vm: Machine, test: ast.expr, outcome: bool) -> None:
    """Drop from a variable what the test has ruled out: None, or a second item."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            narrow(vm, operand, not outcome)
        case ast.Compare(ast.Name() as subject, [ast.Is() | ast.IsNot() as op], [ast.Constant(None)]):
            if outcome == isinstance(op, ast.IsNot):
                narrow(vm, subject, True)
        case ast.Compare():
            order_effects.narrow_to_one(vm, test, outcome)
        case ast.BoolOp(op, operands) if outcome == isinstance(op, ast.And):
            for operand in operands:
                order_effects.narrow_to_one(vm, operand, outcome)
        case ast.Name(name) if outcome:
            value = vm.frame.scope.slots.get(name)
            if type(value) is Union:
                vm.heap.store(vm.frame.scope, name, without_none(value))


def without_none(value: Value) -> Value:
    return join(option for option in spread(value) if not is_none(option))
