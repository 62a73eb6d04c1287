"""Whether a random value is only a probe: it feeds an assertion, gives a shape, or warms something up."""

import ast
import builtins
import re
from collections.abc import Sequence

from d9mlint.analysis.modules import statements
from d9mlint.analysis.names import dotted
from d9mlint.analysis.values import FunctionNode
from d9mlint.checks.shared.relevance import uses_of
from d9mlint.source.files import Site, SourceFile

_PURE = re.compile(
    r"(np|numpy|jnp|torch|tf|F|math)(\.(linalg|math|nn|functional))*\.(?!save|copyto|put|fill|place)[a-z]\w*(?<!_)"
    r"|abs|all|any|float|int|len|list|max|min|range|round|sum|tuple|zip"
)
_CHECKS = re.compile(r"(^|\.)(assert\w*|gradcheck|check_grad)$")
_RESHAPES = (".reshape", ".view", ".permute", ".transpose", ".flatten", ".squeeze", ".unsqueeze", ".copy")
_SHAPES = ("shape", "size", "ndim", "dtype")
_OF_MODELS = ("summary", "load_weights", "save_weights", "load_state_dict", "eval")
_READ_ALL = ("locals", "vars", "eval", "exec")
_DUMMY = re.compile(r"dummy_?(input|batch|x|image|data)s?$|^dummy$|warm_?up", re.IGNORECASE)
_KEEPS = re.compile(r"fit|train|save|dump|print|write$|Dataset|Loader|append")
_ESCAPES = (ast.Yield, ast.YieldFrom, ast.Lambda, ast.NamedExpr, ast.IfExp, ast.BoolOp)
_MOST_USES = 200  # Of one variable. With more, it is taken to reach a result.
_STEPS = 200


def is_throwaway(site: Site, *, trains: bool) -> bool:
    """Follow the value through computations that have no side effects, within its function.

    In a program that takes no gradient, a model is one of those. So is any call, short of training or saving, for a
    value that its author calls a dummy.
    """
    if isinstance(site.parent, ast.Expr):  # It works in place, as `shuffle` does.
        return False
    file = site.file
    pending: list[tuple[ast.AST, bool]] = [(site.node, True)]
    seen: set[ast.AST] = set()
    is_dummy = False
    while pending:
        node, is_as_drawn = pending.pop()
        parent = file.parent(node)
        if node in seen or isinstance(parent, ast.Assert):
            continue
        seen.add(node)
        if len(seen) > _STEPS:
            return False
        if isinstance(parent, ast.Attribute) and parent.attr in _SHAPES and (is_as_drawn or is_dummy):
            continue
        if isinstance(parent, ast.Assign):
            names = [
                n for target in parent.targets for n in ast.walk(target) if not isinstance(n, ast.Tuple | ast.Store)
            ]
            for name in names:
                if not isinstance(name, ast.Name):
                    return False
                is_dummy |= bool(_DUMMY.search(name.id))
                if name.id == "_" or _is_overwritten(file, parent, name.id):
                    continue
                if len(uses_of(file, name)) > _MOST_USES:
                    return False
                uses = _uses_reached(file, name)
                if not (uses or is_dummy or file.path.suffix == ".ipynb" or _is_private(file, name)):
                    return False  # Another module may read it.
                pending += [(use, is_as_drawn) for use in uses]
        elif isinstance(parent, ast.Call):
            if not _CHECKS.search(dotted(parent.func)):
                is_own_method = node is parent.func and not isinstance(file.parent(parent), ast.Expr)
                is_tried = is_dummy and node is not parent.func and not _KEEPS.search(dotted(parent.func))
                is_tried = is_tried or (not trains and _tries_a_model(file, parent))
                if not (is_own_method or is_tried or _is_pure(parent, file)):
                    return False
                pending.append((parent, False))
        elif isinstance(parent, ast.expr | ast.keyword) and not isinstance(parent, _ESCAPES):
            pending.append((parent, is_as_drawn and isinstance(parent, ast.Subscript) and node is parent.value))
        elif not (isinstance(parent, ast.Expr) and isinstance(node, ast.Call | ast.BinOp)) or _is_shown(file, parent):
            return False
    return True


def _uses_reached(file: SourceFile, target: ast.Name) -> Sequence[ast.Name]:
    """The uses of a variable that can see this assignment. Notebooks use a few names over and over."""
    uses, around = uses_of(file, target), list(file.ancestors(target))
    if any(isinstance(node, FunctionNode) for node in around):
        return uses
    body = _in_sequence(file.tree.body)
    later = body[next(index for index, statement in enumerate(body) if statement in around) :]
    rebinding = (s for s in later[1:] if isinstance(s, ast.Assign) and target.id in map(dotted, s.targets))
    last = next(rebinding, later[-1])
    reached = []
    for use in uses:
        functions = [node for node in file.ancestors(use) if isinstance(node, FunctionNode)]
        if functions:
            if not any(_is_local(function, use.id) for function in functions):
                reached.append(use)
        elif later[0].lineno <= use.lineno <= (last.end_lineno or 0):
            reached.append(use)
    return reached


def _in_sequence(body: list[ast.stmt]) -> list[ast.stmt]:
    """A block's statements, each `with` followed by those inside it."""
    return [inner for s in body for inner in ([s, *_in_sequence(s.body)] if isinstance(s, ast.With) else [s])]


def _is_overwritten(file: SourceFile, assignment: ast.Assign, name: str) -> bool:
    """Whether a function's variable is assigned again before anything reads it."""
    function = file.parent(assignment)
    if not isinstance(function, ast.FunctionDef):
        return False
    position = function.body.index(assignment)
    if any(not isinstance(s, ast.Assign) and _mentions(s, name) for s in function.body[:position]):
        return False  # It is global, or a closure reads it.
    pending = function.body[position + 1 :]
    while pending:
        match pending.pop(0):
            case ast.While(ast.Constant(True), body):
                pending = body.copy()
            case ast.Assign(targets, value) if not _mentions(value, name):
                stored = (node for target in targets for node in getattr(target, "elts", [target]))
                if name in map(dotted, stored):
                    return True
                if any(_mentions(target, name) for target in targets):
                    return False
            case statement if not isinstance(statement, ast.Expr) or _mentions(statement, name):
                return False
    return False


def _is_private(file: SourceFile, name: ast.Name) -> bool:
    """Whether only its function's own code can read a variable."""
    scope = next((node for node in file.ancestors(name) if isinstance(node, FunctionNode | ast.ClassDef)), None)
    if not isinstance(scope, ast.FunctionDef):
        return False
    return not any(isinstance(n, ast.Global | ast.Nonlocal) or dotted(n) in _READ_ALL for n in ast.walk(scope))


def _tries_a_model(file: SourceFile, call: ast.Call) -> bool:
    """As in `output = model(noise)`, where the function also uses `model` as one."""
    if not (isinstance(call.func, ast.Name) and isinstance(file.parent(call), ast.Assign)):
        return False
    return any(getattr(file.parent(use), "attr", "") in _OF_MODELS for use in uses_of(file, call.func))


def _mentions(tree: ast.AST, name: str) -> bool:
    return any(getattr(node, "id", "") == name or name in getattr(node, "names", ()) for node in ast.walk(tree))


def _is_local(function: FunctionNode, name: str) -> bool:
    if any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(function.args)):
        return False  # A default reads the outer variable.
    if any(isinstance(node, ast.arg) and node.arg == name for node in ast.walk(function.args)):
        return True
    own = [] if isinstance(function, ast.Lambda) else list(statements(function.body, into_functions=False))
    is_assigned = any(isinstance(s, ast.Assign) and name in map(dotted, s.targets) for s in own)
    return is_assigned and not any(isinstance(s, ast.Global) for s in own)


def _is_shown(file: SourceFile, statement: ast.Expr) -> bool:
    """A notebook displays the value of a cell's last expression."""
    return file.path.suffix == ".ipynb" and file.parent(statement) is file.tree


def _is_pure(call: ast.Call, file: SourceFile, depth: int = 0) -> bool:
    name = dotted(call.func)
    if _PURE.fullmatch(name) or name.endswith(_RESHAPES):
        return not any(keyword.arg == "out" for keyword in call.keywords)
    is_own = name.isidentifier() and not hasattr(builtins, name)
    functions = (node for node in file.tree.body if isinstance(node, ast.FunctionDef)) if is_own else ()
    function = next((node for node in functions if node.name == name), None)
    if function is None or depth > 2:
        return False
    fresh: set[str] = set()  # The variables that hold a copy or a new array, which nothing outside can see.
    for statement in statements(function.body):
        match statement:
            case ast.Assign([ast.Name(variable)], ast.Call(callee)) if dotted(callee).endswith((".copy", ".zeros")):
                fresh.add(variable)
            case ast.Assign([ast.Name(variable)]):
                fresh.discard(variable)
            case ast.Assign([ast.Subscript(array)]) | ast.AugAssign(ast.Subscript(array)) if dotted(array) in fresh:
                pass
            case ast.Return() | ast.If() | ast.For() | ast.Assert() | ast.Expr(ast.Constant()):
                pass
            case _:
                return False
    return all(_is_pure(node, file, depth + 1) for node in ast.walk(function) if isinstance(node, ast.Call))
