"""Stand-ins that note what the analysis reads. Any use that they do not provide for counts as reading everything.

Bodies are parsed whether or not they are read. Parsing them lazily would save no time, and under a third of the memory.
"""

import ast
import copy
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from d9mlint.analysis.modules import Definition, Outline, is_test, outline_of, statements
from d9mlint.source.files import Located, SourceFile


class WatchedFile(SourceFile):
    """Its tree can be read a function at a time. Its text, and so the place of anything in it, only as a whole."""

    def __init__(self, original: SourceFile) -> None:
        self.original = original
        self.path = original.path
        self.is_read_whole = False
        self._is_tree_read = False
        self._functions: list[Definition] = []
        self._parents = {}

    def __getattr__(self, name: str) -> Any:
        self.is_read_whole = True
        return getattr(self.original, name)

    @cached_property
    def outline(self) -> Outline:
        """Raises `InputError` if the text does not parse."""
        self._is_tree_read |= is_test(self)  # Only then does a test's sketch hold its outline.
        self._tree = copy.copy(self.original).tree
        outline = outline_of(self._tree)
        self._functions = list(_outermost_functions(self._tree.body))
        for function in self._functions:
            function.body = _Unread(function)
        return outline

    @cached_property
    def tree(self) -> ast.Module:
        _, self._is_tree_read = self.outline, True
        return self._tree

    def segment(self, node: Located) -> str:
        if isinstance(node, ast.stmt):
            list(statements([node]))  # The functions inside are read.
        return self.original.segment(node)

    def functions_read(self) -> list[int] | None:
        """Their numbers among the outermost ones. None if the tree was never asked for."""
        read = [number for number, function in enumerate(self._functions) if type(function.body) is not _Unread]
        return read if self._is_tree_read else None


def _outermost_functions(body: list[ast.stmt]) -> Iterator[Definition]:
    for node in statements(body, into_functions=False):
        if type(node) is ast.FunctionDef or type(node) is ast.AsyncFunctionDef:
            yield node
        elif type(node) is ast.ClassDef:
            yield from _outermost_functions(node.body)


class _Unread(list[ast.stmt]):
    """Stands for a function's body, and gives way to it at the first use. It is a list so that `ast` walks it."""

    __slots__ = ("_function", "_statements")

    def __init__(self, function: Definition) -> None:
        self._function = function
        self._statements = function.body

    def __radd__(self, other: list[ast.stmt]) -> list[ast.stmt]:
        return other + list(self)


def _forwarding(name: str) -> Callable[..., Any]:
    def method(body: _Unread, *arguments: Any) -> Any:
        body._function.body = body._statements
        return getattr(body._statements, name)(*arguments)

    return method


for _name in ("add", "contains", "eq", "getitem", "iter", "len", "ne", "reversed"):
    setattr(_Unread, f"__{_name}__", _forwarding(f"__{_name}__"))
for _name in ("copy", "count", "index"):
    setattr(_Unread, _name, _forwarding(_name))


class WatchedNames:
    """Stands for `Project.named`, which changes with every commit. All it will say is whether it holds a path."""

    def __init__(self, named: Collection[Path]) -> None:
        self.answers: dict[Path, bool] = {}
        self._named = named

    def __contains__(self, path: Path) -> bool:
        return self.answers.setdefault(path, path in self._named)
