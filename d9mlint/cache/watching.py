"""Stand-ins that note what the analysis reads. Any use that they do not provide for counts as reading everything."""

import ast
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from d9mlint.analysis.modules import Definition, statements
from d9mlint.source.files import Located, SourceFile


def outermost_functions(body: list[ast.stmt]) -> Iterator[Definition]:
    for node in statements(body, into_functions=False):
        if type(node) is ast.FunctionDef or type(node) is ast.AsyncFunctionDef:
            yield node
        elif type(node) is ast.ClassDef:
            yield from outermost_functions(node.body)


class WatchedFile(SourceFile):
    """Its tree can be read a function at a time. Its text, and so the place of anything in it, only as a whole."""

    def __init__(self, original: SourceFile) -> None:
        self.original = original
        self.path = original.path
        self.is_read_whole = False
        self._functions: list[Definition] | None = None

    def __getattr__(self, name: str) -> Any:
        self.is_read_whole = True
        return getattr(self.original, name)

    @cached_property
    def tree(self) -> ast.Module:
        tree = self.original.tree
        self._functions = list(outermost_functions(tree.body))
        for function in self._functions:
            function.body = _Unread(function)
        return tree

    def parent(self, node: ast.AST) -> ast.AST | None:
        return None if node is self.tree else self.original.parent(node)

    def segment(self, node: Located) -> str:
        if isinstance(node, ast.stmt):
            list(statements([node]))  # The functions inside are read.
        return self.original.segment(node)

    def functions_read(self) -> list[int] | None:
        """Their numbers among the outermost ones. None if the tree was never asked for."""
        if self._functions is None:
            return None
        return [number for number, function in enumerate(self._functions) if type(function.body) is not _Unread]


class _Unread(list[ast.stmt]):
    """A function's body, which gives way to a plain list at its first use."""

    __slots__ = ("_function",)

    def __init__(self, function: Definition) -> None:
        list.__init__(self, list.copy(function.body))
        self._function = function

    def __radd__(self, other: list[ast.stmt]) -> list[ast.stmt]:
        return other + list(self)


def _noting(name: str) -> Callable[..., Any]:
    def method(body: _Unread, *arguments: Any) -> Any:
        if body._function.body is body:
            body._function.body = list.copy(body)
        return getattr(list, name)(body, *arguments)

    return method


for _name in ("add", "contains", "eq", "getitem", "iter", "len", "ne", "reversed"):
    setattr(_Unread, f"__{_name}__", _noting(f"__{_name}__"))
for _name in ("copy", "count", "index"):
    setattr(_Unread, _name, _noting(_name))


class WatchedNames:
    """Stands for `Project.named`, which changes with every commit. All it will say is whether it holds a path."""

    def __init__(self, named: Collection[Path]) -> None:
        self.answers: dict[Path, bool] = {}
        self._named = named

    def __contains__(self, path: Path) -> bool:
        return self.answers.setdefault(path, path in self._named)
