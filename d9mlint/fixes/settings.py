"""A fix's edits as replacements in a settings file. Each is checked by reading the file again."""

import ast
import json
import re
from typing import Any

from d9mlint.checks.finding import Edit, Replace, SetArgument
from d9mlint.fixes.syntax import CannotEdit
from d9mlint.source.documents import Document
from d9mlint.source.entries import Entry, KeyPath
from d9mlint.source.splice import Splice, apply


def settings_splice(edit: Edit) -> Splice:
    file = edit.site.file
    if not (isinstance(edit, Replace | SetArgument) and isinstance(file, Document)):
        raise CannotEdit
    entry, path = file.entry_at(edit.site.node)
    value = _literal(edit.code)
    if isinstance(edit, Replace):
        splice = _replaced(file, entry, value)
    elif type(entry.value) is not dict:
        raise CannotEdit
    else:
        path, old = (*path, edit.keyword), entry.value.get(edit.keyword)
        splice = _replaced(file, old, value) if old else _added(file, entry, edit.keyword, value)
    if not _holds(Document(file.path, apply(file.text, [splice])).root, path, value):
        raise CannotEdit
    return splice


def _literal(code: str) -> object:
    try:
        value = ast.literal_eval(code)
    except (ValueError, SyntaxError):
        raise CannotEdit from None
    if not isinstance(value, int | str):
        raise CannotEdit
    return value


def _spelled(file: Document, value: object, old: str = "", *, is_inline: bool = False) -> str:
    if file.format == "yaml" and type(value) is bool and old[:1].isupper():
        return str(value)
    if file.format == "yaml" and type(value) is str and not is_inline and re.fullmatch(r"\$\{[\w.]+\}", value):
        return value
    return json.dumps(value)


def _replaced(file: Document, entry: Entry, value: object) -> Splice:
    if entry.shared or type(entry.value) in (dict, list):
        raise CannotEdit
    _, start, end = entry.span
    gap = " " * (start == end and not file.text[start - 1].isspace())  # As in `seed:`, with nothing after it.
    return Splice(start, end, gap + _spelled(file, value, file.text[start:end]))


def _added(file: Document, mapping: Entry, key: str, value: object) -> Splice:
    """After the mapping's last entry that fits on a line, or else before its first."""
    text, (_, start, end) = file.text, mapping.span
    is_inline = text.startswith("{", start)
    own = [entry for entry in mapping.value.values() if file.format == "toml" or start <= entry.span.key < end]
    short = [e for e in own if type(e.value) is not dict and not re.search("[\r\n]", text[e.span.key : e.span.end])]
    name = json.dumps(key) if file.format == "json" else key
    pair = f"{name}{' =' if file.format == 'toml' else ':'} {_spelled(file, value, is_inline=is_inline)}"
    if not own:
        return Splice(start + 1, start + 1, pair) if is_inline else Splice(end, end, file.newline * bool(end) + pair)
    first, _, last = (short[-1] if short else own[0]).span
    before = text[max(text.rfind("\n", 0, first), text.rfind("\r", 0, first)) + 1 : first]
    if is_inline:
        gap = ", " if before.strip() else f",{file.newline}{before}"
    else:
        gap = file.newline + re.sub(r"\S", " ", before)  # A list's dash counts as indentation.
        last += len(re.split("[\r\n]", text[last:], maxsplit=1)[0])
    if short:
        return Splice(last, last, gap + pair)
    first = start if file.format == "toml" and not (is_inline or end) else first
    return Splice(first, first, pair + gap)


def _holds(entry: Entry, path: KeyPath, value: object) -> bool:
    found: Any = entry.plain
    try:
        for key in path:
            found = found[key]
    except (LookupError, TypeError):
        return False
    return type(found) is type(value) and bool(found == value)
