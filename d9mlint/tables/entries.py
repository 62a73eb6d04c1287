"""One library's rows by name, and the rows as they hold for one callable."""

import ast
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from fnmatch import fnmatchcase

from d9mlint.tables.reader import expand_all
from d9mlint.tables.schema import Library, Row

_NONE = ast.Constant(None)


class Entries:
    def __init__(self, tables: Iterable[Library], holds: Callable[[Row], bool]) -> None:
        self.rows: list[Row] = []
        self.exact: dict[str, list[Row]] = {}
        self.bases: dict[str, str] = {}
        self._exports: dict[str, str] = {}
        self.positions: dict[str, str] = {}
        self.replaceable: set[str] = set()  # The names that have an equivalent.
        self.originals: dict[str, str] = {}  # By equivalent, for those that are not `d9m`'s.
        self._patterns: list[tuple[str, Row]] = []
        for table in tables:
            self.bases |= _inverted(table.bases)
            self.positions |= _inverted(table.positions)
            self._exports |= _inverted(table.exports)
            for row in filter(holds, table.rows):
                self._add(row)
        self.parents = {name.rpartition(".")[0] for name in self.exact}

    def exported(self, name: str) -> str:
        """The name under which the rows know one that another module exports too. Else the empty string."""
        module, _, last = name.rpartition(".")
        other = self._exports.get(name) or self._exports.get(f"{module}.*")
        return (
            f"{other}.{last}"
            if other and not any(name in part for part in (self.exact, self.parents, self.bases))
            else ""
        )

    def matching(self, name: str) -> Iterator[Row]:
        rows = (*self.exact.get(name, ()), *(row for text, row in self._patterns if fnmatchcase(name, text)))
        return (row for row in dict.fromkeys(rows) if not any(fnmatchcase(name, text) for text in row.except_))

    def _add(self, row: Row) -> None:
        self.rows.append(row)
        for name in row.names:
            if "*" in name:
                self._patterns.append((name.replace("?", "[?]"), row))
            else:
                self.exact.setdefault(name, []).append(row)
            if row.equivalent:
                original = name.removesuffix(".__call__")
                self.replaceable.add(original)
                equivalent = row.equivalent_of(original)
                if equivalent and not equivalent.startswith("d9m.") and equivalent not in self.replaceable:
                    self.originals.setdefault(equivalent, original)


def inherited(own: tuple[Row, ...], of_base: Iterable[Row]) -> Iterator[Row]:
    """The base's rows on matters that the subclass has none on. An equivalent stands in for the base alone."""
    settled = {matter for row in own for matter in _matters(row)}
    return (row for row in of_base if row not in own and not row.equivalent and settled.isdisjoint(_matters(row)))


def placed(row: Row, positions: str, *, is_inherited: bool = False) -> Row:
    """The row with its parameters where one callable has them. A subclass's constructor may have its own order."""
    names = [name.strip() for name in positions.split(",") if name]
    if not is_inherited:
        names = row.positional + [name if name not in row.positional else "_" for name in names[len(row.positional) :]]
    if names == row.positional:
        return row
    moved = copy(row)
    moved.defaults = row.defaults | {name: _NONE for name in names if name not in (*row.positional, *row.defaults)}
    moved.positional = names
    return moved


def _matters(row: Row) -> set[str]:
    said = {"draws": row.draws or row.generator, "seeds": row.seeds, "op": row.op, "does": row.does}
    return {matter for matter, value in said.items() if value} | ({"returns"} if row.returns else set())


def _inverted(groups: dict[str, list[str]]) -> dict[str, str]:
    return {name: key for key, names in groups.items() for name in expand_all(names)}
