"""From notes to a table: all that they show and the hand-written rows do not already say."""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from d9mlint.tables.index import Tables
from d9mlint.tables.schema import Row
from tools.derive.conditions import condition, is_for_training
from tools.derive.notes import MAKE, OWNER, USE, Draw, Note
from tools.derive.subjects import Subject

ENTROPY = "entropy"
Fields = dict[str, Any]

_MODULE = "torch.nn.Module"
_SETTER = re.compile(r"(re)?seed|set_\w+|reset\w*|\w+_seed")


@dataclass
class Table:
    """Each part maps what is said to the names that it is said of."""

    bases: dict[str, list[str]] = field(default_factory=dict)
    exports: dict[str, list[str]] = field(default_factory=dict)
    positions: dict[str, list[str]] = field(default_factory=dict)
    calls: list[tuple[Fields, list[str]]] = field(default_factory=list)


def is_about_chance(row: Row) -> bool:
    return bool(row.draws or row.generator or row.seeds or row.seed or row.stream)


def is_blank(row: Row) -> bool:
    """A row that says nothing of a callable says that it draws nothing."""
    return vars(Row(row.library, row.names, row.basis)).items() <= vars(row).items()


class Deriver:
    def __init__(self, subject: Subject, notes: list[Note], by_hand: Tables) -> None:
        self._subject, self._notes, self._hand = subject, notes, by_hand
        self._by_name = {name: note for note in notes for name in note.names}
        drawing = (note for note in notes if note.kind == "method" and note.draws)
        self._owners = {self.name_of(note).rpartition(".")[0] for note in drawing}  # Types whose methods draw.
        usual = Counter(d.stream for note in notes if note.seed for d in note.draws if d.basis == "measured")
        self._habit = max(usual, key=usual.__getitem__, default="")

    def name_of(self, note: Note) -> str:
        """The name that its rows go under: one that the hand-written rows use, or else the shortest."""
        if note.kind == "method":
            owner, _, method = note.names[0].rpartition(".")
            return self._hand.canonical(f"{self.name_of(self._by_name[owner])}.{method}")
        names = map(self._hand.canonical, note.names)
        return min(names, key=lambda name: (not self._is_described(name), name.count("."), len(name), name))

    def table(self) -> Table:
        table, listed, explicit = Table(), set[str](), set[str]()
        calls: dict[str, tuple[Fields, list[str]]] = {}
        for note in {self.name_of(note): note for note in sorted(self._notes, key=lambda n: len(n.ran))}.values():
            name, base = self.name_of(note), self._base(note)
            rows = list(self._rows(note, name, base))
            if not (rows or base or self._is_described(name)):
                continue
            spellings = [name]
            for other in {*map(self._hand.canonical, note.names)} - {name} if note.kind != "method" else ():
                if other.count(".") > 1 and other.rpartition(".")[2] == name.rpartition(".")[2]:
                    table.exports.setdefault(name.rpartition(".")[0], []).append(other)
                elif not self._is_described(other):
                    spellings.append(other)
            listed.update(spellings)
            explicit.update(spellings if rows or base else ())
            for row in rows:
                calls.setdefault(repr(row), (row, []))[1].extend(spellings)
            if base:
                table.bases.setdefault(base, []).extend(spellings)
            if positions := self._positions(note, name, base, rows):
                table.positions.setdefault(positions, []).extend(spellings)
        table.exports = self._by_module(table.exports, listed, explicit)
        table.calls = sorted(calls.values(), key=lambda call: min(call[1]))
        return table

    def _by_module(self, exports: dict[str, list[str]], listed: set[str], explicit: set[str]) -> dict[str, list[str]]:
        """`module.*` stands for a module's names where they all go to one place, and no other would be mistaken."""
        targets = {name: target for target, names in exports.items() for name in names}
        members: dict[str, set[str]] = {}
        for name in (
            self._hand.canonical(name) for note in self._notes if note.kind != "method" for name in note.names
        ):
            members.setdefault(name.rpartition(".")[0], set()).add(name)
        for module, names in members.items():
            target, *others = {targets[name] for name in names if name in targets} or {""}
            moved = {
                name
                for left in names - targets.keys() - explicit
                for name in (left, target + left.removeprefix(module))
            }
            is_leaf = module.count(".") > 1 and not any(other.startswith(f"{module}.") for other in members)
            if (
                target
                and is_leaf
                and not others
                and listed.isdisjoint(moved)
                and not any(map(self._is_described, moved))
            ):
                exports[target] = [name for name in exports[target] if name not in names] + [f"{module}.*"]
        return exports

    def _is_described(self, name: str) -> bool:
        return name in self._hand.hooks or self._hand.provides(name)

    def _base(self, note: Note) -> str:
        """The nearest base class that the hand-written rows speak of, unless a run showed them wrong for this one."""
        own = self.name_of(note)
        if own in self._hand.hooks or any(row.returns == "first" for row in self._hand.rows(own)):
            return ""
        is_quiet = USE in note.ran and not note.draws
        for base in note.bases:
            name = self.name_of(self._by_name[base]) if base in self._by_name else self._hand.canonical(base)
            if self._is_described(name) and name != own:
                if not (is_quiet and any(row.draws and not row.when for row in self._hand.rows(name))):
                    return name
        return ""

    def _rows(self, note: Note, name: str, base: str) -> Iterator[Fields]:
        own = self._hand.rows(name)
        inherited = self._hand.rows(base) if base else self._inherited_method(note)
        said = [row for row in (*own, *(row for row in inherited if _has_say(row, note))) if is_about_chance(row)]
        if note.kind == "method" and note.seed and _SETTER.fullmatch(name.rpartition(".")[2]) and not note.seeds:
            when = {"when": f"{note.seed[0]} is not None"} if note.seed[0] in note.defaults else {}
            yield from [] if said else [{"seeds": ["self"], "seed": note.seed[:1], **when, "basis": "signature"}]
            return
        rows = [self._of_draw(note, name, draw) for draw in note.draws if _is_news(draw, own, said)]
        if note.seeds and not any(row.seeds for row in said):
            rows.append(_seeding(note, name))
        found = [row for row in rows if row]
        if note.is_unclear and note.kind == "method" and not (found or own or inherited):
            found.append({"does": "use", "basis": "source"})  # It draws from whatever the object was given.
        if note.seed and not (found or said or any(map(is_about_chance, inherited))):
            found.append(self._of_signature(note, name))
        if not any(row.returns or row.does for row in (*own, *inherited)):
            if note.kind == "class" and base == _MODULE and name not in self._owners and not self._is_described(name):
                result = _MODULE if any(row.get("purpose") == "weights" for row in found) else ""
            else:
                result = self._result(note, name)
            if result == _MODULE:  # A row for this alone would double the table.
                found = [row | {"returns": result} if row.get("purpose") == "weights" else row for row in found]
            elif result:
                found.append({"returns": result, "basis": "signature"})
        if note.has_convolutions and not any(row.op for row in (*own, *inherited)):
            made = {"returns": _MODULE} if note.kind != "class" and _MODULE in note.returns else {}
            if made or note.kind == "class":
                found.append({"op": "convolution", "strict": "mends", "cudnn": True, **made, "basis": "measured"})
        versions = {"versions": self._subject.versions} if self._subject.versions else {}
        yield from (row | versions if "draws" in row or "generator" in row else row for row in found)

    def _inherited_method(self, note: Note) -> tuple[Row, ...]:
        owner, _, method = note.names[0].rpartition(".")
        base = self._base(self._by_name[owner]) if note.kind == "method" else ""
        return self._hand.rows(f"{base}.{method}") if base else ()

    def _of_draw(self, note: Note, name: str, draw: Draw) -> Fields:
        when, read = condition(note, draw)
        seed = [] if draw.ignores_seed else note.seed
        owner = self._by_name[note.names[0].rpartition(".")[0]] if note.kind == "method" else None
        if note.kind == "class" and draw.stage == MAKE and not (draw.is_certain or draw.purpose or seed):
            return {}  # As likely as not, it makes an id.
        is_initializer = (
            draw.stream == "torch" and draw.stage == MAKE and re.search(r"\binits?\.|init_|_init\b|reset_", name)
        )
        if draw.stream != ENTROPY:
            row: Fields = {"draws": draw.stream, "at": "use" * (draw.stage == USE)}
            if owner and owner.seed and not seed:
                when = " and ".join(filter(None, (when and f"({when})", f"{owner.seed[0]} is None")))
        elif owner and (draw.stage == OWNER or not seed):
            row = {"draws": "self"}
        elif note.kind == "class" and (seed or (way := self._way_to_seed(note))):
            row = {"generator": True, "seed-with": {} if seed else {"after": way}}
        elif seed or draw.basis == "measured":
            row = {"generator": True, "draws": "self" * (note.kind != "class")}
        else:
            return {}
        if row.get("generator") and seed and not note.takes_number:
            row["seed-with"] = {"keyword": seed[0], "code": "{numpy.random.default_rng}({seed})"}
        row |= {
            "params": ", ".join(
                ["*"] * bool(read and read != note.positional[: len(read)])
                + [f"{name}={note.defaults[name]}" for name in read]
            ),
            "when": when,
            "seed": seed,
            "purpose": draw.purpose or ("weights" if is_initializer else "training" * is_for_training(draw)),
            "may": "on large or wide inputs"
            if draw.large
            else not draw.is_certain or (draw.basis, draw.purpose) == ("source", "training"),
            "basis": draw.basis,
        }
        return {key: value for key, value in row.items() if value}

    def _of_signature(self, note: Note, name: str) -> Fields:
        """One that could not be run is taken to do as the library's others do. Any other only uses what it is given."""
        is_open = note.defaults.get(note.seed[0]) == "None" and note.seed[0] in ("seed", "random_state", "rng")
        if self._habit and is_open and not note.ran and not _SETTER.fullmatch(name.rpartition(".")[2]):
            stage = USE if note.kind == "class" else MAKE
            return self._of_draw(note, name, Draw(self._habit, stage, "signature", is_certain=False))
        return {"draws": "self", "seed": note.seed, "basis": "signature"}

    def _way_to_seed(self, note: Note) -> str:
        for base in map(self._hand.canonical, note.bases):
            library = self._hand.library_of(base)
            for name, rows in self._hand.entries(library).exact.items() if library else ():
                if name.rpartition(".")[0] == base and any(row.seeds == ["self"] for row in rows):
                    return f"{{target}}.{name.rpartition('.')[2]}({{seed}})"
        return ""

    def _result(self, note: Note, name: str) -> str:
        """Only a type whose methods draw is worth following."""
        library = self._hand.library_of(name)
        if note.kind == "class" or not note.returns or not library or library.values:
            return ""
        if note.returns[0] in ("first", "item"):
            return "" if note.seed else note.returns[0]  # One that takes a seed makes a new object.
        if note.returns == ["self"]:
            return "self" * self._draws_in_methods(name.rpartition(".")[0])
        types = (
            self.name_of(self._by_name[t]) if t in self._by_name else self._hand.canonical(t) for t in note.returns
        )
        return next(
            (t for t in types if t == _MODULE or (self._hand.library_of(t) is library and self._draws_in_methods(t))),
            "",
        )

    def _draws_in_methods(self, kind: str) -> bool:
        library = self._hand.library_of(kind)
        exact = self._hand.entries(library).exact if library else {}
        methods = (rows for name, rows in exact.items() if name.rpartition(".")[0] == kind)
        return kind in self._owners or any(row.draws for rows in methods for row in rows)

    def _positions(self, note: Note, name: str, base: str, derived: list[Fields]) -> str:
        """The parameters down to the last that a row reads, if a row would not find one of them."""
        own, inherited = self._hand.rows(name), self._hand.rows(base) if base else ()
        wanted = {seed for row in own for seed in row.seed if seed not in row.positional}
        wanted |= {
            word for row in derived for word in (*row.get("seed", ()), *_words(row.get("when", "") * _is_unplaced(row)))
        }
        wanted |= {word for row in inherited for word in (*row.positional, *row.seed, *_words(row.when))}
        usual = max((row.positional for row in inherited), key=len, default=[])
        names = [word if word in wanted else "_" for word in note.positional or usual]
        if usual and names[0] == "_" and usual[0] not in note.positional:  # A subclass's own word for the same thing.
            names[0] = usual[0]
        while names and names[-1] == "_":
            names.pop()
        return ", ".join(names)


def _has_say(row: Row, note: Note) -> bool:
    """A base's row stands unless a run showed what the subclass itself does."""
    return bool(row.does or row.seeds) or not any(draw.basis == "measured" for draw in note.draws)


def _is_news(draw: Draw, own: tuple[Row, ...], said: list[Row]) -> bool:
    if any(map(is_blank, own)):
        return False
    if draw.basis != "measured":
        return not said and (draw.purpose == "weights" or not own)
    if draw.stream == ENTROPY:
        return not said
    return (draw.large and bool(draw.given)) or not any(
        row.generator or draw.stream in (row.draws, row.stream, *row.seeds) or row.draws == "self" for row in said
    )


def _seeding(note: Note, name: str) -> Fields:
    row: Fields = {"seeds": [*note.seeds, *["torch.cuda"] * ("torch" in note.seeds)], "seed": note.seed[:1]}
    default = note.defaults.get(note.seed[0])
    if default == "None":
        row["when"] = f"{note.seed[0]} is not None"
    elif default:
        row["params"] = f"*, {note.seed[0]}={default}"
    if not re.search("seed|determin", name.rpartition(".")[2]):
        row["implicit"] = True
    return row | {"basis": "measured"}


def _is_unplaced(row: Fields) -> bool:
    return str(row.get("params", "*")).startswith("*")


def _words(expression: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(f"({expression})")) if isinstance(node, ast.Name)}
