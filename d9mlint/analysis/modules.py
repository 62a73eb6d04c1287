"""The project's modules: what can be told of each without interpreting it."""

import ast
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from d9mlint.analysis.disk import Disk
from d9mlint.analysis.import_paths import Resolver
from d9mlint.analysis.names import SEEDING, dotted
from d9mlint.source.files import SourceFile, first_row
from d9mlint.source.project import Project
from d9mlint.source.search import matches, unwatched

_CLAUSES = {ast.ExceptHandler, ast.match_case}
_DEFINITIONS = {ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef}
_BLOCKS = {  # The last block first, since they go on a stack.
    kind: [
        name for name in ("cases", "finalbody", "orelse", "handlers", "body") if name in getattr(kind, "_fields", ())
    ]
    for kind in (*ast.stmt.__subclasses__(), *_CLAUSES)
}
_CONSTRUCTORS = ("__init__", "__post_init__")
_TEST_NAME = re.compile(r"test_.*|.*_test|tests")
_TEST_CODE = re.compile(r"^(import .*\b|from )(pytest|unittest)\b|^\s*def test_|TestCase\)", re.MULTILINE)

Definition = ast.FunctionDef | ast.AsyncFunctionDef


def statements(body: list[ast.stmt], *, into_functions: bool = True) -> Iterator[ast.stmt]:
    """Every statement in a block. Far cheaper than `ast.walk`, which visits each expression too."""
    pending: list[Any] = body[::-1]
    while pending:
        node = pending.pop()
        blocks = _BLOCKS.get(type(node))
        if type(node) not in _CLAUSES:
            yield node
        if blocks and (into_functions or type(node) not in _DEFINITIONS):
            for name in blocks:
                pending += reversed(getattr(node, name))


def targets(statement: ast.stmt) -> Iterator[ast.expr]:
    """The names, attributes and subscripts that a statement assigns to."""
    if isinstance(statement, ast.Assign):
        pending = list(statement.targets)
    elif isinstance(statement, ast.AugAssign | ast.AnnAssign | ast.For):
        pending = [statement.target]
    else:
        return
    while pending:
        target = pending.pop()
        if isinstance(target, ast.Tuple | ast.List):
            pending += target.elts
        else:
            yield target


def is_main_test(test: ast.expr) -> bool:
    if not (isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq)):
        return False
    return {ast.unparse(test.left), ast.unparse(test.comparators[0])} == {"__name__", "'__main__'"}


def is_test(file: SourceFile) -> bool:
    """A test suite's file. `test.py` and `test_model.py` are as often evaluation scripts."""
    path = file.path
    return path.name == "conftest.py" or bool(
        _TEST_NAME.fullmatch(path.stem) and _TEST_CODE.search(unwatched(file).text)
    )


class Span(NamedTuple):
    """Where a function is. `code_row` is its first row after the docstring, or without one its first of all."""

    row: int
    code_row: int
    body_row: int
    body_column: int
    end_row: int
    end_column: int


@dataclass
class Outline:
    imports: list[ast.Import | ast.ImportFrom] = field(default_factory=list)
    changing: set[str] = field(default_factory=set)  # Attributes and globals that are assigned after they are made.
    seeders: set[str] = field(default_factory=set)  # Functions that call something that sounds like seeding.
    functions: dict[int, Span] = field(default_factory=dict)  # Those that are in no other, by row.
    blocks: list[tuple[int, int]] = field(default_factory=list)  # The first and last row of each top-level statement.


class Modules(Resolver):
    def __init__(self, project: Project, libraries: Collection[str] = ()) -> None:
        super().__init__(project, libraries)
        self.disk = Disk(project.documents)
        self.searches: dict[re.Pattern[str], list[SourceFile]] = {}
        self._outlines: dict[SourceFile, Outline] = {}
        self._imports: dict[SourceFile, set[Path]] = {}
        self._out_of_sight: dict[tuple[Path, str], bool] = {}

    @cached_property
    def sources(self) -> list[SourceFile]:
        """The files other than tests."""
        return [file for file in self.project.files.values() if not is_test(file)]

    def outline(self, file: SourceFile) -> Outline:
        outline = self._outlines.get(file)
        if outline is None:
            outline = self._outlines[file] = getattr(file, "outline", None) or outline_of(file.tree)
        return outline

    def matching(self, pattern: re.Pattern[str]) -> list[SourceFile]:
        """The files in whose text a pattern is found. The cache takes a plain read of `text` for a use of all of it."""
        if pattern not in self.searches:
            self.searches[pattern] = [file for file in self.project.files.values() if matches(pattern, file)]
        return self.searches[pattern]

    def is_out_of_sight(self, importer: Path, name: str, level: int) -> bool:
        """Whether an import means the author's own code, in a file that git ignores or just outside the project."""
        top = name.partition(".")[0]
        if not top or (not level and top in self._installed):
            return False
        key = (self.folder_of(importer), top)
        if key not in self._out_of_sight:
            places = (folder / top for folder in importer.parents[:2])
            files = (file for place in places for file in (place.with_name(f"{top}.py"), place / "__init__.py"))
            self._out_of_sight[key] = any(file not in self._paths and self.disk.is_file(file) for file in files)
        return self._out_of_sight[key]

    def imports_of(self, file: SourceFile) -> set[Path]:
        """The project files that a file imports anywhere in its code."""
        if file not in self._imports:
            found: set[Path | None] = set()
            for node in self.outline(file).imports:
                if isinstance(node, ast.Import):
                    found.update(path for alias in node.names for path in self.resolve(file.path, alias.name))
                elif chain := self.resolve(file.path, node.module or "", node.level):
                    found.update(chain, (self.child(chain[-1], alias.name) for alias in node.names))
            paths = (path if path in self._paths else self.child(path, "__init__") for path in found if path)
            self._imports[file] = set(filter(None, paths))
        return self._imports[file]

    @cached_property
    def imported_names(self) -> set[str]:
        """Every top-level name that the project imports, other than in its tests."""
        nodes = [node for file in self.sources for node in self.outline(file).imports]
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
        return {name.partition(".")[0] for name in names}

    def may_seed(self, name: str) -> bool:
        """Whether any of the project's functions of this name calls something that sounds like seeding."""
        return name in self._seeders

    @cached_property
    def _seeders(self) -> set[str]:
        return {name for file in self.sources for name in self.outline(file).seeders}


def span_of(function: Definition) -> Span:
    first, *rest = function.body
    has_docstring = rest and type(first) is ast.Expr and type(first.value) is ast.Constant
    code_row = rest[0].lineno if has_docstring else function.lineno
    end = function.end_lineno or 0, function.end_col_offset or 0
    return Span(function.lineno, code_row, first_row(first), first.col_offset, *end)


def outline_of(tree: ast.Module) -> Outline:
    outline = Outline(blocks=[(first_row(node), node.end_lineno or 0) for node in tree.body])
    functions: list[Definition] = []
    constructing_until = inside_until = 0
    pending: list[Any] = tree.body[::-1]
    while pending:
        node = pending.pop()
        kind = type(node)
        if kind is ast.Assign or kind is ast.AugAssign:
            target = node.targets[0] if kind is ast.Assign else node.target
            if type(target) is not ast.Name and node.lineno > constructing_until:
                outline.changing.update(t.attr for t in targets(node) if isinstance(t, ast.Attribute))
        elif kind is ast.Expr:
            if type(node.value) is ast.Call and _sounds_like_seeding(dotted(node.value.func)):
                outline.seeders.update(f.name for f in functions if node.lineno <= (f.end_lineno or 0))
        elif kind is ast.FunctionDef or kind is ast.AsyncFunctionDef:
            functions.append(node)
            if node.lineno > inside_until:
                outline.functions[node.lineno], inside_until = span_of(node), node.end_lineno
            if node.name in _CONSTRUCTORS:
                constructing_until = node.end_lineno or 0
            pending += reversed(node.body)
        elif kind is ast.Import or kind is ast.ImportFrom:
            outline.imports.append(node)
        elif kind is ast.Global or kind is ast.Nonlocal:
            outline.changing.update(node.names)
        else:
            for name in _BLOCKS.get(kind, ()):
                pending += reversed(getattr(node, name))
    return outline


@lru_cache(maxsize=4096)
def _sounds_like_seeding(name: str) -> bool:
    return bool(SEEDING.search(name))
