"""A derived table as compact TOML."""

import json
import textwrap
from collections.abc import Iterator
from typing import Any

from d9mlint.tables.schema import Library
from tools.derive.rows import Table

_WIDTH = 120


def as_toml(library: Library, table: Table, summary: str) -> str:
    lines = [
        "# Written by `python -m tools.derive`. To change a row, write one in the library's own table.",
        f"# {summary}",
    ]
    lines += [f"library = {_value(library.library)}", f"modules = {_value(library.modules[:1])}"]
    for title, groups in (("bases", table.bases), ("exports", table.exports), ("positions", table.positions)):
        lines += ["", f"[{title}]"] * bool(groups)
        lines += [_names(_value(key), names) for key, names in sorted(groups.items())]
    for fields, names in table.calls:
        lines += [
            "",
            "[[call]]",
            _names("names", names),
            *(f"{key} = {_value(value)}" for key, value in fields.items()),
        ]
    return "\n".join(lines) + "\n"


def _names(key: str, names: list[str]) -> str:
    texts = [f"'{text}'" for text in _braced(names)]  # A literal string is read many times faster.
    line = f"{key} = [{', '.join(texts)}]"
    return line if len(line) <= _WIDTH else "\n".join((f"{key} = [", *(f"    {text}," for text in texts), "]"))


def _braced(names: list[str]) -> Iterator[str]:
    """Names that differ in one part share braces: the last part, or the one before it where that is shorter."""
    by_last: dict[tuple[str, str], list[str]] = {}
    for name in sorted(set(names)):
        *path, middle, last = name.split(".")
        by_last.setdefault((".".join([*path, ""]), f".{last}"), []).append(middle)
    groups = {ends: middles for ends, middles in by_last.items() if len(middles) > 3}
    for (start, end), middles in by_last.items():
        for middle in middles if (start, end) not in groups else ():
            groups.setdefault((f"{start}{middle}.", ""), []).append(end[1:])
    for (start, end), parts in sorted(groups.items()):
        for line in textwrap.wrap(
            " ".join(sorted(parts)), max(40, _WIDTH - 9 - len(start + end)), break_long_words=False
        ):
            yield start + (f"{{{line.replace(' ', ',')}}}" if " " in line else line) + end


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_value(item)}' for key, item in value.items())} }}"
    return json.dumps(value)
