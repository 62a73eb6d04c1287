"""What a pool's thread or process keeps between tasks, which fall to it by chance."""

import ast
import re
from typing import Any

from d9mlint.analysis.effects import Call, Seed
from d9mlint.analysis.flow import Visit, Worker
from d9mlint.analysis.names import dotted
from d9mlint.analysis.program import Run
from d9mlint.analysis.values import FunctionNode

_MUTATORS = frozenset({"add", "append", "appendleft", "extend", "insert", "update"})


def is_kept_by_pool(run: Run, seed: Visit[Seed]) -> bool:
    """Whether a pool's thread makes this generator once, for whichever tasks it then takes."""
    worker = seed.context.worker
    if not (worker and worker.many and worker.spawn.kind == "thread" and worker.spawn.pooled and seed.effect.made):
        return False
    marks = run.trace.marks("kept-by-thread")
    return "initializer" in seed.context.scopes or any(mark.effect.site == seed.effect.site for mark in marks)


def may_outlast_task(visit: Visit[Any], worker: Worker) -> bool:
    """Whether a draw or a seed is made as the worker starts or imports, or under a function that stores something."""
    frames = visit.context.stack[len(worker.parent.stack) :]
    return worker.spawn.pooled and (
        "initializer" in visit.context.scopes
        or any(not isinstance(frame, Call) or _stores(frame.function.node) for frame in frames)
    )


def _stores(function: FunctionNode) -> bool:
    """It has a cache, changes an outer variable, or fills a parameter's attribute on first use."""
    nodes = list(ast.walk(function))
    is_cached = any(re.search("cache|memo", ast.unparse(each)) for each in getattr(function, "decorator_list", ()))
    if is_cached or any(isinstance(node, ast.Global | ast.Nonlocal) for node in nodes):
        return True
    own = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    tests = [node.test if isinstance(node, ast.If) else node for node in nodes if isinstance(node, ast.If | ast.Try)]
    tested = {word for test in tests for word in re.findall(r"\w+", ast.unparse(test))}
    for path in filter(None, map(_changed_by, nodes)):
        root, *attributes = path.split(".")
        if root in parameters:
            if getattr(function, "name", "") != "__init__" and tested.intersection(attributes or [root]):
                return True
        elif root not in own:
            return True
    return False


def _changed_by(node: ast.AST) -> str:
    """The dotted name of the attribute or container that a node writes to, if it does."""
    is_statement = isinstance(node, ast.Expr)  # `np.append` changes nothing, and is not one.
    target = node.value if isinstance(node, ast.Expr) else node
    if isinstance(target, ast.Call) and isinstance(target.func, ast.Attribute):
        if target.func.attr not in (_MUTATORS if is_statement else ["setdefault"]):
            return ""
        target = target.func.value
    elif not (isinstance(target, ast.Attribute | ast.Subscript) and isinstance(target.ctx, ast.Store)):
        return ""
    while isinstance(target, ast.Subscript):
        target = target.value
    return dotted(target) if isinstance(target, ast.expr) else ""
