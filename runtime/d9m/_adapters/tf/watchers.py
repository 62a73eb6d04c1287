"""Wrap the functions that run or trace a hazardous op, and find other ways to run one that is excused."""

import functools
import importlib
import inspect
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry, random_seed
from tensorflow.python.ops import image_ops_impl, nn_ops, stateful_random_ops
from tensorflow.python.util import _pywrap_determinism

from d9m._adapters.tf import graphs, origins, streams
from d9m._adapters.tf.hazards import BY_OP, HAZARDS, TIMESTAMP, XLA_POOL, Hazard, Kernels, offence_of, recognise
from d9m._core import draws, report, scopes, tables
from d9m._core.patches import Function, intercept
from d9m._core.scopes import Policy
from d9m._ops.tf import windows
from d9m._ops.tf.kernel import Call, call_of, is_dispatched, patch_exported, patch_op, reader
from d9m._ops.tf.tensors import under_xla

_CPU = "/device:CPU:0"


def excuse(_: ModuleType, undo: ExitStack) -> None:
    patch_op(TIMESTAMP.op, _around_clock, undo)
    patch_op(XLA_POOL.op, _around_pool_gradient, undo)
    for function in (
        random_seed.get_seed,
        nn_ops.fractional_max_pool,
        nn_ops.fractional_max_pool_v2,
        image_ops_impl.sample_distorted_bounding_box,
        image_ops_impl.sample_distorted_bounding_box_v2,
    ):
        patch_exported(function, functools.partial(_retrying, _with_any_seed), undo)
    patch_exported(stateful_random_ops.get_global_generator, functools.partial(_retrying, _with_any_generator), undo)


def _is_let_through(hazard: Hazard) -> bool:
    if excused := graphs.is_excused(offence_of(hazard)):
        report.offend(offence_of(hazard), origins.of_running(hazard))
    return excused


def _around_clock(native: Function) -> Function:
    def timestamp(name: str | None = None) -> Any:
        if not _is_let_through(TIMESTAMP):
            return native(name=name)
        now = tf.py_function(lambda: tf.constant(time.time(), tf.float64), [], tf.float64)
        return tf.ensure_shape(now, [], name=name)

    return timestamp


def _around_pool_gradient(native: Function) -> Function:
    def gradient(*args: Any, **kwargs: Any) -> Any:
        op, incoming = (None, None) if tf.executing_eagerly() else origins.being_differentiated(XLA_POOL.forward)
        if op is not None:
            call = Call(op.inputs, (), reader(XLA_POOL.forward, op.get_attr), op=op)
            if windows.is_compiled(call) and _is_let_through(XLA_POOL):
                return windows.pool_backward(call, tf.convert_to_tensor(incoming))[0]
        return native(*args, **kwargs)

    return gradient


def _retrying(retry: Callable[..., Any], native: Function) -> Function:
    """TensorFlow refuses to seed itself from entropy, so an excused call is given a seed that comes from there."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return native(*args, **kwargs)
        except (RuntimeError, ValueError) as error:
            if (refusal := recognise(error)) is None:
                raise
            place = origins.here()
            offence = tables.explain(refusal, place.site)
            if not graphs.is_excused(offence):
                raise
        report.offend(offence, place)
        return retry(native, *args, **kwargs)

    return call


def _with_any_seed(native: Function, *args: Any, **kwargs: Any) -> Any:
    signature = inspect.signature(native)
    bound = signature.bind(*args, **kwargs)
    seeds = {"op_seed": _entropy(), "seed": _entropy(), "seed2": _entropy(), "deterministic": True}
    bound.arguments.update({name: value for name, value in seeds.items() if name in signature.parameters})
    return native(*bound.args, **bound.kwargs)


def _with_any_generator(native: Function) -> Any:
    with tf.init_scope():
        stateful_random_ops.set_global_generator(stateful_random_ops.Generator.from_seed(_entropy()))
    return native()


def _entropy() -> int:
    return 1 + (draws.take(30) or secrets.randbits(30))


def check_ops(_: ModuleType, undo: ExitStack) -> None:
    for op, listed in BY_OP.items():
        if listed[0].watched:
            patch_op(op, functools.partial(_checking, listed), undo, innermost=True)
    pfor = importlib.import_module("tensorflow.python.ops.parallel_for.pfor")  # In 2.8 a function hides its name.
    intercept(pfor, "_create_op", _check_copy, undo)


def note_forward_ops(_: ModuleType, undo: ExitStack) -> None:
    for op in dict.fromkeys(hazard.forward for hazard in HAZARDS if hazard.forward):
        patch_op(op, functools.partial(_noting, op), undo, innermost=True)


def _checking(hazards: Sequence[Hazard], native: Function) -> Function:
    """The op goes first, so that bad arguments get TensorFlow's own error."""
    eager = [hazard for hazard in hazards if hazard.kernels is not Kernels.XLA]

    def is_foretold(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not tf.executing_eagerly() or is_dispatched(_first(result)):
            return False
        reached = graphs.on_device(eager, context.context().device_name, Policy())
        return any(each.refusal and each.when(call_of(each.op, native, args, kwargs)) for each in reached)

    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            result = native(*args, **kwargs)
            if streams.is_stale() and is_foretold(result, args, kwargs):
                streams.freshly([eager[0].op], lambda: native(*args, **kwargs))
        except tf.errors.OpError as error:
            hazard = next((each for each in eager if each.refusal and each.refusal in error.message), None)
            if hazard is None:
                raise
            report.offend(offence_of(hazard), origins.of_running(hazard), error)
            with tf.device(_CPU):  # The switch is one for all threads, so it stays on.
                return native(*args, **kwargs)
        scope, output = scopes.current(), _first(result)
        if scope is None or is_dispatched(output):
            return result
        if not tf.executing_eagerly():
            _note_traced(hazards, output.op)
            return result
        for hazard in graphs.on_device(eager, context.context().device_name, scope.policy):
            if (hazard.silent or scope.policy.preview) and hazard.when(call_of(hazard.op, native, args, kwargs)):
                report.offend(offence_of(hazard), origins.of_running(hazard))
                break
        return result

    return checked


def _check_copy(native: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`jacobian` and `vectorized_map` make each op again, without its function and without its device."""
    op = native(*args, **kwargs)
    if (hazards := BY_OP.get(op.type)) and hazards[0].watched:
        _note_traced(hazards, op)
    return op


def _note_traced(hazards: Sequence[Hazard], op: Any) -> None:
    """Nothing is reported yet: the op may never run, or may run in an input pipeline."""
    if not (met := graphs.met_by(op, hazards)):
        return
    may_use_gpu = met[0].kernels is Kernels.GPU and not graphs.is_cpu(op.device) and not under_xla()
    move = may_use_gpu and graphs.is_excused(offence_of(met[0]))
    graphs.note(op, graphs.Suspect(met, origins.of_running(met[0]), op.device, watched=True, moved=move))
    if move:
        op._set_device(tf.DeviceSpec.from_string(op.device).replace(device_type="CPU", device_index=0))


def _noting(op: str, native: Function) -> Function:
    first = op_def_registry.get(op).input_arg[0].name

    def noted(*args: Any, **kwargs: Any) -> Any:
        given = args[0] if args else kwargs.get(first)
        eager = tf.executing_eagerly()
        if is_dispatched(given) or (eager and not (execute.must_record_gradient() and hasattr(given, "dtype"))):
            return native(*args, **kwargs)
        if eager:  # The tape must keep the tensor that has the note, and not another made from the same variable.
            given = tf.convert_to_tensor(given)
            args, kwargs = ((given, *args[1:]), kwargs) if args else (args, {**kwargs, first: given})
        result = native(*args, **kwargs)
        if not is_dispatched(output := _first(result)):
            origins.note_forward(op, given if eager else output.op.inputs[0], output)
        return result

    return noted


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) else result


def hold(_: ModuleType, undo: ExitStack) -> None:
    """This is under `disable_op_determinism`, which callers may have imported by name."""
    intercept(_pywrap_determinism, "enable", _keep_on, undo)


def _keep_on(enable: Function, on: bool) -> None:
    if on:
        enable(on)
        return
    report.caution(
        "this line turns op determinism off, and the guard has kept the switch as it was",
        "Without it, many GPU kernels add in no fixed order.",
        "Remove this call. To accept one op that varies, use `guard(allow=[...])`.",
        origins.here(),
        topic="switch",
    )
