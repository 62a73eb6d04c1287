"""Whether a random value is only a probe: it feeds an assertion, gives a shape, or warms something up."""

import ast
import re

from d9mlint.analysis.modules import statements
from d9mlint.analysis.names import dotted
from d9mlint.checks.relevance import uses_of
from d9mlint.source.files import Site, SourceFile

_PURE = re.compile(
    r"(np|numpy|jnp|torch|tf|F|math)(\.(linalg|math|nn|functional))*\.(?!save|copyto|put|fill|place)[a-z]\w*(?<!_)"
    r"|abs|all|any|float|int|len|list|max|min|range|round|sum|tuple|zip"
)
_CHECKS = re.compile(r"(^|\.)(assert\w*|gradcheck|check_grad)$")
_RESHAPES = (".reshape", ".view", ".permute", ".transpose", ".flatten", ".squeeze", ".unsqueeze")
_SHAPES = ("shape", "ndim", "dtype")
_DUMMY = re.compile(r"dummy_?(input|batch|x|image|data)s?$|^dummy$|warm_?up", re.IGNORECASE)
_ESCAPES = (ast.Yield, ast.YieldFrom, ast.Lambda, ast.NamedExpr, ast.IfExp, ast.BoolOp)
_STEPS = 200


def is_throwaway(site: Site) -> bool:
    """Follow the value through computations that have no side effects, within its function."""
    if isinstance(site.parent, ast.Expr):  # It works in place, as `shuffle` does.
        return False
    file = site.file
    pending: list[tuple[ast.AST, bool]] = [(site.node, True)]
    seen: set[ast.AST] = set()
    while pending:
        node, is_as_drawn = pending.pop()
        parent = file.parent(node)
        if node in seen or isinstance(parent, ast.Assert):
            continue
        seen.add(node)
        if len(seen) > _STEPS:
            return False
        if isinstance(parent, ast.Attribute) and parent.attr in _SHAPES and is_as_drawn:
            continue
        if isinstance(parent, ast.Assign):
            names = [
                n for target in parent.targets for n in ast.walk(target) if not isinstance(n, ast.Tuple | ast.Store)
            ]
            for name in names:
                if not isinstance(name, ast.Name):
                    return False
                uses = [] if _DUMMY.search(name.id) else uses_of(file, name)
                if not uses and name.id != "_" and not _DUMMY.search(name.id):
                    return False  # Another module may read it.
                pending += [(use, is_as_drawn) for use in uses]
        elif isinstance(parent, ast.Call):
            if not _CHECKS.search(dotted(parent.func)):
                is_own_method = node is parent.func and not isinstance(file.parent(parent), ast.Expr)
                if not (is_own_method or _is_pure(parent, file)):
                    return False
                pending.append((parent, False))
        elif isinstance(parent, ast.expr | ast.keyword) and not isinstance(parent, _ESCAPES):
            pending.append((parent, is_as_drawn and isinstance(parent, ast.Subscript) and node is parent.value))
        elif not (isinstance(parent, ast.Expr) and isinstance(node, ast.Call | ast.BinOp)) or _is_shown(file, parent):
            return False
    return True


def _is_shown(file: SourceFile, statement: ast.Expr) -> bool:
    """A notebook displays the value of a cell's last expression."""
    return file.path.suffix == ".ipynb" and file.parent(statement) is file.tree


def _is_pure(call: ast.Call, file: SourceFile, depth: int = 0) -> bool:
    name = dotted(call.func)
    if _PURE.fullmatch(name) or name.endswith(_RESHAPES):
        return not any(keyword.arg == "out" for keyword in call.keywords)
    function = next((node for node in file.tree.body if isinstance(node, ast.FunctionDef) and node.name == name), None)
    if function is None or depth > 2:
        return False
    for statement in statements(function.body):
        is_local = isinstance(statement, ast.Assign) and all(isinstance(t, ast.Name) for t in statement.targets)
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if not (is_local or is_docstring or isinstance(statement, ast.Return | ast.If)):
            return False
    return all(_is_pure(node, file, depth + 1) for node in ast.walk(function) if isinstance(node, ast.Call))
