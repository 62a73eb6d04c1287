"""What is known of the path of a settings file, as it is put together, opened and read."""

import ast
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from d9mlint.analysis.values import UNKNOWN, Arguments, Const, Data, Spelling, Value, join, spread
from d9mlint.source.documents import FORMATS

NAMES_SETTINGS = re.compile(r"conf(ig|\b|_)|cfg|setting|param|\bhyp|\bopts?\b|option|recipe|experiment", re.IGNORECASE)
_SUFFIXES = tuple(FORMATS)
_ANY = Spelling("*")
_FIELD = re.compile(r"\{\w*\}|%s")
_MOST = 8
# By the last part of the name, since every file system library has these.
_SAME = {"Path", "str", "fspath", "abspath", "realpath", "normpath", "expanduser", "resolve", "absolute", "as_posix"}
_OPENS = {"open", "GFile", "read", "read_text", "read_bytes", "decode"}
_JOINS = {"join", "joinpath", "to_absolute_path"}
CALLS = frozenset({*_SAME, *_OPENS, *_JOINS, "with_name", "with_suffix", "format"})


def of_option(name: str, *, is_optional: bool = False) -> Value:
    """The value of an option that has no default."""
    return Data(path=Spelling("*", True, True, is_optional)) if NAMES_SETTINGS.search(name) else UNKNOWN


def spellings(value: Value) -> list[Spelling]:
    """One for each thing that the value may be."""
    found = []
    for option in spread(value):
        if type(option) is Const and type(option.value) is str and option.value:
            found.append(Spelling(option.value.replace("\\", "/"), option.soft))
        elif type(option) is Const and option.option and not option.value:
            found += spellings(of_option(option.option.name, is_optional=True))
        elif type(option) is not Const:
            found.append(option.path if type(option) is Data and option.path else _ANY)
    return list(dict.fromkeys(found))


def formatted(parts: Sequence[Value], result: Value) -> Value:
    return _spelled(result, _joined(parts, "")) if parts and _may_name_settings(parts[-1]) else result


def operated(op: ast.operator, operands: Sequence[Value], result: Value) -> Value:
    """The result of a chain of `+`, `/` or `%`."""
    if type(op) is ast.Mod:
        return _filled(operands[0], operands[1:], result)
    if type(op) in (ast.Add, ast.Div) and _may_name_settings(operands[-1]):
        return _spelled(result, _joined(operands, "/" if type(op) is ast.Div else ""))
    return result


def called(name: str, receiver: Value | None, arguments: Arguments, result: Value) -> Value:
    """The result of a function or method in `CALLS`."""
    given = arguments.positional or arguments.values()[:1]
    if name == "format":
        return _filled(receiver or UNKNOWN, arguments.values(), result)
    if name == "with_suffix":
        return formatted([UNKNOWN, *given], result)
    if name in _OPENS:
        subject = next((v for v in (receiver, *given[:1]) if v and _may_name_settings(v)), None)
        return _spelled(result, (s._replace(is_open=True) for s in spellings(subject))) if subject else result
    parts = [*([UNKNOWN if name == "with_name" else receiver] if receiver else []), *given]
    return _spelled(result, _joined(parts, "/")) if parts and _may_name_settings(parts[-1]) else result


def _may_name_settings(value: Value) -> bool:
    for option in spread(value):
        if type(option) is Data and option.path:
            return True
        if type(option) is Const and (_ends_well(option.value) or (option.option and not option.value)):
            return any(s.is_settings or _ends_well(s.pattern) for s in spellings(value))
    return False


def _ends_well(text: object) -> bool:
    return type(text) is str and text.endswith(_SUFFIXES)


def _filled(template: Value, fields: Sequence[Value], result: Value) -> Value:
    if type(template) is not Const or not _ends_well(template.value):
        return result
    first, *rest = map(Const, _FIELD.split(template.value))
    pairs = zip(fields if len(fields) == len(rest) else itertools.repeat(UNKNOWN), rest, strict=False)
    return formatted([first, *itertools.chain(*pairs)], result)


def _joined(parts: Sequence[Value], separator: str) -> Iterable[Spelling]:
    known = [spellings(part) or [_ANY] for part in parts if not (type(part) is Const and part.value == "")]
    for choice in itertools.islice(itertools.product(*known), _MOST):
        pattern = re.sub(r"\*+", "*", separator.join(part.pattern for part in choice))
        yield choice[-1]._replace(pattern=pattern, is_chosen=any(part.is_chosen for part in choice), is_open=False)


def _spelled(result: Value, found: Iterable[Spelling]) -> Value:
    """A result that is known in full stays as it is."""
    if type(result) is not Data:
        return result
    return join([replace(result, path=spelling) for spelling in found] or [result])
