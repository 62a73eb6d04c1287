"""Arrays, columns and rows of loaded data: enough to tell labels that are text from those that are numbers."""

import ast

from d9mlint.analysis.interpreter import sequences, usage
from d9mlint.analysis.models.registry import Invocation, model
from d9mlint.analysis.values import NONE, STR, VALUE, Data, Items, Ref, Value, join, kind_of, spread, text_of

TEXTS = Data("texts")  # An array or a column of text, or one of its cells, which may be missing.
_TEXT_TYPES = ("builtins.str", "builtins.bytes", "numpy.str_", "numpy.bytes_", "numpy.unicode_", "numpy.string_")


def holds_text(value: Value) -> bool:
    items = (item for option in spread(value) for item in spread(option.item if type(option) is Items else option))
    return any(kind_of(item) in ("str", "path", "texts") for item in items)


def of_type(dtype: Value | None) -> Data | None:
    """An array of this `dtype`. None if that may be text as well as numbers."""
    name = dtype.name if type(dtype) is Ref else text_of(dtype) or ""
    if name in _TEXT_TYPES or name.lstrip("<>|").startswith(("U", "S", "str")):
        return TEXTS
    return Data("array") if name and not any(word in name for word in ("object", "O", "category")) else None


@model("read-array")
def _read_array(call: Invocation) -> Value:
    return of_type(call.get("dtype")) or Data()


@model("convert-column")
def _convert_column(call: Invocation) -> Value:
    match call.site.node:
        case ast.Call(ast.Attribute(ast.Subscript(_, ast.Constant(str())))) if typed := of_type(call.arguments.first):
            return typed
    return call.receiver or Data()


@model("sum-items")
def _sum_items(call: Invocation) -> Value:
    """A call that adds up the items of any iterable."""
    site = sequences.argument_site(call.site, call.arguments)
    call.vm.expose(sequences.iterate(call.vm, call.arguments.first, site)[1], call.site)
    return Data("tensor")


@model("rearrange")
def _rearrange(call: Invocation) -> Value:
    """An array of the same items as its first argument."""
    usage.expose_arguments(call.vm, call.arguments, call.site)
    return TEXTS if holds_text(call.arguments.first) else Data("array")


@model("csv.reader")
def _rows(call: Invocation) -> Value:
    return Items("iterator", Items("list", STR))


@model("csv.DictReader")
def _records(call: Invocation) -> Value:
    record = Items("dict", STR)
    record.slots[VALUE] = join((STR, NONE))  # A short row is filled up with None.
    return Items("iterator", record)


@model("named-parameters")
def _named_parameters(call: Invocation) -> Value:
    return Items("iterator", Items.of("tuple", (STR, Data("parameter" if "parameters" in call.name else "module"))))
