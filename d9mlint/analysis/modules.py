"""The project's modules: what each contains, and which file an import means."""

import ast
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from d9mlint.analysis.names import SEEDING, dotted
from d9mlint.analysis.tables import Tables
from d9mlint.source.files import SourceFile
from d9mlint.source.project import Project

_CLAUSES = {ast.ExceptHandler, ast.match_case}
_DEFINITIONS = {ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef}
_BLOCKS = {  # The last block first, since they go on a stack.
    kind: [
        name for name in ("cases", "finalbody", "orelse", "handlers", "body") if name in getattr(kind, "_fields", ())
    ]
    for kind in (*ast.stmt.__subclasses__(), *_CLAUSES)
}
_CONSTRUCTORS = ("__init__", "__post_init__")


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


@dataclass
class Outline:
    imports: list[ast.Import | ast.ImportFrom] = field(default_factory=list)
    functions: list[ast.FunctionDef | ast.AsyncFunctionDef] = field(default_factory=list)
    changing: set[str] = field(default_factory=set)  # Attributes and globals that are assigned after they are made.


class Modules:
    def __init__(self, project: Project, tables: Tables) -> None:
        self.project = project
        self._tables = tables
        self._paths = {*project.files, *project.unreadable}
        self._folders = {
            folder for parent in {path.parent for path in self._paths} for folder in (parent, *parent.parents)
        }
        self._outlines: dict[SourceFile, Outline] = {}
        self._may_seed: dict[str, bool] = {}
        self._out_of_sight: dict[tuple[Path, str], bool] = {}
        self._tops: dict[tuple[Path, str], Path | None] = {}
        self._children: dict[tuple[Path, str], Path | None] = {}

    def outline(self, file: SourceFile) -> Outline:
        outline = self._outlines.get(file)
        if outline is None:
            outline = self._outlines[file] = _outline(file)
        return outline

    def is_package(self, folder: Path) -> bool:
        return self.child(folder, "__init__") is not None

    def child(self, folder: Path, name: str) -> Path | None:
        """A module's file, or a package's folder."""
        key = (folder, name)
        if key not in self._children:
            package, module = folder / name, folder / f"{name}.py"
            is_regular = package in self._folders and package / "__init__.py" in self._paths
            found = (
                module if module in self._paths and not is_regular else package if package in self._folders else None
            )
            self._children[key] = found
        return self._children[key]

    def top_level(self, folder: Path, name: str) -> Path | None:
        """What `import name` means to code in a folder, if the project has it."""
        key = (folder, name)
        if key not in self._tops:
            self._tops[key] = self._search(folder, name)
        return self._tops[key]

    def resolve(self, importer: Path, name: str, level: int = 0) -> list[Path]:
        """The packages and the module that an import loads, outermost first; empty if it is not the project's."""
        parts = name.split(".") if name else []
        if level:
            found = importer.parents[level - 1] if level <= len(importer.parents) else None
        else:
            found = self.top_level(importer.parent, parts.pop(0)) if parts else None
        chain = []
        while found is not None:
            chain.append(found)
            if not parts:
                return chain
            found = self.child(found, parts.pop(0))
        return []

    def is_out_of_sight(self, importer: Path, name: str, level: int) -> bool:
        """Whether an import means the author's own code, in a file that git ignores or just outside the project."""
        top = name.partition(".")[0]
        if not level and (top in sys.stdlib_module_names or top in self._tables.by_module):
            return False
        key = (importer.parent, top)
        if key not in self._out_of_sight:
            places = (folder / top for folder in importer.parents[:2])
            files = (file for place in places for file in (place.with_name(f"{top}.py"), place / "__init__.py"))
            self._out_of_sight[key] = bool(top) and any(os.path.isfile(f) and f not in self._paths for f in files)
        return self._out_of_sight[key]

    def imports_of(self, file: SourceFile) -> set[Path]:
        """The project files that a file imports anywhere in its code."""
        found: set[Path | None] = set()
        for node in self.outline(file).imports:
            if isinstance(node, ast.Import):
                found.update(path for alias in node.names for path in self.resolve(file.path, alias.name))
            elif chain := self.resolve(file.path, node.module or "", node.level):
                found.update(chain, (self.child(chain[-1], alias.name) for alias in node.names))
        return {path if path in self._paths else path / "__init__.py" for path in found if path}

    @cached_property
    def imported_names(self) -> set[str]:
        """Every top-level name that the project imports."""
        nodes = [node for file in self.project.files.values() for node in self.outline(file).imports]
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
        return {name.partition(".")[0] for name in names}

    def may_seed(self, name: str) -> bool:
        """Whether any of the project's functions of this name calls something that sounds like seeding."""
        if name not in self._may_seed:
            bodies = (function.body for function in self._functions.get(name, ()))
            calls = (s.value for body in bodies for s in statements(body) if isinstance(s, ast.Expr))
            self._may_seed[name] = any(isinstance(c, ast.Call) and SEEDING.search(dotted(c.func)) for c in calls)
        return self._may_seed[name]

    @cached_property
    def _functions(self) -> dict[str, list[ast.FunctionDef | ast.AsyncFunctionDef]]:
        found: dict[str, list[ast.FunctionDef | ast.AsyncFunctionDef]] = {}
        for file in self.project.files.values():
            for function in self.outline(file).functions:
                found.setdefault(function.name, []).append(function)
        return found

    def _search(self, folder: Path, name: str) -> Path | None:
        base = folder
        while self.is_package(base):
            base = base.parent
        found = self.child(base, name)
        if name in sys.stdlib_module_names or name in self._tables.by_module:
            # Only a real module beside the script hides an installed one.
            return found if found and (found in self._paths or self.is_package(found)) else None
        root = self.project.root
        nearby = [path for path in (folder, *folder.parents) if path.is_relative_to(root)]
        for place in (base, *nearby, *(path / "src" for path in nearby)):
            if found := self.child(place, name):
                return found
        elsewhere = self._by_name.get(name, [])  # The script may extend `sys.path`.
        return elsewhere[0] if len(elsewhere) == 1 and name not in self.project.requirements else None

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for path in self._paths:
            module = path.parent if path.name == "__init__.py" else path
            if not self.is_package(module.parent):
                found.setdefault(module.stem, []).append(module)
        return found


def _outline(file: SourceFile) -> Outline:
    outline = Outline()
    constructing_until = 0
    for node in statements(file.tree.body):
        if type(node) is ast.Assign or type(node) is ast.AugAssign:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if type(target) is not ast.Name and node.lineno > constructing_until:
                outline.changing.update(t.attr for t in targets(node) if isinstance(t, ast.Attribute))
        elif type(node) is ast.FunctionDef or type(node) is ast.AsyncFunctionDef:
            outline.functions.append(node)
            if node.name in _CONSTRUCTORS:
                constructing_until = node.end_lineno or 0
        elif type(node) is ast.Import or type(node) is ast.ImportFrom:
            outline.imports.append(node)
        elif type(node) is ast.Global or type(node) is ast.Nonlocal:
            outline.changing.update(node.names)
    return outline
