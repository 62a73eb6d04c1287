"""Replacements in a text, and making them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Splice:
    """At one offset, splices go in order of `rank`, so that an import comes before the code that needs it."""

    start: int
    end: int
    text: str
    rank: int = 2

    def overlaps(self, other: "Splice") -> bool:
        return self != other and self.start < other.end and other.start < self.end


def apply(text: str, splices: Iterable[Splice]) -> str:
    parts, position = [], 0
    for splice in merged(splices):
        parts += [text[position : splice.start], splice.text]
        position = splice.end
    return "".join([*parts, text[position:]])


def in_order(splices: Iterable[Splice]) -> list[Splice]:
    return sorted(dict.fromkeys(splices), key=_order)


def merged(splices: Iterable[Splice]) -> Iterator[Splice]:
    """In order, with those that touch joined into one, so that they can be applied in any order."""
    run = None
    for splice in in_order(splices):
        if run and run.end == splice.start:
            run = Splice(run.start, splice.end, run.text + splice.text)
            continue
        if run:
            yield run
        run = splice
    if run:
        yield run


def _order(splice: Splice) -> tuple[int, bool, int, str]:
    imported = splice.text if splice.text.lstrip().startswith("import ") else ""
    return splice.start, splice.end > splice.start, splice.rank, imported
