"""Qualified names as a file spells them, with a new import where it has none."""

import ast
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from d9mlint.analysis.modules import statements
from d9mlint.analysis.names import CONFIGURES, dotted
from d9mlint.analysis.values import FunctionNode
from d9mlint.checks.finding import NAME_MARK
from d9mlint.checks.shared.loaded_libraries import required
from d9mlint.fixes.exports import Exports, bindings
from d9mlint.fixes.syntax import CannotEdit
from d9mlint.source.files import DEFINITIONS, Site, SourceFile
from d9mlint.tables.index import Tables

IMPORTS = (ast.Import, ast.ImportFrom)
# These paths lead to the same functions for the analyzer, but not every function is there.
_PARTIAL_ALIASES = ("compat", ".python.")
_IN_ANY_TENSORFLOW = {"tensorflow.random.set_seed": "tensorflow.compat.v1.set_random_seed"}


@dataclass(frozen=True)
class NewImport:
    """An import statement, and the statement that it goes before, or else after. Or a name that `extends` one."""

    line: str
    anchor: ast.stmt
    after: bool
    extends: bool = False


class Speller:
    def __init__(self, file: SourceFile, tables: Tables, exports: Exports) -> None:
        self._file = file
        self._exports = exports
        self._tables = tables

    def spell(self, code: str, site: Site, *, after: bool = False) -> tuple[str, list[NewImport]]:
        parts, imports = code.split(NAME_MARK), []
        row = (site.node.end_lineno or 0) + 1 if after else site.statement.node.lineno
        for index in range(1, len(parts), 2):
            name = parts[index]
            if "tensorflow.compat.v1" in self._file.text:  # The file may run on either version.
                name = _IN_ANY_TENSORFLOW.get(name, name)
            known = [spelled for spelled in self._spellings(name, site, row) if spelled]
            module = max((m for m in self._tables.short_names if name.startswith(f"{m}.")), key=len, default="")
            if module:  # A longer path serves only if the author writes it too.
                depth = name.removeprefix(module).count(".")
                known = [s for s in known if s.count(".") <= depth or s.rpartition(".")[0] in self._paths]
            if known:
                parts[index] = min(known, key=lambda spelled: (spelled.startswith("_"), spelled.count(".")))
            else:
                parts[index], new = (
                    self._import_short(name, module, site, row) if module else self._import(name, site, row, after)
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
        for statement in self._imports_before(site, row):
            for local, qualified in self._bindings_used(statement):
                if self._is_unambiguous(local, qualified, statement, site):
                    yield from (local + n.removeprefix(qualified) for n in names if f"{n}.".startswith(f"{qualified}."))

    def _imports_before(self, site: Site, row: int) -> list[ast.stmt]:
        blocks = [block for block in self._file.ancestors(site.node) if block is not self._file.tree]
        nested = (node for block in blocks for node in _own_imports(block, site))
        return [node for node in (*self._top_imports, *nested) if node.lineno < row]

    def _bindings_used(self, statement: ast.stmt) -> Iterator[tuple[str, str]]:
        """What a star brings in serves only where the author already relies on it."""
        if statement not in self._stars:
            yield from bindings(statement)
        elif isinstance(statement, ast.ImportFrom):
            found = self._exports.of(self._file, statement).items()
            yield from ((local, meaning) for local, meaning in found if meaning and local in self._paths)

    def _is_unambiguous(self, local: str, qualified: str, statement: ast.stmt, site: Site) -> bool:
        if any(other != qualified for other in self._imported.get(local, ())):
            return False
        functions = [node for node in self._file.ancestors(site.node) if isinstance(node, FunctionNode)]
        if any(self._assigned[scope, local] for scope in (self._file.tree, *functions)):
            return False
        if (owner := self._importer_of(local, site)) and owner not in self._file.ancestors(statement):
            return False  # An import further down makes the name local to the function.
        later = (star for star in self._stars if star.lineno > statement.lineno)
        return not any(self._may_rebind(star, local, qualified) for star in later)

    def _importer_of(self, local: str, site: Site) -> ast.AST | None:
        """The innermost function around a site that imports a name for itself."""
        for function in self._file.ancestors(site.node):
            if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
                own = statements(function.body, into_functions=False)
                if any(name == local for node in own for name, _ in bindings(node)):
                    return function
        return None

    def _may_rebind(self, star: ast.ImportFrom, local: str, qualified: str) -> bool:
        return self._exports.meaning(self._file, star, local) not in (None, qualified)

    def _import(self, name: str, site: Site, row: int, after: bool) -> tuple[str, NewImport]:
        module, _, rest = name.partition(".")
        parent, _, function = name.rpartition(".")
        library = self._tables.by_module.get(module)
        if self._is_optional(module):
            raise CannotEdit
        local = (library.import_as if library else "") or module
        is_telling = "_" in function and not (function in self._paths or self._is_taken(function, name))
        for node in self._imports_before(site, row) if is_telling else ():
            if (
                isinstance(node, ast.ImportFrom)
                and node.module == parent
                and not node.level
                and node not in self._stars
            ):
                return function, NewImport(function, node, after=True, extends=True)
        if (part := rest.partition(".")[0]).isupper() and "." in rest and not self._is_taken(part, f"{module}.{part}"):
            local, line, spelled = part, f"from {module} import {part}", rest  # `import mpi4py` does not load `MPI`.
        elif is_telling and self._is_taken(local, module):
            local, line, spelled = function, f"from {parent} import {function}", function
        else:
            while self._is_taken(local, module):
                local = module if local != module and not local.startswith("_") else f"_{local}"
            line, spelled = f"import {module}" + f" as {local}" * (local != module), f"{local}.{rest}"
        if self._importer_of(local, site) or self._is_loaded_late(module, site):
            return spelled, NewImport(line, site.statement.node, after)  # type: ignore[arg-type]
        return spelled, NewImport(line, *self._place_for(module, site, row))

    def _is_loaded_late(self, module: str, site: Site) -> bool:
        """Whether the code around a site imports or configures libraries itself, so that the top is too early."""
        if module in sys.stdlib_module_names or any(first_name(node) == module for node in self._top_imports):
            return False
        blocks = [node for node in self._file.ancestors(site.node) if isinstance(node, ast.stmt)]
        for node in statements(blocks[-1:]):
            if node.lineno <= site.node.lineno and not hasattr(node, "body"):
                if isinstance(node, IMPORTS) and first_name(node) not in sys.stdlib_module_names:
                    return not self._exports.is_loaded_by(self._file, self._top_imports, module)
                if CONFIGURES.search(self._file.segment(node)):
                    return not self._exports.is_loaded_by(self._file, self._top_imports, module)
        return False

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
        is_borrowed = bool(self._stars) and local in self._paths and local not in self._imported
        is_imported = any(other != module for other in self._imported.get(local, ()))
        is_starred = any(self._may_rebind(star, local, module) for star in self._stars)
        return is_assigned or is_imported or is_borrowed or is_starred

    def _place_for(self, module: str, site: Site, row: int) -> tuple[ast.stmt, bool]:
        """Among the imports that come before the code: standard modules in order, and others last."""
        body = self._file.tree.body
        imports = [node for node in body if isinstance(node, IMPORTS) and node.lineno < row]
        ordinary = [node for node in imports if first_name(node) != "__future__"]
        passed = [node for node in body if (imports[-1].lineno if imports else 0) < node.lineno < row]
        settings = [
            node for node in passed if not isinstance(node, DEFINITIONS) and CONFIGURES.search(self._file.segment(node))
        ]
        settings = [node for node in settings if (node.end_lineno or 0) < row]
        if settings and module not in sys.stdlib_module_names:
            return settings[-1], True  # The library may read these variables as it loads.
        # A module of the project may configure the library, and a star may bring in anything under its name.
        fences = [
            n
            for n in ordinary
            if self._exports.is_opaque(self._file, n)
            or (module not in sys.stdlib_module_names and self._exports.configures(self._file, n))
        ]
        if fences:
            ordinary = ordinary[ordinary.index(fences[-1]) + 1 :]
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
    def _top_imports(self) -> list[ast.Import | ast.ImportFrom]:
        return [node for top in self._file.tree.body for node in (top, *required(top)) if isinstance(node, IMPORTS)]

    @cached_property
    def _imported(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for node in self._file.nodes:
            for local, qualified in bindings(node):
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


def first_name(node: ast.Import | ast.ImportFrom) -> str:
    return (node.names[0].name if isinstance(node, ast.Import) else node.module or ".").partition(".")[0]
