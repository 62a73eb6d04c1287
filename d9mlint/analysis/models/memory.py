"""Calls that leave memory as they found it."""

import re

from d9mlint.analysis.conditions import Bound
from d9mlint.analysis.effects import Mark
from d9mlint.analysis.interpreter import results
from d9mlint.analysis.models.registry import Invocation, model
from d9mlint.analysis.values import Const, Items, Ref, Value, kind_of, spread, text_of

_ENDS_IN_SIZE = re.compile(r"(size|dim|features|channels|units)\)$")


@model("allocate")
def _allocate(call: Invocation) -> Value:
    sizes = [call.arguments.first] if call.name.startswith("numpy") else call.arguments.positional
    sizes = [part for size in sizes for part in (size.exact or [size] if type(size) is Items else [size])]
    dtype = call.arguments.get(1 if call.name.startswith("numpy") else None, "dtype")
    holds_objects = (dtype.name if type(dtype) is Ref else text_of(dtype) or "").endswith(("object", "object_", "O"))
    # `torch.Tensor(x)` copies `x`, unless that is a size.
    is_copy = call.name.endswith("Tensor") and len(call.arguments.positional) == 1
    kind = kind_of(call.arguments.first)
    is_copy = is_copy and kind != "int" and not (not kind and _ENDS_IN_SIZE.search(call.site.text))
    if sizes and not (is_copy or holds_objects or any(type(size) is Const and size.value == 0 for size in sizes)):
        call.vm.emit(Mark("allocates", call.site, call.name))
    return _result(call)


@model("masked-ufunc")
def _masked(call: Invocation) -> Value:
    """With `where=` and no `out=`, the cells that the mask leaves out are never written."""
    operands = (option for value in call.arguments.positional for option in spread(value))
    is_plain = all(kind_of(operand) in ("array", "int", "float", "number") for operand in operands)
    if "where" in call.arguments.keywords and not call.arguments.open:
        call.vm.emit(Mark("masks", call.site, "arrays" if is_plain else ""))
    return _result(call)


def _result(call: Invocation) -> Value:
    rows = call.vm.tables.rows(call.name)
    bounds = [Bound(row, call.arguments, call.receiver) for row in rows if not row.when]
    return results.result_of(call.vm, call.name, bounds, rows, call.arguments, call.receiver, call.site)
