"""Phrases that several rules use."""

import ast

from d9mlint.analysis.effects import LibraryEffect
from d9mlint.analysis.names import dotted
from d9mlint.checks.finding import code, shown
from d9mlint.tables.schema import Stream


def called(effect: LibraryEffect) -> str:
    """The call, in backticks, as the author wrote it."""
    node = effect.site.node
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        return "`@`"
    name = dotted(node.func if isinstance(node, ast.Call) else node).lstrip(".")
    return f"`{name}()`" if name and not name.endswith("__init__") else f"`{effect.name.removeprefix('?.')}`"


def draws_from(effect: LibraryEffect) -> str:
    may = effect.row.may
    return f"may draw, {may}, from" if isinstance(may, str) else "may draw from" if may else "draws from"


def seed_call(stream: Stream) -> str:
    return f"`{shown(code(stream.seed_code, seed='seed'))}`" if stream.seed_code else "its seed function"
