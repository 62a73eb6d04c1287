"""When an order that varies matters."""

import ast
import re
from collections.abc import Iterator
from contextlib import contextmanager

from d9mlint.analysis.effects import Draw, Effects, Mark, Seed, flatten
from d9mlint.analysis.interpreter import variables
from d9mlint.analysis.interpreter.machine import Machine, Step, Walk
from d9mlint.analysis.modules import statements, targets
from d9mlint.analysis.names import dotted
from d9mlint.analysis.values import (
    ORDER,
    TENSORS,
    UNKNOWN,
    Data,
    Disorder,
    Instance,
    Items,
    Method,
    Thing,
    Value,
    clock,
    join,
    kind_of,
    spread,
)
from d9mlint.source.files import Site

Loops = ast.For | ast.AsyncFor | ast.While
ROUNDED = frozenset({"float", "array", *TENSORS})  # Sums of these depend on the order of the terms.
_AT_MOST_ONE = {
    *((op, count, True) for op, count in ((ast.Eq, 1), (ast.LtE, 1), (ast.Lt, 2))),
    *((op, count, False) for op, count in ((ast.NotEq, 1), (ast.Gt, 1), (ast.GtE, 2))),
}
_SEQUENTIAL = re.compile(r"\.(write|writerow|writerows|writelines|partial_fit|train_on_batch|learn_one|step)$")


def hash_basis(value: Value, depth: int = 0) -> str:
    """Why a value's hash differs between runs: `text`, `enum` or `address`; empty if it does not, or may not."""
    for option in spread(value):
        if kind_of(option) in ("str", "texts", "bytes", "path"):
            return "text"
        if kind_of(option) in (*TENSORS, "module"):
            return "address"
        if type(option) is Thing and option.type.startswith(("concurrent.futures.Future", "torch.nn.")):
            return "address"
        if type(option) is Items and option.kind == "tuple" and depth < 3:
            if basis := next(filter(None, (hash_basis(item, depth + 1) for item in option.exact or ())), ""):
                return basis
        elif type(option) is Instance:
            cls = option.cls
            if any(base in ("enum.Enum", "enum.StrEnum") for base in cls.foreign):
                return "" if "builtins.int" in cls.foreign else "enum"
            if cls.record and (cls.compared or cls.foreign):
                fields = (option.slots[name] for name in cls.fields if name in option.slots)
                if any(kind_of(field) == "str" for field in fields) and not cls.find("__hash__"):
                    return "enum"
            elif not ({*cls.foreign} - {"torch.nn.Module"} or cls.compared or cls.find("__hash__")):
                return "address"
    return ""


def of_set(source: Items, item: Value, site: Site) -> Disorder | None:
    if source.exact is not None and len(source.exact) < 2:
        return None
    is_unknown = any(isinstance(option, Data | Method) and not kind_of(option) for option in spread(item))
    basis = hash_basis(item) or ("unknown" if is_unknown else "")
    if not basis:
        return None
    # Where the set is not spelled out, the site is the call or the target that takes it in.
    is_iterated = isinstance(site.parent, ast.For | ast.comprehension | ast.Starred | ast.YieldFrom | ast.Call)
    is_written = is_iterated and isinstance(getattr(site.node, "ctx", ast.Load()), ast.Load)
    return Disorder("set", site, basis, source, item, is_written)


@contextmanager
def walking(vm: Machine, disorder: Disorder | None, item: Value) -> Iterator[None]:
    now, outer = vm.now, vm.now.walks
    if disorder:
        now.walks = (*outer, Walk(disorder, next(clock), item))
    try:
        yield
    finally:
        now.walks = outer


@contextmanager
def stepping(vm: Machine, disorder: Disorder | None = None, item: Value = UNKNOWN) -> Iterator[Step]:
    now, outer = vm.now, vm.now.step
    step = now.step = Step(next(clock), disorder)
    try:
        with walking(vm, disorder, item):
            yield step
    finally:
        now.step = outer


def take(vm: Machine, queue: Items, site: Site) -> None:
    """A loop that takes its items from a queue walks them in the queue's order."""
    step, disorder = vm.now.step, queue.order
    if step is None or step.disorder not in (None, disorder):
        vm.expose(disorder, site)
    elif disorder and step.disorder is None:
        step.disorder = disorder
        vm.now.walks += (Walk(disorder, step.since, queue.item),)


def narrow_to_one(vm: Machine, test: ast.expr, outcome: bool) -> None:
    """Where a test leaves a container at most one item, it has no order."""
    match test:
        case ast.Compare(ast.Call(ast.Name("len"), [ast.Name(name)]), [op], [ast.Constant(int(count))]):
            value = variables.load(vm, name)
            options = [option for option in spread(value) if type(option) is Items and option.kind != "dict"]
            if (type(op), count, outcome) in _AT_MOST_ONE and len(options) == len(spread(value)):
                for option in options:
                    option.needs_set = True
                variables.store(vm, name, join(Items.of(option.kind, [option.item]) for option in options))


def is_rounded(total: Value, disorder: Disorder | None) -> bool:
    """Whether a sum depends on the order of its terms. Numbers that are read out of tensors are taken for floats."""
    kind = kind_of(total)
    return kind in ROUNDED or (kind == "number" and disorder is not None and disorder.name == "address")


def inherit(vm: Machine, container: Items) -> None:
    """A container that is filled step by step has the order of the steps."""
    for walk in vm.now.walks:
        if container.born < walk.since:
            vm.heap.store(container, ORDER, walk.disorder)
            return


def accumulate(vm: Machine, owner: Value, total: Value, site: Site) -> None:
    """`self.weight += ...`, in code that a loop calls."""
    for walk in vm.now.walks:
        is_shared = type(owner) is Instance and owner.born < walk.since and owner not in spread(walk.item)
        if is_shared and kind_of(total) in ROUNDED:
            vm.expose(walk.disorder, site)


def draws(effects: Effects, disorder: Disorder) -> bool:
    """Whether each step takes its numbers, or its weights, from where the last one left them."""
    found = flatten(effects)
    fresh = {stream.base for effect in found if type(effect) is Seed for stream in effect.streams}
    counted = ("", "weights") if disorder.kind == "set" else ("",)  # A loop over checkpoints loads over its weights.
    if any(type(e) is Draw and e.stream.base not in fresh and e.row.purpose in counted for e in found):
        return True
    return not fresh and any(type(effect) is Mark and effect.name == "gradient" for effect in found)


def loop_depends_on_order(vm: Machine, loop: Loops, disorder: Disorder, effects: Effects) -> bool:
    body = list(statements(loop.body, into_functions=False))
    own = {name.id for name in ast.walk(getattr(loop, "target", ast.Pass())) if isinstance(name, ast.Name)}
    counters = {dotted(node.target) for node in body if isinstance(node, ast.AugAssign)} - {""}
    for node in body:
        if isinstance(node, ast.With):
            own.update(dotted(item.optional_vars) for item in node.items if item.optional_vars)
        elif not isinstance(node, ast.AugAssign) and not updates_itself(node):
            own.update(target.id for target in targets(node) if isinstance(target, ast.Name))
    return (
        draws(effects, disorder)
        or _stops_at_first(loop.body)
        or any(_carries_over(vm, node, own, counters, disorder) for node in body)
    )


def only_reports(loop: ast.For, name: str) -> bool:
    """Whether a loop uses its counter for nothing but progress messages."""

    def is_report(node: ast.AST) -> bool:
        if isinstance(node, ast.If):
            return all(map(is_report, (*node.body, *node.orelse)))
        callee = dotted(node.value.func) if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else ""
        return bool(re.search(r"print|log|progress|bar\b|stderr|stdout|tqdm", callee, re.IGNORECASE))

    pending: list[ast.AST] = list(loop.body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and node.id == name:
            return False
        if not is_report(node):
            pending += ast.iter_child_nodes(node)
    return True


def updates_itself(node: ast.stmt) -> bool:
    if not (isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)):
        return False
    name = node.targets[0].id
    return any(isinstance(part, ast.Name) and part.id == name for part in ast.walk(node.value))


def _carries_over(vm: Machine, node: ast.stmt, own: set[str], counters: set[str], disorder: Disorder) -> bool:
    match node:
        case ast.AugAssign(ast.Name(name)) if name not in own:
            total = variables.load(vm, name)
            return is_rounded(total, disorder) or kind_of(total) == "str"
        case ast.Assign([ast.Name(name)], value) if name not in own:
            is_extreme = isinstance(value, ast.Call) and re.search(r"max|min", dotted(value.func))
            result = variables.load(vm, name)
            if isinstance(value, ast.ListComp) and type(result) is Items and not value.generators[0].ifs:
                result = result.item
            return not is_extreme and (is_rounded(result, disorder) or kind_of(result) == "str")
        case _ if gives_next_number(node, counters - own):
            return True
        case ast.Expr(ast.Call(callee)):
            name = dotted(callee)
            if name == "print":
                return disorder.kind == "set"
            return bool(_SEQUENTIAL.search(name)) and name.partition(".")[0] not in {*own, "sys", "tqdm", "pbar"}
    return False


def gives_next_number(node: ast.AST, counters: set[str]) -> bool:
    """As `ids[word] = len(ids)` does."""
    match node:
        case ast.Assign([ast.Subscript(table)], value) | ast.Expr(
            ast.Call(ast.Attribute(table, "setdefault"), [_, value])
        ):
            return dotted(value) in counters or f"len({ast.unparse(table)})" in ast.unparse(value)
    return False


def _stops_at_first(body: list[ast.stmt]) -> bool:
    """Whether the loop ends early with something that depends on how far it got."""
    for node in body:
        if isinstance(node, ast.Return):
            return node.value is not None and not isinstance(node.value, ast.Constant)
        if isinstance(node, ast.Break):
            return not any(isinstance(s, ast.Assign) and isinstance(s.value, ast.Constant) for s in body)
        if isinstance(node, ast.If):
            is_search = isinstance(node.test, ast.Compare) and isinstance(node.test.ops[0], ast.Eq | ast.Is)
            is_search = is_search and "len(" not in ast.unparse(node.test)
            if (not is_search and _stops_at_first(node.body)) or _stops_at_first(node.orelse):
                return True
    return False
