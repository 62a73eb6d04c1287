"""What a program shows or saves. Each output is marked with what it holds.

That is a `shape`, a `time`, the `loss` whose gradient it takes, another `value`, something `unknown`, or anything
`saved` that is not a time.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache

from d9mlint.analysis.doubts import is_inert
from d9mlint.analysis.effects import Draw, Mark
from d9mlint.analysis.interpreter import sequences, variables
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.names import dotted
from d9mlint.analysis.values import (
    TENSORS,
    UNKNOWN,
    Arguments,
    Const,
    Instance,
    Items,
    Ref,
    Value,
    clock_in,
    kind_of,
    spread,
    taint_of,
)
from d9mlint.source.files import Site

_SHOWS = frozenset({"print", "pprint", "display", "info", "debug", "log", "write", "set_postfix", "set_description"})
_SAVES = ("save", "dump", "imsave", "imwrite", "writerow", "write_", "add_scalar", "log_", "push_to", "tofile")
_KEEPS = frozenset({"to_csv", "to_json", "to_pickle", "to_parquet", "export", "fit", "evaluate", "imshow", "plot"})
_SHAPES = frozenset({"shape", "ndim", "dtype", "size", "dim", "numel", "len"})
_DATA = frozenset({"float", "number", "array", "texts", *TENSORS})
_SCORE = re.compile(r"acc|top\d|score|metric|reward|auc|psnr|loss|error|pred|output", re.IGNORECASE)


def note(vm: Machine, name: str, arguments: Arguments, site: Site) -> None:
    """A call of code outside the project, by its qualified name or as a method's bare one."""
    role, node = _role(name), site.node
    if not role or vm.now.summaries.leads or not isinstance(node, ast.Call):
        return
    has_data = any(map(_is_data, arguments.values())) and isinstance(site.parent, ast.Expr)
    if role == "may show" and not has_data:
        return
    held = {what for part in _arguments(node) for what in _held(vm, site.at(part))}
    if has_data and not held & {"loss", "shape"}:
        held.add("value")
    if role == "keeps" and ("time" not in held or held & {"value", "loss"}):
        held = {"saved"}
    vm.out += [Mark("outputs", site, what) for what in sorted(held)]


@cache
def _role(name: str) -> str:
    last = name.rpartition(".")[2]
    if name.startswith(("math.", "torch.log", "numpy.log")) or last in ("log_softmax", "log_prob", "log_"):
        return ""
    if last in _KEEPS or last.startswith(_SAVES):
        return "keeps"
    return "shows" if last in _SHOWS else "may show" if is_inert(name) else ""


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _is_data(value: Value) -> bool:
    return type(taint_of(value)) is Draw or (kind_of(value) in _DATA and not clock_in(value))


def _held(vm: Machine, site: Site) -> Iterator[str]:
    """What the parts of an expression are, as far as variables show. Nothing is called."""
    node = site.node
    if isinstance(node, ast.Attribute) and node.attr in _SHAPES:
        yield "shape"
    elif isinstance(node, ast.Call):
        callee = _peek(vm, node.func)
        rows = vm.tables.rows(callee.name if type(callee) is Ref else f"?.{getattr(node.func, 'attr', '')}")
        if dotted(node.func).rpartition(".")[2] in _SHAPES:
            yield "shape"
        elif any(row.draws or row.purpose == "clock" for row in rows):
            yield "value" if any(row.draws for row in rows) else "time"
        else:
            parts = [*_arguments(node), *([] if type(callee) is Ref else [node.func])]
            yield from (what for part in parts for what in _held(vm, site.at(part)))
    elif isinstance(node, ast.Name | ast.Attribute):
        value = _peek(vm, node)
        if value is UNKNOWN and isinstance(node, ast.Attribute):
            yield from _held(vm, site.at(node.value))
            yield from ["value"] if _SCORE.search(node.attr) else []
        elif isinstance(node, ast.Name) and _is_loss(site, node.id):
            yield "loss"
        elif _describes_a_model(value, site):
            yield "shape"
        else:
            yield from _sorts_of(value, dotted(node))
    else:
        for child in ast.iter_child_nodes(node):
            yield from _held(vm, site.at(child)) if isinstance(child, ast.expr) else ()


def _sorts_of(value: Value, name: str) -> Iterator[str]:
    for whole in spread(value):
        for option in spread(whole.value if whole.kind == "dict" else whole.item) if type(whole) is Items else [whole]:
            if clock_in(option):
                yield from ("time", "unknown") if kind_of(option) == "str" else ("time",)
            elif not (isinstance(option, Const | Ref) or option is sequences.COUNTER):
                yield "value" if _is_data(option) or _SCORE.search(name) else "unknown"


def _peek(vm: Machine, node: ast.expr) -> Value:
    if isinstance(node, ast.Name):
        return variables.load(vm, node.id)
    owner = _peek(vm, node.value) if isinstance(node, ast.Attribute) else UNKNOWN
    if type(owner) is Ref and isinstance(node, ast.Attribute):
        return vm.ref(f"{owner.name}.{node.attr}")
    return owner.slots.get(getattr(node, "attr", ""), UNKNOWN) if type(owner) is Instance else UNKNOWN


def _describes_a_model(value: Value, name: Site) -> bool:
    """A model as it prints, or a count of its weights."""
    if type(value) is Instance:
        is_whole = not isinstance(name.parent, ast.Attribute) and getattr(name.parent, "func", None) is not name.node
        return is_whole and "torch.nn.Module" in value.cls.foreign
    block = getattr(name.statement.parent, "body", []) if kind_of(value) == "int" else []
    sources = [s.value for s in block if isinstance(s, ast.Assign) and dotted(s.targets[0]) == dotted(name.node)]
    return bool(sources) and all(".numel()" in name.at(source).text for source in sources)


def _is_loss(site: Site, name: str) -> bool:
    """Whether a loop around the output calls `backward` on the variable, or on the one that it is read from."""
    loop = next((node for node in site.file.ancestors(site.node) if isinstance(node, ast.For | ast.While)), None)
    losses: set[str] = set()
    for statement in loop.body if loop else ():
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(loss), "backward"))):
                losses.add(loss)
            case ast.Assign([ast.Name(copy)], ast.Call(ast.Attribute(ast.Name(loss), "item"))) if loss in losses:
                losses.add(copy)
    return name in losses
