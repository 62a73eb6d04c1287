"""Stand-ins that note what the analysis reads. Any use that they do not provide for counts as reading everything."""

import ast
import copy
from collections.abc import Callable, Collection
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from d9mlint.analysis.modules import Definition, Outline, is_test, outline_of, statements
from d9mlint.engine.skeletons import Survey, body_of, is_long, outermost_functions, outline_from, skeleton
from d9mlint.source.files import Located, SourceFile


class WatchedFile(SourceFile):
    """Its tree can be read a function at a time. Its text, and so the place of anything in it, only as a whole.

    With a `survey`, nothing is parsed before it is read. Without, a `frugal` file drops its bodies until they are.
    """

    def __init__(self, original: SourceFile, survey: Survey | None = None, *, frugal: bool = False) -> None:
        self.original = original
        self.path = original.path
        self.is_read_whole = False
        self._survey = survey
        self._frugal = frugal or survey is not None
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
        if self._survey is not None:
            return outline_from(self._survey)
        tree = copy.copy(self.original).tree
        outline = outline_of(tree)
        self._tree = self._watch(tree, outline)
        return outline

    @cached_property
    def tree(self) -> ast.Module:
        outline, self._is_tree_read = self.outline, True
        return self._tree if self._survey is None else self._watch(skeleton(self.original, outline), outline)

    def segment(self, node: Located) -> str:
        if isinstance(node, ast.stmt):
            list(statements([node]))  # The functions inside are read.
        return self.original.segment(node)

    def functions_read(self) -> list[int] | None:
        """Their numbers among the outermost ones. None if the tree was never asked for."""
        read = [number for number, function in enumerate(self._functions) if type(function.body) is not _Unread]
        return read if self._is_tree_read else None

    def _watch(self, tree: ast.Module, outline: Outline) -> ast.Module:
        self._functions = list(outermost_functions(tree.body))
        for function, span in zip(self._functions, outline.functions.values(), strict=True):
            load = partial(body_of, self.original, span) if self._frugal and is_long(span) else function.body.copy
            function.body = _Unread(function, load)
        return tree


class _Unread(list[ast.stmt]):
    """Stands for a function's body, and gives way to it at the first use. It is a list so that `ast` walks it."""

    __slots__ = ("_function", "_load")

    def __init__(self, function: Definition, load: Callable[[], list[ast.stmt]]) -> None:
        self._function = function
        self._load = load

    def __radd__(self, other: list[ast.stmt]) -> list[ast.stmt]:
        return other + list(self)


def _forwarding(name: str) -> Callable[..., Any]:
    def method(body: _Unread, *arguments: Any) -> Any:
        if body._function.body is body:
            body._function.body = body._load()
        return getattr(body._function.body, name)(*arguments)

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
