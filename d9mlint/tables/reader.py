"""Reading tables. A built-in one is read down to its first row, and the rest when something asks for it."""

import re
from collections.abc import Iterable
from dataclasses import fields
from functools import cache, partial
from pathlib import Path
from types import GenericAlias
from typing import Any

import d9mlint_rules
from d9mlint.source.errors import InputError, did_you_mean
from d9mlint.source.files import display
from d9mlint.source.toml import parse_toml, read_toml
from d9mlint.tables.schema import Library, Row

FOLDER = Path(d9mlint_rules.__file__).with_name("libraries")
DERIVED = FOLDER / "derived"
_FOREIGN = re.compile(r'"((?:\?|os\.environ)\.[^"]+)"')


@cache
def builtin() -> list[Library]:
    libraries = []
    for path in sorted(FOLDER.glob("*.toml")):
        head, mark, rest = path.read_text("utf-8").partition("\n[[call]]")
        library = _library(parse_toml(head), path)
        library.read_rows = partial(_read_rows, library, mark + rest, path)
        library.foreign = frozenset(expand_all(_FOREIGN.findall(rest)))
        libraries.append(library)
    return libraries


@cache
def derived(library: Library) -> Library | None:
    """What `tools.derive` found. Its rows belong to the library itself."""
    path = DERIVED / f"{library.modules[0]}.toml"
    return _whole(path, library) if library in builtin() and path.is_file() else None


def load(path: Path) -> Library:
    """A user's table, with its embedded code checked up front."""
    library = _whole(path)
    for row in library.rows:
        try:
            _ = row.defaults, row.condition
        except (SyntaxError, AssertionError):
            raise InputError(f"{display(path)}: `params` or `when` of {row.names[0]} is not valid Python") from None
        if row.equivalent and not all("." in row.equivalent_of(name) for name in row.names):
            raise InputError(f"{display(path)}: `equivalent` of {row.names[0]} must be a qualified name")
    return library


def expand(text: str) -> list[str]:
    """The names that `a.{b,c}` stands for."""
    end = text.find("}")
    start = text.rfind("{", 0, max(end, 0))
    if start < 0:
        return [text]
    names = [text[:start] + choice.strip() + text[end + 1 :] for choice in text[start + 1 : end].split(",")]
    return expand_all(names) if "{" in names[0] else names


def expand_all(texts: Iterable[str]) -> list[str]:
    return [name for text in texts for name in expand(text)]


def _whole(path: Path, owner: Library | None = None) -> Library:
    table = read_toml(path)
    calls = table.pop("call", [])
    library = _library(table, path)
    library.rows = _rows(owner or library, calls, path)
    return library


def _library(table: dict[str, Any], path: Path) -> Library:
    library = Library(**_fields_of(Library, table, path, ("library", "modules")))
    for key in ("bases", "exports", "positions"):
        for names in getattr(library, key).values():
            if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
                raise InputError(f"{display(path)}: each entry of `{key}` must be a list of names, not {names!r}")
    return library


def _read_rows(library: Library, text: str, path: Path) -> list[Row]:
    table = parse_toml(text)
    if late := table.keys() - {"call"}:
        raise InputError(f"{display(path)}: `{late.pop()}` must come before the first `[[call]]`")
    return _rows(library, table.get("call", []), path)


def _rows(library: Library, calls: list[Any], path: Path) -> list[Row]:
    rows = [Row(library, **_fields_of(Row, call, path, ("names", "basis"))) for call in calls]
    for row in rows:
        row.names, row.except_ = expand_all(row.names), expand_all(row.except_)
    return rows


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
    types = {f.name: f.type.__origin__ if isinstance(f.type, GenericAlias) else f.type for f in fields(kind) if f.init}
    return {name.rstrip("_").replace("_", "-"): (name, expected) for name, expected in types.items()}
