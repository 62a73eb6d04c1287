"""Text that is put together or taken apart, as the names of modules, classes and files are."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

from d9mlint.analysis.values import Arguments, Const, Data, Items, Value, join, spread

_LONGEST, _MOST_CHOICES = 300, 64
_FOLDED = frozenset(
    {"split", "rsplit", "partition", "rpartition", "replace", "removeprefix", "removesuffix", "lstrip", "rstrip"}
    | {"capitalize", "title", "startswith", "endswith"}
)
_MODULE_PATTERN = re.compile(r"(\w*\.)+[\w.*]*")
_FIELD = re.compile(r"\{\}|%[sd]")


def concatenated(parts: Sequence[Value]) -> Value | None:
    """The whole text if each part is known. A dotted name with a gap, or with an option in it, keeps its pattern."""
    pattern = "".join(map(_piece, parts))
    if "*" in pattern and _MODULE_PATTERN.fullmatch(pattern) and not any(len(spread(part)) > 1 for part in parts):
        return Data("str", pattern=pattern)
    folded = _folded(lambda *values: "".join(map(str, values)), parts)
    return folded or (Data("str", pattern=pattern) if _MODULE_PATTERN.fullmatch(pattern) else None)


def formatted(template: Value, values: Sequence[Value]) -> Value | None:
    """`"a.{}".format(b)` and `"a.%s" % b`."""
    pieces = _FIELD.split(template.value) if type(template) is Const and type(template.value) is str else []
    if len(pieces) != len(values) + 1 or any(set(piece) & set("{}%") for piece in pieces):
        return None
    return concatenated([part for pair in zip(map(Const, pieces), [*values, Const("")], strict=True) for part in pair])


def call_method(text: Value, name: str, arguments: Arguments) -> Value | None:
    if type(text) is not Const or type(text.value) is not str or arguments.open:
        return None
    if name == "format":
        return None if arguments.keywords else formatted(text, arguments.positional)
    if name == "join" and type(items := arguments.first) is Items and items.kind != "set" and items.exact:
        return concatenated([part for item in items.exact for part in (text, item)][1:])
    if name not in _FOLDED or arguments.keywords.keys() - {"maxsplit"}:
        return None
    return _folded(getattr(str, name), [text, *arguments.values()])


def _piece(value: Value) -> str:
    if type(value) is Const and type(value.value) in (str, int) and not value.soft:
        return str(value.value)
    return (value.pattern if type(value) is Data else "") or "*"


def _folded(operation: Callable[..., Any], operands: Sequence[Value]) -> Value | None:
    results: list[Value] = []
    for choice in itertools.product(*map(spread, operands)):
        known = [value for value in choice if type(value) is Const and type(value.value) in (str, int)]
        if len(known) < len(choice) or len(results) == _MOST_CHOICES or not known:
            return None
        try:
            result = operation(*(value.value for value in known))
        except (TypeError, ValueError, OverflowError):
            return None
        if len(repr(result)) > _LONGEST:
            return None
        origin = next((value for value in known if value.soft), known[0])
        is_many = isinstance(result, list | tuple)
        results.append(
            Items.of(type(result).__name__, map(origin.derive, result)) if is_many else origin.derive(result)
        )
    return join(results) if results else None
