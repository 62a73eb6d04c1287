"""Findings as JSON and back. Nothing is made from a record but plain values and the dataclasses of `checks.finding`."""

import ast
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from d9mlint.checks import finding
from d9mlint.checks.finding import Finding
from d9mlint.source.files import Site, SourceFile
from d9mlint.source.project import Project

_CLASSES = {name: kind for name, kind in vars(finding).items() if is_dataclass(kind) and isinstance(kind, type)}
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_POSITION = ("lineno", "col_offset", "end_lineno", "end_col_offset")


class Encoder:
    """A file is its number in the part, or a settings file its path, and a node the way to it in the file's tree."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.files: set[SourceFile] = set()  # Those that the records point into.
        self._numbers = {path: number for number, path in enumerate(paths)}
        self._shared: dict[object, int] = {}
        self._table: list[Any] = []
        self._places: dict[ast.AST, dict[ast.AST, int]] = {}

    def findings(self, findings: list[Finding]) -> dict[str, Any]:
        return {"list": self._encode(findings), "shared": self._table}

    def _encode(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is Site:
            self.files.add(value.file)
            node = self._share(value.node)
            self._table[node] = ["node", self._name(value.file.path), self._way_to(value), _likeness(value.node)]
            return ["site", self._name(value.file.path), node]
        if isinstance(value, ast.AST):
            return ["shared", self._share(value)]
        if isinstance(value, Path):
            return ["path", self._name(value)]
        if type(value) is frozenset:  # An entry point's findings all have the one set of its imports.
            if value not in self._shared:
                number = self._share(value)
                self._table[number] = ["frozenset", *map(self._encode, value)]
            return ["shared", self._shared[value]]
        if type(value) in (list, tuple, set):
            return [type(value).__name__, *map(self._encode, value)]
        assert _CLASSES[type(value).__name__] is type(value)
        return [type(value).__name__, *(self._encode(getattr(value, field.name)) for field in fields(value))]

    def _name(self, path: Path) -> int | str:
        return self._numbers.get(path, str(path))

    def _share(self, value: object) -> int:
        if value not in self._shared:
            self._shared[value] = len(self._table)
            self._table.append(["node", None, None, None])  # Without a site, only its identity counts.
        return self._shared[value]

    def _way_to(self, site: Site) -> list[int] | None:
        """None for a node that the analysis made up."""
        way, node = [], site.node
        for parent in site.file.ancestors(node):
            if parent not in self._places:
                self._places[parent] = {child: n for n, child in enumerate(ast.iter_child_nodes(parent))}
            way.append(self._places[parent][node])
            node = parent  # type: ignore[assignment]
        return way[::-1] or None


class Decoder:
    """Without `trees`, nothing is parsed, and each node is a likeness that is good only for saying where it is."""

    def __init__(self, part: Project, record: dict[str, Any], *, trees: bool) -> None:
        self._part = part
        self._files = list(part.files.values())
        self._record = record
        self._trees = trees
        self._shared: dict[int, Any] = {}

    def findings(self) -> list[Finding]:
        return list(self._decode(self._record["list"]))

    def _decode(self, value: Any) -> Any:
        if type(value) is not list:
            return value
        kind, *rest = value
        if kind == "path":
            return Path(rest[0]) if type(rest[0]) is str else self._files[rest[0]].path
        if kind == "site":
            return Site(self._file(rest[0]), self._decode(["shared", rest[1]]))
        if kind == "shared":
            if rest[0] not in self._shared:
                self._shared[rest[0]] = self._decode(self._record["shared"][rest[0]])
            return self._shared[rest[0]]
        if kind == "node":
            return self._node(*rest)
        if kind in _CONTAINERS:
            return _CONTAINERS[kind](map(self._decode, rest))
        return _CLASSES[kind](*map(self._decode, rest))

    def _file(self, name: int | str) -> SourceFile:
        return self._files[name] if isinstance(name, int) else self._part.documents[Path(name)]

    def _node(self, file: int | str, way: list[int] | None, likeness: list[Any] | None) -> ast.AST:
        if way is None or not self._trees:
            return _from_likeness(likeness) if likeness else ast.Pass()
        node: ast.AST = self._file(file).tree
        for step in way:
            node = next(islice(ast.iter_child_nodes(node), step, None))
        return node


def _likeness(node: ast.AST) -> list[Any]:
    """All that `range_of` looks at."""
    position = [getattr(node, name, None) for name in _POSITION]
    if type(node) is ast.Call and type(node.func) is ast.Attribute:
        return [position, _likeness(node.func)[0], node.func.attr]
    return [position]


def _from_likeness(likeness: list[Any]) -> ast.AST:
    position, *method = likeness
    node: ast.AST = ast.Pass()
    if method:
        node = ast.Call(ast.Attribute(ast.Constant(None), method[1], ast.Load()), [], [])
        vars(node.func).update(zip(_POSITION, method[0], strict=True))
    vars(node).update(zip(_POSITION, position, strict=True))
    return node
