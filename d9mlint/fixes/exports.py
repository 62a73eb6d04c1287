"""What an import of the project's own modules brings with it: names, libraries and settings of the environment."""

import ast
from collections.abc import Iterable, Iterator

from d9mlint.analysis.import_paths import Resolver
from d9mlint.analysis.modules import statements, targets
from d9mlint.analysis.names import CONFIGURES
from d9mlint.checks.shared.loaded_libraries import with_dependencies
from d9mlint.source.errors import InputError
from d9mlint.source.files import DEFINITIONS, SourceFile
from d9mlint.source.project import Project
from d9mlint.tables.index import Tables

Import = ast.Import | ast.ImportFrom


class Exports:
    def __init__(self, project: Project, tables: Tables) -> None:
        self._project = project
        self._tables = tables
        self._resolver = Resolver(project, tables.by_module)
        self._names: dict[SourceFile, dict[str, str]] = {}

    def of(self, file: SourceFile, star: ast.ImportFrom) -> dict[str, str]:
        """Each name that a star takes from one of the project's modules, and what it imports. Empty for any other."""
        source = next(reversed(self._sources(file, star)), None)
        if source is None:
            return {}
        if source not in self._names:
            names = self._names[source] = {}
            for node in statements(_body(source), into_functions=False):
                if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                    names |= self.of(source, node) | {f"*{node.module}": ""}
                elif isinstance(node, DEFINITIONS):
                    names[node.name] = ""
                else:
                    names |= {target.id: "" for target in targets(node) if isinstance(target, ast.Name)}
                    is_sure = node in source.tree.body and "__all__" not in source.text
                    names |= {local: qualified * is_sure for local, qualified in bindings(node)}
        return self._names[source]

    def meaning(self, file: SourceFile, star: ast.ImportFrom, local: str) -> str | None:
        """What a star makes of a name: None if it leaves it alone, and the empty string for anything but an import."""
        names = self.of(file, star)
        for module in (star.module or "", *(name[1:] for name in names if name.startswith("*"))):
            if self._tables.provides(self._tables.canonical(f"{module.replace('pylab', 'numpy')}.{local}")):
                return ""
        return names.get(local)

    def is_opaque(self, file: SourceFile, node: Import) -> bool:
        """Whether it is a star from a library whose names are not known."""
        if not (isinstance(node, ast.ImportFrom) and node.names[0].name == "*"):
            return False
        return not (self._sources(file, node) or self._tables.library_of(node.module or ""))

    def configures(self, file: SourceFile, node: Import) -> bool:
        """Whether an import may set the environment: in a module's own statement, or in a function that one calls."""
        for source in (source for source in self._closure(file, [node]) if CONFIGURES.search(source.text)):
            for top in (top for top in _body(source) if not isinstance(top, DEFINITIONS)):
                if (
                    isinstance(getattr(top, "value", None), ast.Call) and isinstance(top, ast.Expr)
                ) or CONFIGURES.search(source.segment(top)):
                    return True
        return False

    def is_loaded_by(self, file: SourceFile, nodes: Iterable[Import], module: str) -> bool:
        """Whether these imports load a library, or one that is built on it."""
        nodes = list(nodes)
        inner = (node for source in self._closure(file, nodes) for node in _body(source))
        loaded = {name.partition(".")[0] for node in (*nodes, *inner) for _, name in bindings(node)}
        return any(module in with_dependencies(self._tables, name) for name in loaded)

    def _closure(self, file: SourceFile, nodes: list[Import]) -> set[SourceFile]:
        found: set[SourceFile] = set()
        pending = [source for node in nodes for source in self._sources(file, node)]
        while pending:
            if (source := pending.pop()) not in found:
                found.add(source)
                imports = (node for node in _body(source) if isinstance(node, Import))
                pending += (other for node in imports for other in self._sources(source, node))
        return found

    def _sources(self, file: SourceFile, node: Import) -> list[SourceFile]:
        resolver, files = self._resolver, self._project.files
        if isinstance(node, ast.Import):
            paths = [path for alias in node.names for path in resolver.resolve(file.path, alias.name)]
        else:
            paths = resolver.resolve(file.path, node.module or "", node.level)
            members = (resolver.child(paths[-1], alias.name) for alias in node.names) if paths else ()
            paths = [*paths, *filter(None, members)]
        return [found for path in paths if (found := files.get(path) or files.get(path / "__init__.py"))]


def _body(file: SourceFile) -> list[ast.stmt]:
    try:
        return file.tree.body
    except InputError:
        return []


def bindings(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Each name that an import binds, and what it then stands for."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            top = alias.name.partition(".")[0]
            yield (alias.asname, alias.name) if alias.asname else (top, top)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            yield alias.asname or alias.name, f"{'.' * node.level}{node.module}.{alias.name}"
