"""Signs in the source that an op's kernel does not run, or cannot vary."""

import ast
import re

from d9mlint.analysis.effects import Call, Op
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.names import dotted
from d9mlint.analysis.program import Run
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.origins import has_no_gradient, is_column, is_distinct, may_repeat
from d9mlint.source.files import Site

_FIRST_TORCH_TO_RAISE = (1, 7)
_EVALUATING = {"not self.training", "not training"}
_CHECKPOINTS = {"state_dict", "checkpoint", "ckpt", "checkpoint_model"}
_LOADS = re.compile(r"_*load_")
_OF_FIRST_INPUT = re.compile(r"interpolate|upsample\w*|\w*pool\dd|pad|gather|index_select|grid_sample")


def is_harmless(facts: Facts, run: Run, visit: Visit[Op]) -> bool:
    op = visit.effect
    if run.entry is None and _is_spare(facts, visit):
        return True
    if op.row.op == "cross_entropy":
        return _has_soft_targets(op)
    if op.row.phase == "forward":
        return op.row.op == "index_copy" and not _may_write_twice(op)
    if op.row.library.framework == "torch" and not _EVALUATING.isdisjoint(visit.context.conditions):
        return True
    if _has_constant_input(run, op) or (is_frozen(run, op) and not op.row.cudnn):  # cuDNN may still pick by timing.
        return True
    if op.row.op == "gather":
        return _gathers_each_cell_once(facts, op)
    function = _function_around(op.site) if op.row.strict != "mends" else None
    return function is not None and facts.once(_only_adapts_checkpoints, function)


def mode_raises(facts: Facts, op: Op) -> bool:
    """An old PyTorch has only cuDNN's switches, which refuse nothing."""
    is_old = op.row.library.framework == "torch" and facts.tables.version("torch") < _FIRST_TORCH_TO_RAISE
    return op.row.strict == "raises" and not is_old


def is_frozen(run: Run, op: Op) -> bool:
    """Whether a layer only ever runs under `no_grad`, in a program whose training could be followed to other layers."""
    tracked = run.trace.tracked
    is_known = run.entry is not None and op.row.phase == "backward"
    return is_known and tracked.get(op.site.node) is False and any(tracked.values())


def _inputs(op: Op) -> list[ast.expr]:
    """A direct call's positional arguments, after a method's receiver."""
    call = op.site.node
    if not (op.direct and isinstance(call, ast.Call)):
        return []
    is_method = op.name.startswith("?.")
    return [call.func.value, *call.args] if is_method and isinstance(call.func, ast.Attribute) else call.args


def _has_constant_input(run: Run, op: Op) -> bool:
    if op.row.library.framework != "torch" or not _OF_FIRST_INPUT.fullmatch(op.short_name):
        return False
    count = 2 if op.short_name == "grid_sample" else 1
    known = 0 if run.trace.marks("tracks-data") else min(op.data_inputs, count)
    inputs = _inputs(op)[known:count]
    return known + len(inputs) == count and all(has_no_gradient(op.site.at(node)) for node in inputs)


def _may_write_twice(op: Op) -> bool:
    """A copy varies only where an index repeats, and programs use it to give each item a place of its own."""
    inputs = _inputs(op)
    return may_repeat(op.site.at(inputs[2]) if len(inputs) > 2 else op.site)


def _has_soft_targets(op: Op) -> bool:
    """Against probabilities, the loss is a product and a sum, and has no kernel of its own."""
    match _inputs(op):
        case [_, ast.Call(callee), *_]:
            return dotted(callee).endswith((".float", ".softmax"))
    return False


def _gathers_each_cell_once(facts: Facts, op: Op) -> bool:
    """Then no two gradients meet in one cell."""
    call = op.site.node
    if not isinstance(call, ast.Call):
        return False
    named = (keyword.value for keyword in call.keywords if keyword.arg == "index")
    index = next(named, None) or next(iter(_inputs(op)[2:]), None) if op.short_name == "gather" else None
    if _loses_an_axis(op.site) or (index and is_column(op.site.at(index))):
        return True
    return index is not None and not mode_raises(facts, op) and is_distinct(op.site.at(index))


def _loses_an_axis(result: Site) -> bool:
    match result.parent:
        case ast.Subscript(_, ast.Tuple([*_, ast.Constant(0)])) | ast.Attribute(_, "squeeze"):
            return True
        case ast.Attribute(_, "view") as method if isinstance(call := result.file.parent(method), ast.Call):
            return result.at(call).text.endswith(".view(-1)")
    return False


def _is_never_called(facts: Facts, method: ast.FunctionDef) -> bool:
    """A spare method of a program's own model, which the project does not name again."""
    return not facts.mentions(re.compile(rf"""(?<!def )\b{method.name}\b"""))


def _is_spare(facts: Facts, op: Visit[Op]) -> bool:
    site = op.effect.site
    method = next((frame.function for frame in op.context.stack if isinstance(frame, Call)), None)
    if method is None or method.owner is None or method.owner.foreign != ["torch.nn.Module"]:
        return False
    if method.name.startswith(("forward", "_")) or not isinstance(method.node, ast.FunctionDef):
        return False
    trainers = (run.entry for run in facts.runs if run.entry and run.trace.marks("gradient"))
    is_own = any(site.file.path in facts.program.files_of(entry) for entry in trainers)
    return is_own and facts.once(_is_never_called, method.node)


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
