"""Signs in the source that an op's backward kernel does not run, or cannot vary."""

import ast
import re

from d9mlint.analysis.effects import Op
from d9mlint.analysis.names import dotted
from d9mlint.checks.facts import Facts
from d9mlint.source.files import Site

_COLUMN = re.compile(r"(unsqueeze\(-?1\)|None\]|\(-1, 1\))\s*\)$")
_CHECKPOINTS = {"state_dict", "checkpoint", "ckpt", "checkpoint_model"}
_LOADS = re.compile(r"_*load_")


def has_harmless_backward(facts: Facts, op: Op) -> bool:
    if op.row.op == "gather":
        return _takes_one_per_row(op.site)
    function = _function_around(op.site) if op.row.strict != "mends" else None
    return function is not None and facts.once(_only_adapts_checkpoints, function)


def _takes_one_per_row(site: Site) -> bool:
    """As in `q.gather(1, actions.unsqueeze(1))`: no two gradients meet in one cell."""
    if _COLUMN.search(site.text) and not re.search(r"expand|repeat", site.text):
        return True
    parent = site.parent
    call = site.file.parent(parent) if isinstance(parent, ast.Attribute) else None
    return isinstance(call, ast.Call) and bool(re.search(r"\.(squeeze\(.*|view\(-1\))$", site.at(call).text))


def _only_adapts_checkpoints(facts: Facts, function: ast.FunctionDef) -> bool:
    """Saved weights are resized before training starts, and carry no gradient."""
    if _takes_a_checkpoint(function):
        return True
    if function.name.startswith(("forward", "call", "__")):
        return False
    callers = [
        _function_around(Site(file, node))
        for file in facts.program.modules.matching(re.compile(rf"\b{function.name}\("))
        for node in file.nodes_near(function.name)
        if isinstance(node, ast.Call) and dotted(node.func).rpartition(".")[2] == function.name
    ]
    return bool(callers) and all(caller and _takes_a_checkpoint(caller) for caller in callers)


def _takes_a_checkpoint(function: ast.FunctionDef) -> bool:
    is_given = any(parameter.arg in _CHECKPOINTS for parameter in function.args.args[:2])
    return bool(_LOADS.match(function.name)) or (is_given and not function.name.startswith(("__", "train", "main")))


def _function_around(site: Site) -> ast.FunctionDef | None:
    return next((node for node in site.file.ancestors(site.node) if isinstance(node, ast.FunctionDef)), None)
