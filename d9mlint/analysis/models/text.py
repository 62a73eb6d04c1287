"""Methods of strings, paths and files: enough to know that the items of a set are text."""

import ast

from d9mlint.analysis.interpreter import sequences
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.models import columns
from d9mlint.analysis.names import dotted
from d9mlint.analysis.values import (
    BOOL,
    PATH,
    STR,
    Arguments,
    Const,
    Data,
    Entropy,
    Items,
    Value,
    kind_of,
    taint_of,
)
from d9mlint.source.files import Site

# Only text has these, so the receiver need not be known.
_TO_TEXT = {"lower", "upper", "strip", "lstrip", "rstrip", "casefold", "capitalize", "read_text", "hexdigest"}
_TO_TEXTS = {"splitlines", "readlines", "rsplit"}
_SAME_CELLS = {"tolist", "to_list", "to_numpy", "unique", "dropna", "fillna", "copy", "flatten", "ravel", "reshape"}
_OF_TEXT = {"replace", "format", "title", "zfill", "removeprefix", "removesuffix", "translate", "read", "readline"}


def call_method(vm: Machine, receiver: Value, name: str, arguments: Arguments, site: Site) -> Value | None:
    kind, taint = kind_of(receiver), taint_of(receiver, *arguments.values())
    is_text = kind in ("str", "texts", "lines", "bytes")
    if name == "astype" and (typed := columns.of_type(arguments.get(0, "dtype"))):
        return typed
    is_column = isinstance(site.node, ast.Call) and dotted(site.node.func).endswith(f".str.{name}")  # In pandas.
    if (kind == "texts" and name in _SAME_CELLS) or ((is_column or kind == "texts") and name in _TO_TEXT | _OF_TEXT):
        return columns.TEXTS
    if type(receiver) is Const and kind == "str" and name in ("lower", "upper", "strip") and not arguments.values():
        return receiver.derive(getattr(receiver.value, name)())
    if name in _TO_TEXT or (is_text and name in _OF_TEXT):
        return Data("str", None, taint)
    splits_text = not kind and not arguments.keywords and all(kind_of(v) == "str" for v in arguments.positional)
    if name in _TO_TEXTS or (name in ("split", "partition", "rpartition") and (is_text or splits_text)):
        return Items("list", STR)
    if is_text and name == "join":
        item, disorder = sequences.iterate(vm, arguments.first, sequences.argument_site(site, arguments))
        vm.expose(disorder, site)
        return Data("str", None, taint_of(item))
    if is_text and name in ("encode", "decode"):
        return Data("bytes" if name == "encode" else "str", None, taint)
    if is_text and name.startswith(("is", "startswith", "endswith")):
        return BOOL
    if kind == "path" and name in ("resolve", "absolute", "expanduser", "joinpath", "relative_to", "with_suffix"):
        return PATH
    if kind == "path" and name == "open":
        return Data("lines")
    return Data("", None, taint) if type(taint_of(receiver)) is Entropy else None
