"""Reading a table from its file."""

import re
from collections.abc import Iterator
from dataclasses import fields
from functools import cache
from pathlib import Path
from types import GenericAlias
from typing import Any

import d9mlint_rules
from d9mlint.source.errors import InputError, did_you_mean
from d9mlint.source.files import display
from d9mlint.source.toml import read_toml
from d9mlint.tables.schema import Library, Row


@cache
def builtin() -> list[Library]:
    return [_read(path) for path in sorted(Path(d9mlint_rules.__file__).with_name("libraries").glob("*.toml"))]


def load(path: Path) -> Library:
    """A user's table, with its embedded code checked up front."""
    library = _read(path)
    for row in library.rows:
        try:
            _ = row.defaults, row.condition
        except (SyntaxError, AssertionError):
            raise InputError(f"{display(path)}: `params` or `when` of {row.names[0]} is not valid Python") from None
        if row.equivalent and not all("." in row.equivalent_of(name) for name in row.names):
            raise InputError(f"{display(path)}: `equivalent` of {row.names[0]} must be a qualified name")
    return library


def _read(path: Path) -> Library:
    table = read_toml(path)
    calls = table.pop("call", [])
    library = Library(**_fields_of(Library, table, path, ("library", "modules")))
    for call in calls:
        row = Row(library, **_fields_of(Row, call, path, ("names", "basis")))
        row.names = [name for text in row.names for name in expand(text)]
        row.except_ = [name for text in row.except_ for name in expand(text)]
        library.rows.append(row)
    return library


def _fields_of(kind: type, table: Any, path: Path, required: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(table, dict) or not all(table.get(key) for key in required):
        raise InputError(f"{display(path)}: a {kind.__name__.lower()} needs the keys {' and '.join(required)}")
    known, values = _keys(kind), {}
    for key, value in table.items():
        if key not in known:
            hint = did_you_mean(key, known)
            raise InputError(f"{display(path)}: unknown key `{key}`" + (hint and f"; {hint}"))
        name, expected = known[key]
        values[name] = [value] if expected is list and isinstance(value, str) else value
        if not isinstance(values[name], expected):
            raise InputError(f"{display(path)}: `{key}` cannot be {value!r}")
    return values


@cache
def _keys(kind: type) -> dict[str, tuple[str, Any]]:
    """Each TOML key of a dataclass, with the field's name and a type for `isinstance`."""
    types = {f.name: f.type.__origin__ if isinstance(f.type, GenericAlias) else f.type for f in fields(kind)}
    return {name.rstrip("_").replace("_", "-"): (name, expected) for name, expected in types.items()}


def expand(text: str) -> Iterator[str]:
    found = re.search(r"\{([^{}]*)\}", text)
    if found is None:
        yield text
    else:
        for choice in found[1].split(","):
            yield from expand(text[: found.start()] + choice.strip() + text[found.end() :])
