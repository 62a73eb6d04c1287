"""Data frames whose rows may be in no fixed order, and the calls that turn that order into a result."""

from d9mlint.analysis.conditions import Bound
from d9mlint.analysis.models.registry import Invocation, model
from d9mlint.analysis.values import ORDER, UNKNOWN, Disorder, Items, Thing, Value


@model("list-rows")
def _list_rows(call: Invocation) -> Value:
    rows = Items("list", UNKNOWN)
    if disorder := _disorder_of(call.receiver):
        rows.slots[ORDER] = disorder
    return rows


@model("take-rows")
def _take_rows(call: Invocation) -> Value:
    call.vm.expose(_disorder_of(call.receiver), call.site)
    return call.receiver or UNKNOWN


def _disorder_of(frame: Value | None) -> Disorder | None:
    """A frame keeps the order of the one whose method made it, unless that method is blind to order."""
    while type(frame) is Thing and not any(row.order_blind for row in frame.rows):
        if any(row.unordered and Bound(row, frame.arguments, None).verdict().possible for row in frame.rows):
            return Disorder("rows", frame.site, frame.name, is_written=frame.arguments.node is frame.site.node)
        frame = frame.receiver
    return None
