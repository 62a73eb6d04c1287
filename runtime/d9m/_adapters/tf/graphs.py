"""Find the hazardous ops that a graph will run, whenever it was traced or wherever it was loaded from."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensorflow.python.framework import op_def_registry

from d9m._adapters.tf import origins
from d9m._adapters.tf.hazards import BY_OP, Hazard, Kernels
from d9m._adapters.tf.verdicts import Suspect
from d9m._ops.tf.kernel import Call, reader

_XLA = "_XlaMustCompile"
_KEY = "_d9m_suspect"
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


def met_by(op: Any, hazards: Iterable[Hazard]) -> list[Hazard]:
    call = Call(op.inputs, op.outputs, reader(op.type, op.get_attr))
    return [hazard for hazard in hazards if hazard.when(call)]


def note(op: Any, suspect: Suspect) -> None:
    setattr(op, _KEY, suspect)


def suspects_of_function(concrete: Any) -> Iterator[Suspect]:
    compiled = concrete._attrs.get(_XLA)  # A loaded function has it as a protocol buffer.
    return suspects(concrete.graph.outputs, concrete.graph.control_outputs, bool(getattr(compiled, "b", compiled)))


def suspects(outputs: Sequence[Any], targets: Sequence[Any], compiled: bool = False) -> Iterator[Suspect]:
    """Those among the ops that `targets` and the tensors `outputs` need, and in the functions that they call."""
    for op, used in _needed(outputs, targets).items():
        if op.type in BY_OP:
            yield from _suspect(op, compiled)
        for name in _function_attributes(op.type):
            device = "CPU" if "Dataset" in op.type else op.device
            for graph in _callees(op, name):
                wanted = [graph.outputs[index] for index in sorted(used)] if op.type in _CALLS else graph.outputs
                for each in suspects(wanted, graph.control_outputs, compiled or _is_compiled(op)):
                    yield each._replace(device=each.device or device)


def _suspect(op: Any, compiled: bool) -> Iterator[Suspect]:
    hazards = met_by(op, (hazard for hazard in BY_OP[op.type] if compiled == (hazard.kernels is Kernels.XLA)))
    if hazards:
        noted: Suspect | None = getattr(op, _KEY, None)
        yield noted._replace(hazards=hazards) if noted else Suspect(hazards, origins.of_traced(op), op.device)


def _needed(outputs: Sequence[Any], targets: Sequence[Any]) -> dict[Any, set[int]]:
    """The ops that are not pruned, in the order in which they were made, each with its outputs that are used."""
    used: dict[Any, set[int]] = defaultdict(set)
    pending = [*((each.op, each.value_index) for each in outputs), *((op, None) for op in targets)]
    while pending:
        op, index = pending.pop()
        if op not in used:
            pending += [(each.op, each.value_index) for each in op.inputs]
            pending += [(each, None) for each in op.control_inputs]
        used[op].update(() if index is None else [index])
    return dict(sorted(used.items(), key=lambda item: item[0]._id))


@functools.cache
def _function_attributes(op_type: str) -> list[str]:
    definition = op_def_registry.get(op_type)
    return [entry.name for entry in definition.attr if "func" in entry.type] if definition else []


def _callees(op: Any, attribute: str) -> Iterator[Any]:
    value = op.get_attr(attribute)
    for each in value if isinstance(value, list) else [value]:
        graph, function = op.graph, None
        while graph is not None and (function := graph._get_function(each.name)) is None:
            graph = getattr(graph, "outer_graph", None)
        if hasattr(callee := getattr(function, "graph", None), "control_outputs"):
            yield callee


def _is_compiled(op: Any) -> bool:
    try:
        return bool(op.get_attr(_XLA))
    except ValueError:
        return False
