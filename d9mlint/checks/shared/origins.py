"""Where a tensor's values come from, as far as the text of one function shows."""

import ast
import re
from collections.abc import Callable

from d9mlint.analysis.names import dotted
from d9mlint.source.files import Site

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)
_FACTORY = re.compile(r"torch\.(eye|arange|linspace|from_numpy|randint|randperm|(zeros|ones|full|randn?)(_like)?)")
_COMBINES = re.compile(r"torch\.(cat|stack|meshgrid)|F\.(pad|one_hot)")
_KEEPS = re.compile(
    r"view|reshape|permute|transpose|flatten|(un)?squeeze|expand|repeat|contiguous|clone|to|cuda|float|half|double"
)
_CUTS = ("detach", "argmax", "argmin", "long", "int", "bool")
_REPEATS = re.compile(r"\b(randint|multinomial|choices?|integers|arg(max|min)|bucketize|repeat\w*|tensor)\(|%|//")
_CONVERTS = ("long", "to", "cuda", "type", "detach", "contiguous", "clone")
_DEEPEST = 12


def has_no_gradient(site: Site, depth: int = 0) -> bool:
    """Whether an expression is made only of constants, labels and detached tensors."""

    def are_free(*nodes: ast.expr) -> bool:
        return depth < _DEEPEST and all(has_no_gradient(site.at(node), depth + 1) for node in nodes)

    match site.node:
        case ast.Constant():
            return True
        case ast.Name() as name:
            values = _values_of(site, name)
            return bool(values) and _is_only_read(site, name) and are_free(*values)
        case ast.BinOp(left, _, right):
            return are_free(left, right)
        case ast.Subscript(value) | ast.UnaryOp(_, value):
            return are_free(value)
        case ast.List(items) | ast.Tuple(items):
            return are_free(*items)
        case ast.Call(ast.Attribute(receiver, method) as callee, arguments, keywords):
            if _FACTORY.fullmatch(dotted(callee)):
                return all(keyword.arg not in ("requires_grad", None) for keyword in keywords)
            if _COMBINES.fullmatch(dotted(callee)):
                return bool(arguments) and are_free(*(arguments if method == "meshgrid" else arguments[:1]))
            return method in _CUTS or (bool(_KEEPS.fullmatch(method)) and are_free(receiver))
    return False


def may_repeat(site: Site, depth: int = 0) -> bool:
    """Whether indices are drawn, computed or written out in a way that can give one of them twice."""
    names = (node for node in ast.walk(site.node) if isinstance(node, ast.Name))
    values = (value for name in names for value in _values_of(site, name))
    return bool(_REPEATS.search(site.text)) or (depth < 3 and any(may_repeat(site.at(v), depth + 1) for v in values))


def is_column(site: Site, depth: int = 0) -> bool:
    """Whether indices are given an axis of length one, as `actions.unsqueeze(1)` and `labels[..., None]` are."""
    match site.node:
        case ast.Subscript(_, ast.Tuple([*_, ast.Constant(None)])):
            return True
        case ast.Call(ast.Attribute(_, "unsqueeze"), [axis]):
            return ast.unparse(axis) != "0"
        case ast.Call(ast.Attribute(_, "view" | "reshape"), [_, *_, ast.Constant(1)]):
            return True
        case ast.Call(ast.Attribute(_, "argmax" | "argmin"), _, keywords):
            return any(keyword.arg == "keepdim" for keyword in keywords)
    return _holds_at_source(is_column, site, depth)


def is_distinct(site: Site, depth: int = 0) -> bool:
    """Whether indices are a ranking or a permutation, or a part of one."""
    match site.node:
        case ast.Call(ast.Attribute(_, "argsort" | "randperm")):
            return True
        case ast.Attribute(ast.Call(ast.Attribute(_, "topk" | "sort")), "indices"):
            return True
        case ast.Subscript(ast.Call(ast.Attribute(_, "topk" | "sort")), ast.Constant(1)):
            return True
        case ast.Subscript(whole, key) if all(isinstance(part, ast.Slice) for part in getattr(key, "elts", [key])):
            return is_distinct(site.at(whole), depth + 1)
        case ast.Call(ast.Attribute(ast.Call(ast.Attribute(rows, "unsqueeze"), [axis]), "repeat" | "expand"), sizes):
            is_spread_over_features = ast.unparse(axis) == "-1" and {*map(ast.unparse, sizes[:-1])} <= {"1", "-1"}
            return is_spread_over_features and is_distinct(site.at(rows), depth + 1)
    return _holds_at_source(is_distinct, site, depth)


def _holds_at_source(test: Callable[[Site, int], bool], site: Site, depth: int) -> bool:
    """Whether a test holds for all that a variable may be, or for a tensor before it is converted."""
    sources = []
    match site.node:
        case ast.Name() as name:
            sources = _values_of(site, name)
        case ast.Call(ast.Attribute(receiver, method)) if method in _CONVERTS:
            sources = [receiver]
    return depth < _DEEPEST and bool(sources) and all(test(site.at(source), depth + 1) for source in sources)


def _values_of(site: Site, name: ast.Name) -> list[ast.expr]:
    """What a local variable may hold here. Empty if anything but a plain assignment binds it."""
    around = list(site.file.ancestors(name))
    is_in_loop = any(isinstance(node, ast.For | ast.While) for node in around)
    values = []
    for node in ast.walk(next(node for node in around if isinstance(node, _SCOPES))):
        if isinstance(node, ast.arg) and node.arg == name.id:
            return []
        if isinstance(node, ast.Name) and node.id == name.id and not isinstance(node.ctx, ast.Load):
            parent = site.file.parent(node)
            if not isinstance(parent, ast.Assign):
                return []
            if is_in_loop or (parent.lineno <= name.lineno and parent not in around):
                values.append(parent.value)
    return values


def _is_only_read(site: Site, name: ast.Name) -> bool:
    """Whether nothing writes into the variable's tensor, or asks for its gradient."""
    scope = next(node for node in site.file.ancestors(name) if isinstance(node, _SCOPES))
    for node in ast.walk(scope):
        if isinstance(node, ast.Attribute | ast.Subscript):
            root = node.value
            while isinstance(root, ast.Attribute | ast.Subscript):
                root = root.value
            method = getattr(node, "attr", "")
            writes = not isinstance(node.ctx, ast.Load) or method.endswith(("_", "append", "extend", "insert"))
            if writes and dotted(root) == name.id:
                return False
    return True
