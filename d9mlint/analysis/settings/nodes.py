"""From the entries of settings files to the interpreter's values."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from d9mlint.analysis.effects import Mark
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.interpreter.mappings import ORIGIN, Origin, setting
from d9mlint.analysis.names import A_SEED, DETERMINISM, NEGATED
from d9mlint.analysis.values import ABSENT, FLOAT, INT, STR, UNKNOWN, Items, Union, Value, join, spread
from d9mlint.source.documents import Document
from d9mlint.source.entries import OPAQUE, Entry, KeyPath
from d9mlint.source.files import Site

_CUDA = re.compile(r"cuda(:\d+)?")
_NAME = re.compile(r"[A-Za-z_][\w.]*|.*\.(ya?ml|json|toml)")
_LONGEST_LIST = 64
_KINDS: dict[type, Value] = {str: STR, int: INT, float: FLOAT}


class Node(NamedTuple):
    """An entry of a file. Where several files were merged, `merged` holds a mapping's children."""

    file: Document
    entry: Entry
    merged: dict[Any, Node] | None = None

    @property
    def site(self) -> Site:
        return self.file.site_of(self.entry)

    @property
    def is_mapping(self) -> bool:
        return self.merged is not None or type(self.entry.value) is dict

    @property
    def children(self) -> dict[Any, Node]:
        if self.merged is not None:
            return self.merged
        entries = self.entry.value.items() if self.is_mapping else ()
        return {key: Node(self.file, entry) for key, entry in entries}

    def at(self, path: KeyPath) -> Node | None:
        child = self.children.get(path[0]) if path else None
        return self if not path else child and child.at(path[1:])

    def under(self, other: Node) -> Node:
        """With another's values over its own. `???` overrides nothing."""
        if not (self.is_mapping and other.is_mapping):
            return self if other.entry.value == "???" else other
        children = dict(self.children)
        for key, child in other.children.items():
            children[key] = children[key].under(child) if key in children else child
        return (other if "_target_" in other.children else self)._replace(merged=children)


class Converter:
    """Several nodes for one place are the files that a run may be given."""

    def __init__(self, vm: Machine, site: Site, origin: Origin) -> None:
        self._vm = vm
        self._site = site
        self._origin = origin

    def value(self, nodes: Sequence[Node], path: KeyPath = ()) -> Value:
        mappings = [node for node in nodes if node.is_mapping]
        lists = [node for node in nodes if type(node.entry.value) is list and not node.is_mapping]
        scalars = [node for node in nodes if not node.is_mapping and type(node.entry.value) is not list]
        found = [
            *([self._mapping(mappings, path)] if mappings else ()),
            *([self._list(lists, path)] if lists else ()),
            *self._scalars(scalars, str(path[-1]) if path else ""),
        ]
        return found[0] if len(found) == 1 else Union(tuple(found))

    def _mapping(self, nodes: Sequence[Node], path: KeyPath) -> Items:
        by_key: dict[object, list[Node]] = {}
        for node in nodes:
            for key, child in node.children.items():
                by_key.setdefault(key, []).append(child)
        made = Items("dict")
        site = nodes[0].site if len(nodes) == 1 else None
        made.slots[ORIGIN] = replace(self._origin, site=site, path=path, nodes=nodes)
        for key, children in by_key.items():
            value = self.value(children, (*path, key))
            made.slots[(key,)] = value if len(children) == len(nodes) else _or_absent(value)
        return made

    def _list(self, nodes: Sequence[Node], path: KeyPath) -> Items:
        items = [Node(node.file, entry) for node in nodes for entry in node.entry.value]
        if len(nodes) == 1 and len(items) <= _LONGEST_LIST:
            return Items.of("list", (self.value([item], (*path, index)) for index, item in enumerate(items)))
        return Items("list", self.value(items, (*path, 0)) if items else None)

    def _scalars(self, nodes: Sequence[Node], key: str) -> list[Value]:
        """Of a seed or a switch, the value that keeps runs from repeating stands for all."""
        if worst := [node for node in nodes if _is_fault(key, node.entry.value)]:
            self._vm.alike[worst[0].site.node] = [node.site for node in worst[1:] if node.file is not worst[0].file]
            nodes = worst[:1]
        elif A_SEED.search(key) and all(type(node.entry.value) is int for node in nodes):
            nodes = sorted(nodes, key=lambda node: node.entry.value != 0)[:1]
        distinct = {(type(node.entry.value), node.entry.value): node for node in reversed(nodes)}
        if any(kind is str and _CUDA.fullmatch(value) for kind, value in distinct):
            self._vm.emit(Mark("gpu", self._site, "torch"))
        values: list[Value] = [
            UNKNOWN if value is OPAQUE else setting(key, value, node.site, soft=self._origin.is_soft)
            for (_, value), node in reversed(distinct.items())
        ]
        if len(values) > 4 and not all(kind is str and _NAME.fullmatch(value) for kind, value in distinct):
            return list(spread(join(_KINDS.get(kind, UNKNOWN) for kind, _ in distinct)))
        return values


def _or_absent(value: Value) -> Union:
    return Union((*spread(value), ABSENT))


def _is_fault(key: str, value: object) -> bool:
    if A_SEED.search(key):
        return value is None or (type(value) is int and value < 0)
    if DETERMINISM.search(key):
        return value is bool(NEGATED.search(key))
    return value is True and "benchmark" in key.lower()
