"""What a project takes from the others in its repository: settings, a lock file, and the packages that it imports."""

import contextlib
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from d9mlint.source.discovery import git, has_manifest, source_files
from d9mlint.source.disk import read_code
from d9mlint.source.errors import InputError
from d9mlint.source.requirements import Version, distribution_name, is_workspace, read_requirements
from d9mlint.source.settings import has_settings
from d9mlint.source.toml import read_toml

_MANIFEST = "pyproject.toml"
_IMPORT = re.compile(rb"\b(?:from +(\w+)[\w.]* +import\b|import +([\w.]+(?: +as +\w+)?(?:, *[\w.]+)*))")


class Monorepo:
    def __init__(self) -> None:
        self.manifest = cache(_read_manifest)
        self._seen: set[Path] = set()
        self._tracked = cache(_tracked_projects)
        self._modules = cache(_top_level_modules)

    def add(self, roots: Iterable[Path]) -> None:
        """Projects that git may not know."""
        self._seen.update(roots)

    def home_of_settings(self, root: Path) -> Path:
        """The nearest folder up whose `pyproject.toml` has `[tool.d9mlint]`, or else the project's own."""
        if has_settings(self.manifest(root)):
            return root
        return next((folder for folder in root.parents if self._may_hold_settings(folder)), root)

    def requirements(self, root: Path) -> dict[str, Version | None]:
        """Those of other members are left out: their code is at hand, and is read as the project's own."""
        above = self._enclosing(root)
        workspace = next((folder for folder in above if is_workspace(self._foreign_manifest(folder))), None)
        found = read_requirements(root, self.manifest(root), workspace)
        for folder in above:
            found = found or read_requirements(folder, self._foreign_manifest(folder))
        members = {distribution_name(self._foreign_manifest(member)) for member in self._others(root)} if found else ()
        return {name: version for name, version in found.items() if name not in members or name == "d9mlint"}

    def borrowed(self, root: Path, own: Collection[Path], requirements: Collection[str]) -> set[Path]:
        """The files of each package that the project imports, and that just one member outside it has."""
        offered: dict[str, list[Path]] = {}
        for member in self._others(root):
            for module in () if member.is_relative_to(root) else self._modules(member):
                if not root.is_relative_to(module):
                    offered.setdefault(module.stem, []).append(module)
        if not offered:
            return set()
        taken = {
            *requirements,
            *sys.stdlib_module_names,
            *(p.parent.name if p.stem == "__init__" else p.stem for p in own),
        }
        found: set[Path] = set()
        pending = list(own)
        while pending:
            for name in _imported_names(pending.pop()) - taken:
                taken.add(name)
                if len(modules := offered.get(name, [])) == 1:
                    files = source_files(modules[0], lambda _: None) if modules[0].is_dir() else modules
                    new = [file for file in files if file.suffix == ".py"]
                    found.update(new)
                    pending += new
        return found

    def _others(self, root: Path) -> list[Path]:
        above = self._enclosing(root)
        top = above[-1] if above else root
        seen = (other for other in self._seen if other.is_relative_to(top))
        return sorted({*above, *seen, *self._tracked(top)} - {root})

    def _enclosing(self, root: Path) -> list[Path]:
        """The projects around one, the nearest first, up to the top of its repository."""
        found = []
        for folder in (root, *root.parents):
            is_top = os.path.exists(folder / ".git")
            if folder != root and (is_top or folder in self._seen or has_manifest(folder)):
                found.append(folder)
            if is_top:
                break
        return found

    def _may_hold_settings(self, folder: Path) -> bool:
        try:
            return has_settings(self.manifest(folder))
        except InputError:
            return b"d9mlint" in _bytes_of(folder / _MANIFEST)

    def _foreign_manifest(self, folder: Path) -> dict[str, Any]:
        """Another project's broken file does not stop this one."""
        try:
            return self.manifest(folder)
        except InputError:
            return {}


def _read_manifest(folder: Path) -> dict[str, Any]:
    return read_toml(folder / _MANIFEST) if has_manifest(folder) else {}


def _tracked_projects(top: Path) -> list[Path]:
    listed = git(top, "ls-files", "-z", "--", f"*/{_MANIFEST}") if os.path.exists(top / ".git") else None
    return [(top / name).parent for name in (listed or "").split("\0") if name]


def _top_level_modules(member: Path) -> list[Path]:
    return [path for folder in (member, member / "src") for path in _entries(folder) if _is_module(path)]


def _entries(folder: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError):
        yield from folder.iterdir()


def _is_module(path: Path) -> bool:
    return os.path.isfile(path if path.suffix == ".py" else path / "__init__.py")


def _bytes_of(path: Path) -> bytes:
    try:
        return read_code(path)
    except InputError:
        return b""


def _imported_names(path: Path) -> set[str]:
    """From the bytes, since nothing is parsed yet. A name too many only costs time."""
    found = _IMPORT.findall(_bytes_of(path))
    listed = b",".join(source or modules for source, modules in found).decode()
    return set(re.findall(r"(?:^|,) *(\w+)", listed))
