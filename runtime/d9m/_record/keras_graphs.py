"""Bring the gradients out of the TensorFlow graph that `fit` runs."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from d9m._record.log import Log
from d9m._record.patching import patch


class _Tracing(threading.local):
    graph: Any = None  # That of the training step, while it is being traced and can take more outputs.
    outputs: list[list[Any]]


def tap(tf: Any, log: Log, receive: Callable[[Any], None]) -> Callable[[Any], None]:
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
    patch(trainer, "_make_function", make_function)
    return send
