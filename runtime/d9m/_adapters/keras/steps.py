"""Keras's steps: those of `fit` on any backend, and those of an optimizer in a loop of the user's."""

import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

from d9m._core import digests
from d9m._core.digests import Digest
from d9m._core.log import Log
from d9m._core.patches import intercept
from d9m._core.recorder import Ending, Recorder


class _Thread(threading.local):
    model: Any = None  # The one in `fit`.
    is_applying = False
    is_starting = False  # Whether the initial weights are still to be recorded.

    def start(self, recorder: Recorder) -> None:
        """A model that `fit` builds has no weights until its first step is under way."""
        if self.is_starting and self.model is not None and self.model.built and self.model.trainable_weights:
            self.is_starting = False
            recorder.initial(self.model.trainable_weights)


_thread = _Thread()
_gradients: list[str] = []  # A graph hands these over from a thread of its own.


def attach(keras: ModuleType, recorder: Recorder) -> None:
    watch = partial(recorder.watch, keras.__name__)
    watch(partial(_watch_births, keras), "the lines that make Keras's weights")
    watch(partial(_watch_fit, keras), "the steps of Keras's `fit`", decides=True)
    if hasattr(keras, "Variable"):  # From Keras 3.
        digests.readers[keras.Variable] = _read
        needs = ".src.backend.common.stateless_scope.in_stateless_scope"
        if keras.backend.backend() == "tensorflow":
            needs += " tensorflow.__internal__.function.Function._initialize_uninitialized_variables"
        watch(partial(_watch_optimizers, keras), "the steps of Keras's optimizers", needs, decides=True)
        if keras.backend.backend() == "jax":
            watch(_watch_jax_batches, "Keras's batches", ".src.backend.jax.trainer.JAXEpochIterator._get_iterator")


def _watch_births(keras: Any, recorder: Recorder, undo: ExitStack) -> None:
    def born(layer: Any, weight: Any) -> None:
        recorder.born(weight, f"{type(layer).__name__}.{weight.name}")

    recorder.after(keras.layers.Layer, "add_weight", born, undo)


def _read(digest: Digest, variable: Any) -> bool:
    digest.add(variable.value)
    return True


def _state(optimizer: Any) -> list[Any]:
    """Without the learning rate, which a callback sets between steps."""
    variables = getattr(optimizer, "variables", ())
    return [each for each in (variables() if callable(variables) else variables) if "learning_rate" not in each.name]


def _reader(keras: Any, weights: list[Any]) -> Callable[[], list[Any]]:
    if not hasattr(keras, "Variable") or keras.backend.backend() != "tensorflow":
        return lambda: weights
    from d9m._adapters.tf.steps import reader

    return reader([weight.value for weight in weights])


def _watch_fit(keras: Any, recorder: Recorder, undo: ExitStack) -> None:
    careful = recorder.log.careful

    class Steps(keras.callbacks.Callback):  # type: ignore[misc]
        has_begun = False
        read: Callable[[], list[Any]] | None = None  # For one epoch: to list the weights costs as much as to read them.

        def __init__(self) -> None:
            super().__init__()
            self.ending = recorder.ending(self._read)

        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            self.read = None

        def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
            if not self.has_begun:  # By now any callback that restores a checkpoint has done so.
                self.has_begun = _thread.is_starting = True
                careful(_thread.start)(recorder)
            if recorder.is_resuming:
                careful(self._begin)()

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            careful(self._end)(logs or {})

        def on_train_end(self, logs: Any = None) -> None:
            self.ending()

        def _read(self) -> dict[str, Any]:
            model = self.model
            state = _state(model.optimizer)
            return {"weights": model.trainable_weights, "buffers": model.non_trainable_weights, "state": state}

        def _begin(self) -> None:
            optimizer = self.model.optimizer
            layers = self.model._flatten_layers()
            seeds = [each.state for layer in layers for each in getattr(layer, "_seed_generators", ())]
            rates = [float(optimizer.learning_rate)] if optimizer is not None else []
            recorder.before_update(_state(optimizer), rates, seeds)

        def _end(self, logs: dict[str, Any]) -> None:
            if "loss" in logs:
                recorder.loss(float(logs["loss"]))
            _thread.is_starting = False
            seen = _gradients.copy()
            _gradients.clear()
            model = self.model  # Under JAX, to ask for it is what brings its weights up to date.
            self.read = self.read or _reader(keras, model.trainable_weights)
            recorder.end_step(self.read(), seen or None, self.ending)

    def fit(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            call = inspect.signature(original).bind(model, *args, **kwargs)
        except TypeError:
            return original(model, *args, **kwargs)
        given: Any = call.arguments.get("callbacks")
        steps = Steps()
        if is_list := isinstance(given, keras.callbacks.CallbackList):
            steps.set_model(model)
            given.callbacks.append(steps)
            given._async_train = False  # Or the weights would be read while the next step changes them.
        else:
            call.arguments["callbacks"] = [
                *(given if isinstance(given, list | tuple) else [given] if given else []),
                steps,
            ]
        outer, _thread.model = _thread.model, model
        try:
            return original(*call.args, **call.kwargs)
        finally:
            _thread.model = outer
            if is_list:
                given.callbacks.remove(steps)

    intercept(keras.Model, "fit", fit, undo)


def _watch_optimizers(keras: Any, recorder: Recorder, undo: ExitStack) -> None:
    from keras.src.backend.common.stateless_scope import in_stateless_scope

    tf: Any = sys.modules.get("tensorflow") if keras.backend.backend() == "tensorflow" else None
    careful = recorder.log.careful
    started: weakref.WeakSet[Any] = weakref.WeakSet()
    endings: weakref.WeakKeyDictionary[Any, Ending] = weakref.WeakKeyDictionary()
    in_graphs: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()  # Each one's weights.
    counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # The steps that are accounted for.

    def apply(original: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        # A loss-scaling optimizer wraps another, and a stateless scope holds JAX's tracers.
        if _thread.is_applying or in_stateless_scope():
            return original(optimizer, grads, trainable_variables)
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
        weights = trainable_variables or list(getattr(optimizer, "_trainable_variables", ()))
        is_eager = not tf or tf.executing_eagerly()
        if _thread.model is not None:
            careful(note_gradients)(grads, is_eager)
        elif optimizer not in started:
            started.add(optimizer)
            careful(recorder.initial)(weights)
        if not is_eager:
            in_graphs[optimizer] = weights
            if _thread.model is None:
                with tf.init_scope():
                    careful(has_stepped)(optimizer)
        _thread.is_applying = True
        try:
            result = original(optimizer, grads, trainable_variables)
        finally:
            _thread.is_applying = False
        if _thread.model is None and is_eager:
            careful(end_step)(optimizer, weights, list(grads))
        return result

    def end_step(optimizer: Any, weights: list[Any], grads: list[Any] | None) -> None:
        if optimizer not in endings:
            state = _state(optimizer)
            endings[optimizer] = recorder.ending(lambda: {"weights": weights, "state": state})
            weakref.finalize(optimizer, endings[optimizer])
        recorder.end_step(weights, grads, endings[optimizer])

    def note_gradients(grads: Any, is_eager: bool) -> None:
        if is_eager:
            _thread.start(recorder)
            receive(grads)
        elif not _thread.model.jit_compile and not tf.distribute.has_strategy():  # Neither can call back into Python.
            send(grads)

    def receive(grads: Any) -> None:
        _gradients.append(Digest(list(grads)).hex())

    def has_stepped(optimizer: Any) -> bool:
        """Since it was last asked."""
        before, counts[optimizer] = counts.get(optimizer), int(optimizer.iterations.numpy())
        return before not in (None, counts[optimizer])

    def fit(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`fit` records its own steps. Its graph outlives it, and `train_on_batch` may run that again."""
        _gradients.clear()
        try:
            return original(*args, **kwargs)
        finally:
            for optimizer in list(in_graphs):
                careful(has_stepped)(optimizer)

    def look_for_steps(function: Any, result: Any) -> None:
        """The user's graph is left as it is, since it may be compiled or exported. Its optimizer counts its steps."""
        if in_graphs and _thread.model is None and tf.executing_eagerly():
            for optimizer, weights in list(in_graphs.items()):
                if has_stepped(optimizer):
                    _gradients.clear()
                    end_step(optimizer, weights, None)

    intercept(keras.optimizers.Optimizer, "apply", apply, undo)
    if "apply" in vars(keras.optimizers.LossScaleOptimizer):
        intercept(keras.optimizers.LossScaleOptimizer, "apply", apply, undo)
    if tf:
        send = _tap(tf, recorder.log, receive, undo)
        intercept(keras.Model, "fit", fit, undo)
        function = tf.__internal__.function.Function
        recorder.after(function, "__call__", look_for_steps, undo)
        recorder.after(function, "_initialize_uninitialized_variables", lambda *_: _thread.start(recorder), undo)


def _watch_jax_batches(recorder: Recorder, undo: ExitStack) -> None:
    note = recorder.log.careful(lambda batch: recorder.batch(batch))

    def batches(original: Callable[[Any], Any], iterator: Any) -> Iterator[Any]:
        for batch in original(iterator):
            note(batch)
            yield batch

    intercept(sys.modules["keras.src.backend.jax.trainer"].JAXEpochIterator, "_get_iterator", batches, undo)


class _Tracing(threading.local):
    graph: Any = None  # That of the training step, while it is being traced and can take more outputs.
    outputs: list[list[Any]]


def _tap(tf: Any, log: Log, receive: Callable[[Any], None], undo: ExitStack) -> Callable[[Any], None]:
    """Return a function for a graph's gradients. `receive` gets their values whenever that graph runs.

    They leave as extra outputs of the step, which costs least. From a branch, a loop or an inner function, they leave
    by a call into Python.
    """
    tracing = _Tracing()
    receive = log.careful(receive)

    def send(gradients: Any) -> None:
        tensors = [each for each in tf.nest.flatten(list(gradients), expand_composites=True) if each is not None]
        if tracing.graph is tf.compat.v1.get_default_graph():
            tracing.outputs.append(tensors)
        else:
            tf.numpy_function(lambda *arrays: receive(arrays), tensors, [])

    def make_function(original: Callable[..., Any], model: Any, step: Callable[[Any], Any]) -> Any:
        if step != model.train_step or model.steps_per_execution != 1 or model._distribute_strategy is not None:
            return original(model, step)

        def traced(data: Any) -> Any:
            tracing.graph, tracing.outputs = tf.compat.v1.get_default_graph(), []
            try:
                return step(data), tracing.outputs
            finally:
                tracing.graph, tracing.outputs = None, []

        step_on_next = original(model, traced)

        def run(iterator: Any) -> Any:
            logs, outputs = step_on_next(iterator)
            for tensors in outputs:
                receive(tensors)
            return logs

        return run

    trainer = getattr(sys.modules.get("keras.src.backend.tensorflow.trainer"), "TensorFlowTrainer", None)
    if hasattr(trainer, "_make_function"):
        intercept(trainer, "_make_function", make_function, undo)
    return send
