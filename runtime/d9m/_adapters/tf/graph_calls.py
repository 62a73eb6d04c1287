"""Check a graph each time that it is about to run. It is read only the first time."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import tensorflow as tf
from tensorflow.python.client import session
from tensorflow.python.data.ops import structured_function
from tensorflow.python.eager import context, function

from d9m._adapters.tf import graphs, verdicts
from d9m._adapters.tf.verdicts import Suspect
from d9m._core import report
from d9m._core.wrappers import Function, patch

_in_functions: weakref.WeakKeyDictionary[Any, list[Suspect]] = weakref.WeakKeyDictionary()
_in_sessions: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], list[Suspect]]] = weakref.WeakKeyDictionary()


def check_graphs(undo: ExitStack) -> None:
    patch(function.ConcreteFunction, "_call_flat", _around_call, undo)
    patch(structured_function.StructuredFunctionWrapper, "__init__", _around_pipeline_step, undo)
    patch(session.BaseSession, "_do_run", _around_session, undo)


def _around_call(native: Function) -> Function:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly() or not (suspects := _suspects_in(self)):
            return native(self, *args, **kwargs)
        return _run(suspects, context.context().device_name, functools.partial(native, self, *args, **kwargs))

    return call


def _around_pipeline_step(native: Function) -> Function:
    """A dataset runs its functions on the CPU, and calls no Python to do so."""

    def make(self: Any, *args: Any, **kwargs: Any) -> None:
        native(self, *args, **kwargs)
        if tf.executing_eagerly() and isinstance(self.function, function.ConcreteFunction):
            _judge(_suspects_in(self.function), "CPU")

    return make


def _around_session(native: Function) -> Function:
    def run(self: Any, handle: Any, targets: Sequence[Any], fetches: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        known, key = _in_sessions.setdefault(self, {}), tuple(map(id, [*targets, *fetches]))
        if key not in known:
            known[key] = _read(lambda: graphs.suspects(fetches, targets))
        return _run(known[key], "", functools.partial(native, self, handle, targets, fetches, *args, **kwargs))

    return run


def _suspects_in(concrete: Any) -> list[Suspect]:
    suspects = _in_functions.get(concrete)
    if suspects is None:
        suspects = _in_functions[concrete] = _read(lambda: graphs.suspects_of_function(concrete))
    return suspects


def _read(find: Callable[[], Iterable[Suspect]]) -> list[Suspect]:
    """Graphs are read through private names, and a version that lacks one must still train."""
    try:
        return list(find())
    except AttributeError as error:
        report.unchecked("the ops in TensorFlow's graphs", f"it cannot read those of version {tf.__version__}: {error}")
        return []


def _judge(suspects: Sequence[Suspect], device: str) -> None:
    if options := verdicts.policy():
        for suspect in suspects:
            verdicts.judge(suspect, device, options)


def _run(suspects: Sequence[Suspect], device: str, run: Callable[[], Any]) -> Any:
    _judge(suspects, device)
    try:
        return run()
    except tf.errors.OpError as error:
        for suspect in suspects:
            verdicts.blame(suspect, device, error)
        raise
