"""Writes to cells, logged so that each arm of a branch, and each entry point, starts from the same state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from d9mlint.analysis.values import ABSENT, ITEM, VALUE, Cell, Scope, Value, clock, join

T = TypeVar("T")
Writes = dict[tuple[Cell, Any], Value | None]


class Heap:
    def __init__(self) -> None:
        self._journal: Writes | None = None
        self._since = 0  # A cell made after this was made in the open arm, and the other arms never see it.
        self._run: Writes | None = None
        self._imports: list[tuple[int, int]] = []
        self._run_start = 0

    def store(self, cell: Cell, key: Any, value: Value) -> None:
        if self._journal is not None and cell.born < self._since:
            self._journal.setdefault((cell, key), cell.slots.get(key))
        if self._run is not None and self._outlives_run(cell):
            self._run.setdefault((cell, key), cell.slots.get(key))
        cell.slots[key] = value

    def add(self, cell: Cell, key: Any, value: Value) -> None:
        old = cell.slots.get(key)
        self.store(cell, key, value if old is None else join((old, value)))

    def trial(self, action: Callable[[], T]) -> tuple[T, Writes]:
        """Do something, undo its writes, and return them."""
        saved = self._journal, self._since
        journal: Writes = {}
        self._journal, self._since = journal, next(clock)
        try:
            result = action()
        finally:
            self._journal, self._since = saved
        writes: Writes = {(cell, key): cell.slots.get(key) for cell, key in journal}
        _undo(journal)
        return result, writes

    def merge(self, arms: Sequence[Writes], *, only: Cell | None = None, without: Cell | None = None) -> None:
        """Each place that an arm wrote to may now hold what any of the arms left there."""
        written: dict[tuple[Cell, Any], list[Value | None]] = {}
        for number, writes in enumerate(arms):
            for place, value in writes.items():
                if place not in written:  # What the other arms leave there comes in the place of the first of them.
                    written[place] = [place[0].slots.get(place[1])] if number else []
                written[place].append(value)
        for (cell, key), values in written.items():
            if cell is without or (only is not None and cell is not only):
                continue
            if len(values) < len(arms) and (cell, key) in arms[0]:
                values.append(cell.slots.get(key))
            if type(cell) is Scope or key in (ITEM, VALUE):
                self.store(cell, key, join(value for value in values if value is not None))
            else:
                self.store(cell, key, join(value or ABSENT for value in values))

    @contextmanager
    def run(self) -> Iterator[None]:
        """One entry point. Modules are shared by all of them, so what it writes to their objects is undone."""
        journal: Writes = {}
        self._run, self._run_start, self._imports = journal, next(clock), []
        try:
            yield
        finally:
            self._run = self._journal = None
            _undo(journal)

    @contextmanager
    def importing(self) -> Iterator[None]:
        """A module's own code, whose writes stay."""
        saved = self._journal, self._run
        self._journal = self._run = None
        start = next(clock)
        try:
            yield
        finally:
            self._journal, self._run = saved
            if self._run is not None:
                self._imports.append((start, next(clock)))

    def _outlives_run(self, cell: Cell) -> bool:
        born = cell.born
        if born < self._run_start:
            return True
        for start, end in reversed(self._imports):
            if born > start:
                return born < end
        return False


def _undo(journal: Writes) -> None:
    for (cell, key), old in journal.items():
        if old is None:
            cell.slots.pop(key, None)
        else:
            cell.slots[key] = old
