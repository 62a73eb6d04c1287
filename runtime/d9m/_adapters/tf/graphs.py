"""Find the hazardous ops that a graph will run, whenever it was traced or wherever it was loaded from.

A graph is checked each time that it is about to run, and read only the first time.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import tensorflow as tf
from tensorflow.python.client import session
from tensorflow.python.data.ops import structured_function
from tensorflow.python.eager import context, function
from tensorflow.python.framework import op_def_registry

from d9m._adapters.tf import origins, streams, verdicts
from d9m._adapters.tf.hazards import BY_OP, Hazard, Kernels
from d9m._adapters.tf.verdicts import Suspect
from d9m._core.patches import Function, intercept
from d9m._core.scopes import Policy
from d9m._ops.tf.kernel import Call, reader

_XLA = "_XlaMustCompile"
_KEY = "_d9m_suspect"
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")

_in_functions: weakref.WeakKeyDictionary[Any, list[Suspect]] = weakref.WeakKeyDictionary()
_drawing: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
_in_sessions: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], list[Suspect]]] = weakref.WeakKeyDictionary()


def check(_: ModuleType, undo: ExitStack) -> None:
    intercept(function.ConcreteFunction, "_call_flat", _call_function, undo)
    intercept(structured_function.StructuredFunctionWrapper, "__init__", _make_pipeline_step, undo)
    intercept(session.BaseSession, "_do_run", _run_session, undo)


def _call_function(native: Function, self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not tf.executing_eagerly():
        return native(self, *args, **kwargs)
    if (draws := _drawing.get(self)) is None:
        draws = _drawing[self] = _draws(self.graph)
    if draws:
        streams.note_traced_draws()
    if not (suspects := _suspects_in(self)):
        return native(self, *args, **kwargs)
    return _run(suspects, context.context().device_name, functools.partial(native, self, *args, **kwargs))


def _make_pipeline_step(native: Function, self: Any, /, *args: Any, **kwargs: Any) -> None:
    """A dataset runs its functions on the CPU, and calls no Python to do so."""
    native(self, *args, **kwargs)
    if tf.executing_eagerly() and isinstance(self.function, function.ConcreteFunction):
        _judge(_suspects_in(self.function), "CPU")


def _run_session(
    native: Function, self: Any, handle: Any, targets: Sequence[Any], fetches: Sequence[Any], *args: Any, **kwargs: Any
) -> Any:
    known, key = _in_sessions.setdefault(self, {}), tuple(map(id, [*targets, *fetches]))
    if key not in known:
        known[key] = list(_reached(fetches, targets))
    return _run(known[key], "", functools.partial(native, self, handle, targets, fetches, *args, **kwargs))


def _suspects_in(concrete: Any) -> list[Suspect]:
    suspects = _in_functions.get(concrete)
    if suspects is None:
        suspects = _in_functions[concrete] = list(_suspects_of_function(concrete))
    return suspects


def _judge(suspects: Sequence[Suspect], device: str) -> None:
    if options := verdicts.policy():
        for suspect in suspects:
            verdicts.judge(suspect, device, options)


def _run(suspects: Sequence[Suspect], device: str, run: Callable[[], Any]) -> Any:
    _judge(suspects, device)
    reached = (verdicts.reached(each.hazards, each.device or device, Policy()) for each in suspects if not each.moved)
    try:
        return streams.freshly([each.op for hazards in reached for each in hazards if each.refusal], run)
    except tf.errors.OpError as error:
        for suspect in suspects:
            verdicts.blame(suspect, device, error)
        raise


def met_by(op: Any, hazards: Iterable[Hazard]) -> list[Hazard]:
    call = Call(op.inputs, op.outputs, reader(op.type, op.get_attr))
    return [hazard for hazard in hazards if hazard.when(call)]


def note(op: Any, suspect: Suspect) -> None:
    setattr(op, _KEY, suspect)


def _suspects_of_function(concrete: Any) -> Iterator[Suspect]:
    compiled = concrete._attrs.get(_XLA)  # A loaded function has it as a protocol buffer.
    return _reached(concrete.graph.outputs, concrete.graph.control_outputs, bool(getattr(compiled, "b", compiled)))


def _reached(outputs: Sequence[Any], targets: Sequence[Any], compiled: bool = False) -> Iterator[Suspect]:
    """Those among the ops that `targets` and the tensors `outputs` need, and in the functions that they call."""
    for op, used in _needed(outputs, targets).items():
        if op.type in BY_OP:
            yield from _suspect(op, compiled)
        for name in _function_attributes(op.type):
            device = "CPU" if "Dataset" in op.type else op.device
            for graph in _callees(op, name):
                wanted = [graph.outputs[index] for index in sorted(used)] if op.type in _CALLS else graph.outputs
                for each in _reached(wanted, graph.control_outputs, compiled or _is_compiled(op)):
                    yield each._replace(device=each.device or device)


def _draws(graph: Any) -> bool:
    """Whether a graph has a random op that keeps its state in its kernel."""
    ops = graph.get_operations()
    callees = (each for op in ops for name in _function_attributes(op.type) for each in _callees(op, name))
    return any(_takes_seeds(op.type) for op in ops) or any(map(_draws, callees))


@functools.cache
def _takes_seeds(op_type: str) -> bool:
    return any(entry.name == "seed2" for entry in getattr(op_def_registry.get(op_type), "attr", ()))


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
        graph, found = op.graph, None
        while graph is not None and (found := graph._get_function(each.name)) is None:
            graph = getattr(graph, "outer_graph", None)
        if hasattr(callee := getattr(found, "graph", None), "control_outputs"):
            yield callee


def _is_compiled(op: Any) -> bool:
    try:
        return bool(op.get_attr(_XLA))
    except ValueError:
        return False
