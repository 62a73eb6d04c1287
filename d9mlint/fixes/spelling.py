"""Qualified names as a file spells them, with a new import where it has none."""

import ast
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from d9mlint.analysis.names import dotted
from d9mlint.analysis.tables import Tables
from d9mlint.analysis.values import FunctionNode
from d9mlint.checks.finding import NAME_MARK
from d9mlint.fixes.syntax import CannotEdit
from d9mlint.source.files import DEFINITIONS, Site, SourceFile

IMPORTS = (ast.Import, ast.ImportFrom)
# These paths lead to the same functions for the analyzer, but not every function is there.
_PARTIAL_ALIASES = ("compat", ".python.")


@dataclass(frozen=True)
class NewImport:
    """An import statement, and the top-level statement that it goes before, or else after."""

    line: str
    anchor: ast.stmt
    after: bool


class Speller:
    def __init__(self, file: SourceFile, tables: Tables) -> None:
        self._file = file
        self._tables = tables

    def spell(self, code: str, site: Site, *, after: bool = False) -> tuple[str, list[NewImport]]:
        parts, imports = code.split(NAME_MARK), []
        row = (site.node.end_lineno or 0) + 1 if after else site.statement.node.lineno
        for index in range(1, len(parts), 2):
            name = parts[index]
            known = [spelled for spelled in self._spellings(name, site, row) if spelled]
            module = max((m for m in self._tables.short_names if name.startswith(f"{m}.")), key=len, default="")
            if module:  # A longer path serves only if the author writes it too.
                depth = name.removeprefix(module).count(".")
                known = [s for s in known if s.count(".") <= depth or s.rpartition(".")[0] in self._paths]
            if known:
                parts[index] = min(known, key=lambda spelled: (spelled.startswith("_"), spelled.count(".")))
            else:
                parts[index], new = (
                    self._import_short(name, module, site, row) if module else self._import(name, site, row)
                )
                imports.append(new)
        return "".join(parts), imports

    def _spellings(self, name: str, site: Site, row: int) -> Iterator[str]:
        names = [name]
        for alias, target in self._tables.aliases.items():
            if (
                f"{name}.".startswith(f"{target}.")
                and "." not in target
                and not any(p in alias for p in _PARTIAL_ALIASES)
            ):
                if alias.count(".") <= 1 and not alias.startswith(f"{target}."):
                    names.append(alias + name.removeprefix(target))
        blocks = [self._file.tree, *self._file.ancestors(site.node)]
        for statement in (
            node for block in dict.fromkeys(blocks) for node in _own_imports(block, site) if node.lineno < row
        ):
            for local, qualified in _bindings(statement):
                if self._is_unambiguous(local, qualified, statement, site):
                    yield from (local + n.removeprefix(qualified) for n in names if f"{n}.".startswith(f"{qualified}."))

    def _is_unambiguous(self, local: str, qualified: str, statement: ast.stmt, site: Site) -> bool:
        if any(other != qualified for other in self._imported.get(local, ())):
            return False
        scopes = [self._file.tree, *(n for n in self._file.ancestors(site.node) if isinstance(n, FunctionNode))]
        if any(self._assigned[scope, local] for scope in scopes):
            return False
        return not any(star.lineno > statement.lineno and self._may_bind(star, local) for star in self._stars)

    def _may_bind(self, star: ast.ImportFrom, local: str) -> bool:
        return self._tables.provides(self._tables.canonical(f"{star.module}.{local}"))

    def _import(self, name: str, site: Site, row: int) -> tuple[str, NewImport]:
        module, _, rest = name.partition(".")
        library = self._tables.by_module.get(module)
        if self._is_optional(module):
            raise CannotEdit
        local = (library.import_as if library else "") or module
        while self._is_taken(local, module):
            local = module if local != module and not local.startswith("_") else f"_{local}"
        line = f"import {module}" if local == module else f"import {module} as {local}"
        return f"{local}.{rest}", NewImport(line, *self._place_for(module, site, row))

    def _import_short(self, name: str, module: str, site: Site, row: int) -> tuple[str, NewImport]:
        if self._is_optional(module.partition(".")[0]):
            raise CannotEdit
        local = self._tables.short_names[module]
        while self._is_taken(local, module) or (local in self._paths and local not in self._imported):
            local += "_"
        library = self._tables.library_of(self._tables.original_of(name).replace("?", "torch"))
        place = self._place_by_framework(library.framework if library else "", module, site, row)
        return local + name.removeprefix(module), NewImport(f"import {module} as {local}", *place)

    def _place_by_framework(self, framework: str, module: str, site: Site, row: int) -> tuple[ast.stmt, bool]:
        """An equivalent's module loads its framework, which must happen no sooner, and no more surely, than it did."""

        def loads(node: ast.AST) -> bool:
            library = self._tables.by_module.get(first_name(node)) if isinstance(node, IMPORTS) else None
            return library is not None and library.framework == framework

        body = self._file.tree.body
        anchor, after = self._place_for(module.partition(".")[0], site, row)
        if first := next((node for node in body if loads(node) and node.lineno < row), None):
            here, there = body.index(anchor) + after, body.index(first)
            passed = body[min(here, there) : max(here, there)]
            names = [first_name(node) if isinstance(node, IMPORTS) else "" for node in passed]
            if all(name and (here > there or name in self._tables.by_module) for name in names):
                return anchor, after
            return list(takewhile(loads, body[there:]))[-1], True
        nearby = [node for block in self._file.ancestors(site.node) for node in _own_imports(block, site)]
        tried = [inner for node in body if isinstance(node, ast.Try) for inner in node.body]
        if found := next((node for node in (*nearby, *tried) if loads(node) and node.lineno < row), None):
            return found, True
        if any(map(loads, self._file.nodes)):
            raise CannotEdit
        imports = [node for node in body if isinstance(node, IMPORTS) and node.lineno < row]
        return (imports[-1], True) if imports and imports[-1].lineno >= anchor.lineno else (anchor, after)

    def _is_optional(self, module: str) -> bool:
        """The file imports it under `try`, and must go on running without it."""
        tried = (inner for node in self._file.tree.body if isinstance(node, ast.Try) for inner in node.body)
        return any(isinstance(node, IMPORTS) and first_name(node) == module for node in tried)

    def _is_taken(self, local: str, module: str) -> bool:
        is_assigned = any(name == local for _, name in self._assigned)
        is_imported = any(other != module for other in self._imported.get(local, ()))
        return is_assigned or is_imported or any(self._may_bind(star, local) for star in self._stars)

    def _place_for(self, module: str, site: Site, row: int) -> tuple[ast.stmt, bool]:
        """Among the imports that come before the code: standard modules in order, and others last."""
        body = self._file.tree.body
        imports = [node for node in body if isinstance(node, IMPORTS) and node.lineno < row]
        ordinary = [node for node in imports if first_name(node) != "__future__"]
        passed = [node for node in body if (imports[-1].lineno if imports else 0) < node.lineno < row]
        settings = [node for node in passed if not hasattr(node, "body") and "environ" in self._file.segment(node)]
        if settings and module not in sys.stdlib_module_names:
            return settings[-1], True  # The library may read these variables as it loads.
        if module in sys.stdlib_module_names:
            for node in ordinary:
                name = first_name(node)
                if name not in sys.stdlib_module_names or isinstance(node, ast.ImportFrom) or name > module:
                    return node, False
        else:
            # Only into the last run of imports: code between two runs may set what the library reads as it loads.
            for node in ordinary:
                rest = body[body.index(node) : body.index(imports[-1])]
                is_third_party = first_name(node) not in sys.stdlib_module_names
                sorts_after = isinstance(node, ast.ImportFrom) or first_name(node) > module
                if is_third_party and sorts_after and all(isinstance(other, IMPORTS) for other in rest):
                    return node, False
        if imports:
            return imports[-1], True
        has_docstring = ast.get_docstring(self._file.tree) is not None
        return body[0], has_docstring

    @cached_property
    def _imported(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for node in self._file.nodes:
            for local, qualified in _bindings(node):
                found.setdefault(local, set()).add(qualified)
        return found

    @cached_property
    def _paths(self) -> set[str]:
        """Every name and dotted name in the file's code."""
        return {dotted(node) for node in self._file.nodes if isinstance(node, ast.Name | ast.Attribute)}

    @cached_property
    def _stars(self) -> list[ast.ImportFrom]:
        return [node for node in self._file.tree.body if isinstance(node, ast.ImportFrom) and node.names[0].name == "*"]

    @cached_property
    def _assigned(self) -> Counter[tuple[ast.AST, str]]:
        """The names that each scope binds by other means than an import."""
        found: Counter[tuple[ast.AST, str]] = Counter()
        for node in self._file.nodes:
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                name = node.id
            elif isinstance(node, ast.arg):
                name = node.arg
            elif isinstance(node, DEFINITIONS):
                name = node.name
            else:
                continue
            scopes = (FunctionNode, ast.ClassDef, ast.Module)
            found[next(scope for scope in self._file.ancestors(node) if isinstance(scope, scopes)), name] += 1
        return found


def _own_imports(block: ast.AST, site: Site) -> Iterator[ast.stmt]:
    """The imports that are sure to have run, in a block that holds the site."""
    for field in ("body", "orelse", "finalbody"):
        body = getattr(block, field, None)
        if isinstance(body, list) and body and not isinstance(block, ast.ClassDef):
            if body[0].lineno <= site.node.lineno <= (body[-1].end_lineno or 0) or isinstance(block, ast.Module):
                yield from (node for node in body if isinstance(node, IMPORTS))


def _bindings(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Each name that an import binds, and what it then stands for."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            top = alias.name.partition(".")[0]
            yield (alias.asname, alias.name) if alias.asname else (top, top)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            yield alias.asname or alias.name, f"{'.' * node.level}{node.module}.{alias.name}"


def first_name(node: ast.Import | ast.ImportFrom) -> str:
    return (node.names[0].name if isinstance(node, ast.Import) else node.module or ".").partition(".")[0]
