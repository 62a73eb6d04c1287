"""From the paths that the user named to projects: the settings of each, the files to read, and those to report on."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from d9mlint.source.discovery import SUFFIXES, is_root, project_root, source_files
from d9mlint.source.documents import is_document
from d9mlint.source.errors import Complain, InputError
from d9mlint.source.monorepo import Monorepo
from d9mlint.source.requirements import Version, console_scripts
from d9mlint.source.settings import Settings, read_settings


class Piped(NamedTuple):
    """Standard input, and the file whose place it takes."""

    path: Path
    data: bytes


@dataclass(frozen=True)
class Layout:
    """`paths` are sorted. They include the `named` ones, and packages that it imports from others in its monorepo.

    `documents` are the files that may hold the program's settings. They can be `named` too.
    """

    root: Path
    settings: Settings
    requirements: dict[str, Version | None]
    console_scripts: list[str]
    paths: list[Path]
    named: frozenset[Path]
    documents: list[Path]


def layouts(
    names: Sequence[str],
    overrides: Mapping[str, Any],
    rules: Collection[str],
    complain: Complain,
    piped: Piped | None = None,
) -> Iterator[Layout]:
    """Each file belongs to its nearest project, however it was named. `piped` is named too, and need not exist."""
    planner = _Planner(overrides, rules, complain)
    for path in [*_existing(names, complain), *([piped.path] if piped else [])]:
        planner.name(path)
    return planner.layouts()


def _existing(names: Sequence[str], complain: Complain) -> Iterator[Path]:
    for name in names:
        try:
            os.stat(name)
        except OSError as error:
            complain(InputError(f"{name}: cannot read: {error.strerror}"))
            continue
        path = Path(os.path.realpath(name))
        if path.is_dir() or path.is_file():
            yield path
        else:
            complain(InputError(f"{name}: cannot read: not a file or a folder"))


class _Planner:
    def __init__(self, overrides: Mapping[str, Any], rules: Collection[str], complain: Complain) -> None:
        self._overrides = overrides
        self._rules = rules
        self._complain = complain
        self._named: dict[Path, set[Path]] = {}
        self._listings: dict[Path, list[Path]] = {}
        self._monorepo = Monorepo()
        self._settings = cache(self._read_settings)
        self._root_of = cache(project_root)

    def name(self, path: Path) -> None:
        is_folder = os.path.isdir(path)
        root = self._root_of(path if is_folder else path.parent)
        if (settings := self._settings(root)) is None:
            return
        own = self._named.setdefault(root, set())
        if not is_folder:
            own.add(path)
            return
        self._listings[path] = source_files(path, self._complain)
        owners = {path: root}
        for file in sorted(self._listings[path], key=is_document):
            owner = _owner(file.parent, owners)
            if not settings.excludes(file) and (owner in self._named or not is_document(file)):
                self._named.setdefault(owner, set()).add(file)

    def layouts(self) -> Iterator[Layout]:
        self._monorepo.add(self._named)
        for root, named in self._named.items():
            settings = self._settings(root)
            if settings and (kept := {path for path in named if not settings.excludes(path)}):
                yield self._layout(root, settings, kept)

    def _layout(self, root: Path, settings: Settings, named: set[Path]) -> Layout:
        own = {*(self._listings.get(root) or source_files(root, lambda _: None)), *named}
        documents = sorted(filter(is_document, own))
        own.difference_update(documents)
        requirements = self._monorepo.requirements(root)
        paths = sorted({*own, *self._monorepo.borrowed(root, own, requirements)})
        links = {path for path in named if os.path.islink(path) and self._is_read_as_itself(path, own)}
        if settings.folder != root:
            settings = replace(settings, entry_points=[*_own_entry_points(settings, own)])
        scripts = console_scripts(root, self._monorepo.manifest(root))
        return Layout(root, settings, requirements, scripts, paths, frozenset(named - links), documents)

    def _is_read_as_itself(self, link: Path, own: Collection[Path]) -> bool:
        """Whether a link's target is checked and fixed under its own name."""
        target = Path(os.path.realpath(link))
        return os.path.isfile(target) and any(target in files for files in (own, *self._named.values()))

    def _read_settings(self, root: Path) -> Settings | None:
        try:
            folder = self._monorepo.home_of_settings(root)
            settings = read_settings(self._monorepo.manifest(folder), folder, self._rules)
        except InputError as error:
            self._complain(error)
            return None
        tables = [str(folder / name) for name in settings.extend_libraries]
        return replace(settings, extend_libraries=tables, **self._overrides)


def _owner(folder: Path, known: dict[Path, Path]) -> Path:
    """The project of a folder that lies below a known one."""
    if folder not in known:
        known[folder] = folder if is_root(folder) else _owner(folder.parent, known)
    return known[folder]


def _own_entry_points(settings: Settings, files: Collection[Path]) -> Iterator[str]:
    """Inherited settings list the entry points of every project."""
    for target in settings.entry_points:
        name, colon, function = target.partition(":")
        if name.endswith(SUFFIXES):
            if settings.folder / name in files:
                yield f"{settings.folder / name}{colon}{function}"
        else:
            module = "/" + name.replace(".", "/")
            if any(file.as_posix().endswith((f"{module}.py", f"{module}/__init__.py")) for file in files):
                yield target
