"""A project as the user named it: all of its files, the named ones, and its settings."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from d9mlint.source.discovery import project_root, python_files
from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile, display, read_source
from d9mlint.source.requirements import Version, console_scripts, read_requirements
from d9mlint.source.settings import Settings, read_settings
from d9mlint.source.toml import read_toml

Complain = Callable[[InputError], None]


@dataclass(frozen=True)
class Project:
    root: Path
    settings: Settings
    requirements: dict[str, Version | None]
    console_scripts: list[str]
    files: dict[Path, SourceFile]
    unreadable: frozenset[Path]
    named: frozenset[Path]

    def is_excluded(self, path: Path) -> bool:
        return _is_excluded(path.relative_to(self.root), self.settings.exclude)


def open_projects(
    paths: Sequence[str], overrides: Mapping[str, Any], rules: Collection[str], complain: Complain
) -> Iterator[Project]:
    by_root: dict[Path, list[Path]] = {}
    for name in paths:
        path = Path(os.path.realpath(name))
        try:
            path.stat()
        except OSError as error:
            complain(InputError(f"{name}: cannot read: {error.strerror}"))
            continue
        if path.is_dir() or path.is_file():
            by_root.setdefault(project_root(path), []).append(path)
        else:
            complain(InputError(f"{name}: cannot read: not a file or a folder"))
    for root, named in by_root.items():
        try:
            yield _open(root, named, overrides, rules, complain)
        except InputError as error:
            complain(error)


def _open(
    root: Path, paths: list[Path], overrides: Mapping[str, Any], rules: Collection[str], complain: Complain
) -> Project:
    manifest = root / "pyproject.toml"
    pyproject = read_toml(manifest) if manifest.is_file() else {}
    settings = replace(read_settings(pyproject, manifest, rules), **overrides)
    everything = python_files(root, complain if root in paths else lambda _: None)
    named: set[Path] = set()
    for path in paths:
        if path.suffix == ".ipynb":
            complain(InputError(f"{display(path)}: cannot check notebooks; export it as a script"))
        else:
            named.update(everything if path == root else python_files(path, complain) if path.is_dir() else [path])
    named = {path for path in named if not _is_excluded(path.relative_to(root), settings.exclude)}

    files, unreadable = {}, set()
    for path in sorted({*everything, *named}):
        if path.is_symlink() and path.resolve().is_relative_to(root) and path.resolve().suffix == ".py":
            named.discard(path)  # Its target is checked and fixed under its own name.
        try:
            files[path] = read_source(path)
        except InputError as error:
            unreadable.add(path)
            if path in named:
                complain(error)
    requirements, scripts = read_requirements(root, pyproject), console_scripts(root, pyproject)
    return Project(root, settings, requirements, scripts, files, frozenset(unreadable), frozenset(named))


def _is_excluded(relative: Path, patterns: list[str]) -> bool:
    if not patterns:
        return False
    names = [name for path in (relative, *relative.parents[:-1]) for name in (path.as_posix(), path.name)]
    bare = [pattern.removeprefix("./").removeprefix("**/").rstrip("/") for pattern in patterns]
    return any(fnmatch(name, pattern) for name in names for pattern in bare)
