"""Which statement each line of a file belongs to, and the names that it uses."""

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from typing import NamedTuple

Name = tuple[str, ...]
_BODIES = ("body", "orelse", "finalbody", "handlers", "cases")


class Statement(NamedTuple):
    """A simple statement, or the head of a compound one."""

    first: int
    last: int
    loaded: tuple[Name, ...]
    stored: tuple[Name, ...]
    calls: tuple[str, ...]


@functools.cache
def by_line(filename: str) -> dict[int, Statement]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError, RecursionError):
        return {}
    found: dict[int, Statement] = {}
    for node in ast.walk(tree):  # Outer ones come first, so `if x: y()` is left with `y()`.
        if isinstance(node, ast.stmt):
            statement = _read(node)
            found |= dict.fromkeys(range(statement.first, statement.last + 1), statement)
    return found


def _read(node: ast.stmt) -> Statement:
    loaded: dict[Name, None] = {}
    stored: dict[Name, None] = {}
    calls = dict.fromkeys(["import"] if isinstance(node, ast.Import | ast.ImportFrom) else [])
    calls |= dict.fromkeys(["if"] if isinstance(node, ast.If | ast.While) else [])
    last = node.lineno
    pending = list(_head(node))
    while pending:
        each = pending.pop()
        last = max(last, getattr(each, "end_lineno", None) or last)
        if isinstance(each, ast.Call):
            calls[getattr(each.func, "attr", None) or getattr(each.func, "id", "")] = None
            if {"where"} == {"where", "out"} & {keyword.arg for keyword in each.keywords}:
                calls["where="] = None
        elif isinstance(each, ast.Set | ast.SetComp):
            calls["set"] = None
        if isinstance(each, ast.Name | ast.Attribute) and (name := _dotted(each)):
            (stored if isinstance(each.ctx, ast.Store) else loaded)[name] = None
        else:
            pending += ast.iter_child_nodes(each)
    if isinstance(node, ast.AugAssign):
        loaded |= stored
    return Statement(node.lineno, last, tuple(loaded), tuple(stored), tuple(calls))


def _head(node: ast.stmt) -> Iterator[ast.AST]:
    for field, value in ast.iter_fields(node):
        if field not in _BODIES:
            yield from (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, ast.AST))


def _dotted(node: ast.expr) -> Name | None:
    parts: list[str] = []
    while isinstance(node, ast.Attribute):
        parts.insert(0, node.attr)
        node = node.value
    return (node.id, *parts) if isinstance(node, ast.Name) else None
