"""Which file an import means. This takes the project's paths alone, so nothing is parsed for it."""

import sys
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from d9mlint.source.project import Project


class Resolver:
    def __init__(self, project: Project, libraries: Collection[str] = ()) -> None:
        """`libraries` are the modules that are taken to be installed, as those of the standard library are."""
        self.project = project
        self._installed = {*sys.stdlib_module_names, *libraries}
        # One object for each folder, since a path is slow to make, to hash and to compare with another.
        parents: dict[Path, Path] = {}
        self._folder_of = {p: parents.setdefault(f := p.parent, f) for p in (*project.files, *project.unreadable)}
        self._paths = self._folder_of.keys()
        with_modules = {folder for path, folder in self._folder_of.items() if path.suffix != ".ipynb"}
        self._folders = {folder for parent in with_modules for folder in (parent, *parent.parents)}
        self._tops: dict[tuple[Path, str], Path | None] = {}
        self._children: dict[tuple[Path, str], Path | None] = {}
        self._chains: dict[tuple[Path, str, int], list[Path]] = {}

    def folder_of(self, path: Path) -> Path:
        return self._folder_of.get(path) or path.parent

    def is_package(self, folder: Path) -> bool:
        return self.child(folder, "__init__") is not None

    def child(self, folder: Path, name: str) -> Path | None:
        """A module's file, or a package's folder."""
        key = (folder, name)
        if key not in self._children:
            self._children[key] = self._child(folder, name) if name in self._names else None
        return self._children[key]

    def top_level(self, folder: Path, name: str) -> Path | None:
        """What `import name` means to code in a folder, if the project has it."""
        key = (folder, name)
        if key not in self._tops:
            self._tops[key] = self._search(folder, name) if name in self._names else None
        return self._tops[key]

    def resolve(self, importer: Path, name: str, level: int = 0) -> list[Path]:
        """The packages and the module that an import loads, outermost first; empty if it is not the project's."""
        key = (self.folder_of(importer), name, level)
        chain = self._chains.get(key)
        if chain is None:
            chain = self._chains[key] = self.chain(*key)
        return chain

    def chain(self, folder: Path, name: str, level: int) -> list[Path]:
        """The same for code in a folder."""
        parts = name.split(".") if name else []
        if level:
            found = next(iter([folder, *folder.parents][level - 1 :]), None)
        else:
            found = self.top_level(folder, parts.pop(0)) if parts else None
        chain = []
        while found is not None:
            chain.append(found)
            if not parts:
                return chain
            found = self.child(found, parts.pop(0))
        return []

    @cached_property
    def _importable(self) -> dict[str, list[Path]]:
        """The modules and regular packages that are in no package, by name."""
        found: dict[str, list[Path]] = {}
        for path, folder in self._folder_of.items():
            module, around = (folder, folder.parent) if path.name == "__init__.py" else (path, folder)
            if path.suffix == ".py" and not self.is_package(around):
                found.setdefault(module.stem, []).append(module)
        return found

    @cached_property
    def _names(self) -> set[str]:
        return {*(path.stem for path in self._paths), *(folder.name for folder in self._folders)}

    def _child(self, folder: Path, name: str) -> Path | None:
        package, module = folder / name, folder / f"{name}.py"
        is_regular = package in self._folders and package / "__init__.py" in self._paths
        return module if module in self._paths and not is_regular else package if package in self._folders else None

    def _search(self, folder: Path, name: str) -> Path | None:
        base = folder
        while self.is_package(base):
            base = base.parent
        found = self.child(base, name)
        if name in self._installed:
            # Only a real module beside the script hides an installed one.
            return found if found and (found in self._paths or self.is_package(found)) else None
        if found:
            return found
        nearby = [folder, *folder.parents][: max(len(folder.parts) - len(self.project.root.parts) + 1, 0)]
        for place in (*nearby, *(path / "src" for path in nearby)):
            if found := self.child(place, name):
                return found
        elsewhere = self._importable.get(name, [])  # The script may extend `sys.path`.
        return elsewhere[0] if len(elsewhere) == 1 and name not in self.project.requirements else None
