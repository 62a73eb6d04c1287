"""Other ways to run the refused ops that moving to the CPU would not help, for `allow` and `mode="warn"`."""

import functools
import inspect
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import image_ops_impl, nn_ops, stateful_random_ops

from d9m._adapters.tf import origins, refusals, verdicts
from d9m._adapters.tf.hazards import TIMESTAMP, XLA_POOL, Hazard, offence_of
from d9m._core import draws, report, tables
from d9m._core.patches import Function
from d9m._ops.tf import windows
from d9m._ops.tf.kernel import Call, patch_exported, patch_op, reader


def excuse(undo: ExitStack) -> None:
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
    if excused := verdicts.is_excused(offence_of(hazard)):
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
            if (refusal := refusals.recognise(error)) is None:
                raise
            place = origins.here()
            offence = tables.explain(refusal, place.site)
            if not verdicts.is_excused(offence):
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
