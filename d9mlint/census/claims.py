"""What the library tables say about a case."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from d9m._host import Array, Call, Case, Scaled
from d9mlint.analysis.conditions import Bound
from d9mlint.analysis.values import UNKNOWN, Arguments, Const, Data, Items, Value
from d9mlint.census.workers import Machine
from d9mlint.source.project import Project
from d9mlint.source.requirements import parse_version
from d9mlint.source.settings import Settings
from d9mlint.tables.index import Tables
from d9mlint.tables.schema import Row

_GRAVITY = ("mends", "varies", "raises")


def claims(case: Case, machine: Machine) -> list[Row]:
    """Of the rows that hold for the case on this machine, those that say the worst of it."""
    rows = [row for row in rows_for(case) if row.device in (machine.device, "any")]
    rows = [row for row in rows if _holds(row.versions, row, machine)]
    worst = max((row.strict for row in rows), key=_GRAVITY.index, default=None)
    return [row for row in rows if row.strict == worst]


def rows_for(case: Case) -> Iterator[Row]:
    """The op rows that match the case's call on any device and in any version, by the analyzer's own conditions."""
    if case.is_tabled:
        for name, arguments, receiver in _sites(case.call):
            for row in op_rows():
                named = _among(name, row.names) and not _among(name, row.except_)
                if named and Bound(row, arguments, receiver).verdict().possible:
                    yield row


@cache
def op_rows() -> list[Row]:
    return [row for library in _tables().libraries.values() for row in library.rows if row.op]


def is_substituted(row: Row, machine: Machine) -> bool:
    supports = _tables().libraries["d9m"].supports
    needed = supports.get(row.library.library) or supports.get(row.library.framework, "")
    return row.substituted and _holds(needed, row, machine)


def outgrown(machine: Machine) -> Iterator[str]:
    """For each library that is newer than its table, the table's last version."""
    for name, version in machine.versions.items():
        text = _tables().libraries[name].newest
        newest = parse_version(text)
        if parse_version(version)[: len(newest)] > newest:
            yield f"{name} {text}"


def _sites(call: Call) -> Iterator[tuple[str, Arguments, Value | None]]:
    """Each name by which a row may know the call, with the arguments and the receiver that the row then sees."""
    name = _tables().canonical(call.name)
    if isinstance(layer := call.callee, Call):
        yield name, _arguments(layer.args, layer.kwargs), None
        yield f"{name}.__call__", _arguments(call.args, layer.kwargs | call.kwargs), None
    elif name.startswith("torch.Tensor."):
        for each in name, name.replace("torch.Tensor", "?"):
            yield each, _arguments(call.args[1:], call.kwargs), _abstract(call.args[0])
    else:
        yield name, _arguments(call.args, call.kwargs), None


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return Arguments([*map(_abstract, args)], {name: _abstract(value) for name, value in kwargs.items()})


def _abstract(value: Any) -> Value:
    match value:
        case Array():
            return Data("sparse" if value.layout else "activation" if value.tracked else "tensor", len(value.shape))
        case Scaled():
            return Const(value.full)
        case list() | tuple():
            return Items.of("tuple", map(_abstract, value))
        case Call():
            return UNKNOWN
    return Const(value)


def _among(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, each) if "*" in each else name == each for each in patterns)


def _holds(versions: str, row: Row, machine: Machine) -> bool:
    return _tables().matches(versions, row.library, lambda name: parse_version(machine.versions.get(name, "")))


@cache
def _tables() -> Tables:
    return Tables(Project(Path(), Settings(), {}, [], {}, frozenset(), frozenset()))
