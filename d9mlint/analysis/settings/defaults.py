"""Hydra's defaults lists: which files make up a run's settings, and where each one goes."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from posixpath import dirname, normpath

from d9mlint.analysis.settings.nodes import Node
from d9mlint.source.documents import Document

Package = tuple[str, ...]
_HEADER = re.compile(r"(?:\s*#[^\r\n]*[\r\n])*?\s*#\s*@package\s+(\S+)")
_DEEPEST, _MOST_FILES = 20, 500


class Folder:
    """The files below a `config_path`, by their names without a suffix."""

    def __init__(self, path: Path, files: list[Path], read: Callable[[Path], Document | None]) -> None:
        self.files = {file.relative_to(path).with_suffix("").as_posix(): file for file in sorted(files)}
        self.read = read

    def options(self, group: str) -> list[str]:
        return [name.rpartition("/")[2] for name in self.files if dirname(name) == group]


class Composition:
    """`groups` are those that a command line can choose from. `absent` are the parts that no file holds."""

    def __init__(self, folder: Folder, name: str, choices: Mapping[str, str] | None = None) -> None:
        self._folder = folder
        self._choices: dict[str, object] = dict(choices or {})
        self.groups: dict[str, object] = {}
        self.absent: dict[str, Package] = {}
        name = _bare(name)
        self._count = 0
        list(self._parts(name, (), 0))  # An `override` further down holds for the entries above it.
        self._count, self.groups, self.absent = 0, {}, {}
        self.root: Node | None = None
        parts = list(self._parts(name, (), 0))
        if primary := folder.read(folder.files[name]) if name in folder.files else None:
            self.root = Node(primary, primary.root, {})
            for part in parts:
                self.root = self.root.under(part)

    def _parts(self, name: str, package: Package, depth: int, *, is_set: bool = False) -> Iterator[Node]:
        path = self._folder.files.get(name)
        self._count += 1
        if path is None or depth > _DEEPEST or self._count > _MOST_FILES:
            self.absent[name] = package
            return
        if (file := self._folder.read(path)) is None:
            return
        group = dirname(name)
        if (header := _HEADER.match(file.text)) and not is_set:
            package = _package(header[1].replace("_group_", group.replace("/", ".")), ())
        node = Node(file, file.root)
        own = dict(node.children)
        listed = own.pop("defaults").entry.plain if "defaults" in own else None
        items = listed if type(listed) is list else []
        for item in items if "_self_" in items else [*items, "_self_"]:
            if item == "_self_":
                yield _nested(node._replace(merged=own), package)
            elif type(item) is str:
                target, _, place = item.partition("@")
                inner = _package(place or dirname(target).strip("/").replace("/", "."), package)
                yield from self._parts(_within(dirname(name), _bare(target)), inner, depth + 1, is_set=bool(place))
            elif type(item) is dict:
                for key, option in item.items():
                    yield from self._group(str(key), option, dirname(name), package, depth)

    def _group(self, key: str, option: object, parent: str, package: Package, depth: int) -> Iterator[Node]:
        *words, last = key.split() or [""]
        relative, _, place = last.partition("@")
        group = _within(parent, relative)
        if group.partition("/")[0] == "hydra" or key == "optional":
            return
        if "override" in words:
            self._choices.setdefault(group, option)
            return
        option = self._choices.get(group, option)
        if option == "???" or "${" in str(option):
            option = next(iter(self._folder.options(group)), None)
        self.groups[group] = option
        inner = _package(place or relative.strip("/").replace("/", "."), package)
        for name in option if type(option) is list else [] if option is None else [option]:
            name = _within(group, _bare(str(name)))
            if name in self._folder.files or "optional" not in words:
                yield from self._parts(name, inner, depth + 1, is_set=bool(place))


def _bare(name: str) -> str:
    return name.removesuffix(".yaml").removesuffix(".yml")


def _within(group: str, name: str) -> str:
    return normpath(name if name.startswith("/") else f"/{group}/{name}").lstrip("/")


def _package(text: str, parent: Package) -> Package:
    parts = [part for part in text.split(".") if part not in ("", "_here_", "_name_")]
    return tuple(parts[1:]) if parts[:1] == ["_global_"] else (*parent, *parts)


def _nested(node: Node, package: Package) -> Node:
    for key in reversed(package):
        node = node._replace(merged={key: node})
    return node
