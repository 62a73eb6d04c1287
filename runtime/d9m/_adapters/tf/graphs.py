"""Find and judge the hazardous ops that a graph will run, whenever it was traced or wherever it was loaded from.

A graph is checked each time that it is about to run, and read only the first time.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.client import session
from tensorflow.python.data.ops import structured_function
from tensorflow.python.eager import context, function
from tensorflow.python.framework import op_def_registry

from d9m._adapters.tf import origins, streams
from d9m._adapters.tf.hazards import BY_OP, Hazard, Kernels, offence_of
from d9m._core import errors, report, scopes
from d9m._core.errors import NondeterminismError, Offence, Place
from d9m._core.patches import Function, intercept
from d9m._core.scopes import Policy
from d9m._ops.tf.kernel import Call, reader

_XLA = "_XlaMustCompile"
_KEY = "_d9m_suspect"
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_OUT_OF_REACH = (
    ' Neither `allow` nor `mode="warn"` can make TensorFlow run it here: they reach only the ops that are traced under '
    "them, and that can move to the CPU."
)


class Suspect(NamedTuple):
    """An op in a graph, with the hazards whose conditions it meets."""

    hazards: Sequence[Hazard]
    place: Place
    device: str  # As the program asked for it. Empty if that is left to the caller.
    watched: bool = False  # It was traced under a guard.
    moved: bool = False  # That guard excused it, and put it on the CPU.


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
    if scope := scopes.current():
        for suspect in suspects:
            _judge_one(suspect, device, scope.policy)


def _run(suspects: Sequence[Suspect], device: str, run: Callable[[], Any]) -> Any:
    _judge(suspects, device)
    reached = (on_device(each.hazards, each.device or device, Policy()) for each in suspects if not each.moved)
    try:
        return streams.freshly([each.op for hazards in reached for each in hazards if each.refusal], run)
    except tf.errors.OpError as error:
        for suspect in suspects:
            _blame(suspect, device, error)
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


def is_excused(offence: Offence) -> bool:
    scope = scopes.current()
    return scope is not None and (scope.policy.mode == "warn" or scope.policy.allows(offence))


def is_cpu(device: str) -> bool:
    return "CPU" in device.upper()


def on_device(hazards: Sequence[Hazard], device: str, options: Policy) -> list[Hazard]:
    """The hazards of the kernels that run on `device`, or would on a machine with a GPU."""
    on_gpu = not is_cpu(device) and (options.preview or _has_gpu())
    return [hazard for hazard in hazards if on_gpu or hazard.kernels is not Kernels.GPU]


def _judge_one(suspect: Suspect, callers_device: str, options: Policy) -> None:
    """Before a graph runs, report what TensorFlow will not."""
    is_mended = suspect.moved and options.mode != "warn"  # A list of offenders must still have it.
    hazards = on_device(suspect.hazards, "CPU" if is_mended else suspect.device or callers_device, options)
    if not hazards:
        return
    if hazards[0].silent or suspect.moved:
        report.offend(offence_of(hazards[0]), suspect.place)
    elif options.preview:
        _refuse(suspect, hazards[0])


def _blame(suspect: Suspect, callers_device: str, error: Any) -> None:
    """If a graph's error is TensorFlow's refusal of this op, raise ours."""
    hazard = suspect.hazards[0]
    is_spared = hazard.kernels is Kernels.GPU and (suspect.moved or is_cpu(suspect.device or callers_device))
    if hazard.refusal and hazard.refusal in error.message and not is_spared:
        _refuse(suspect, hazard, error)


def _refuse(suspect: Suspect, hazard: Hazard, cause: BaseException | None = None) -> None:
    """Raise for an op that TensorFlow refuses. Once it is in a graph, no option can change that."""
    offence = offence_of(hazard)
    if is_excused(offence):
        offence = offence._replace(remedy=f"{offence.remedy.removesuffix('.')}.{_OUT_OF_REACH}", names=())
    elif not suspect.watched:
        offence = offence._replace(names=())
    raise NondeterminismError(errors.describe(offence, suspect.place)) from cause


@functools.cache
def _has_gpu() -> bool:
    """This is first asked when an op runs, after which the devices cannot change."""
    return bool(tf.config.get_visible_devices("GPU"))
