"""How much of what a library was seen to draw, or to take a seed for, its tables describe."""

from collections import Counter

from d9mlint.tables.index import Tables
from tools.derive.notes import MAKE, USE, Note
from tools.derive.rows import ENTROPY, is_about_chance, is_blank

KINDS = RUN, READ, SIGNATURE, MISSING = "run", "read", "signature", "missing"


def matters(note: Note) -> bool:
    return bool(note.draws or note.seed or note.is_unclear)


def is_covered(note: Note, tables: Tables) -> bool:
    """Whether a row speaks of its chance, and names each global stream that a run with its defaults drew from."""
    rows = [
        row for row in tables.rows(spelled(note, tables)) if is_about_chance(row) or row.does == "use" or is_blank(row)
    ]
    streams = {name for row in rows for name in (row.draws, row.stream, *row.seeds)}
    drawn = {draw.stream for draw in note.draws if draw.basis == "measured" and not draw.given} - {ENTROPY}
    return bool(rows) and (drawn <= streams or any(row.generator or row.does for row in rows))


def spelled(note: Note, tables: Tables) -> str:
    """The name that the analyzer looks up for a call by its first name."""
    owner, _, last = note.names[0].rpartition(".")
    return tables.canonical(f"{tables.canonical(owner) if note.kind == 'method' else owner}.{last}")


def counts(notes: list[Note], tables: Tables) -> Counter[str]:
    """A method that classes share counts once, by the worst of them."""
    kinds: dict[object, str] = {}
    for note in filter(matters, notes):
        key = (note.names[0].rpartition(".")[2], *note.positional) if note.kind == "method" else note.names[0]
        kind = _kind(note) if is_covered(note, tables) else MISSING
        kinds[key] = max(kind, kinds.get(key, kind), key=KINDS.index)
    return Counter(kinds.values())


def _kind(note: Note) -> str:
    if any(draw.basis == "measured" for draw in note.draws):
        return RUN
    if note.draws or note.is_unclear:
        return READ
    return RUN if (USE if note.kind == "class" else MAKE) in note.ran else SIGNATURE
