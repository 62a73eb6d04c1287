"""How the census makes inputs, takes gradients and compares bits in TensorFlow."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from d9m._core.cases import Array


def under_xla(function: Callable[..., Any]) -> Any:
    return tf.function(lambda **kwargs: function(**kwargs), jit_compile=True, autograph=False)


def in_session(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run an op on a reference variable, which exists only in a graph."""

    def run(ref: Any, **kwargs: Any) -> Any:
        start, others = ref.numpy(), {name: value.numpy() for name, value in kwargs.items()}
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            variable = tf.compat.v1.Variable(start, use_resource=False)
            session.run(variable.initializer)
            result = session.run(function(ref=variable, **others))
        return tf.constant(result)

    return run


class Backend:
    def __init__(self, device: str | None) -> None:
        self._config = sys.modules["tensorflow.python.framework.config"]
        if device == "cpu":
            tf.config.set_visible_devices([], "GPU")
        gpus = tf.config.get_visible_devices("GPU")
        if device == "cuda" and not gpus:
            raise LookupError("TensorFlow sees no GPU")
        self.device = "cuda" if gpus else "cpu"
        self.hardware = tf.config.experimental.get_device_details(gpus[0]).get("device_name") if gpus else "the CPU"
        self._config.disable_op_determinism()

    @contextmanager
    def strict(self) -> Iterator[None]:
        self._config.enable_op_determinism()
        try:
            yield
        finally:
            self._config.disable_op_determinism()

    def seed(self) -> None:
        random.seed(0)  # Keras draws its seeds from this.
        tf.random.set_seed(0)  # It also drops the kernels that were made in another mode.

    def array(self, spec: Array, shape: list[int], high: float, seed: int) -> Any:
        generator = np.random.default_rng(seed)
        values = np.asarray(generator.uniform(spec.low, high, shape))
        values = (np.floor(values) if spec.whole else values).astype(spec.dtype)
        if spec.layout:
            return tf.sparse.from_dense(values * (generator.random(shape) < 0.05))
        return tf.Variable(values) if spec.tracked else tf.constant(values)

    def place(self, value: Any) -> Any:
        return value

    def stepper(self, make: Callable[[], Any], args: list[Any], kwargs: dict[str, Any]) -> Callable[[], Iterator[Any]]:
        """A function whose iterator gives the bits of the outputs, and then those of the gradients."""

        def read(value: Any) -> Any:
            return tf.identity(value) if isinstance(value, tf.Variable) else value

        def step() -> Iterator[Any]:
            self.seed()
            function = make()  # A Keras layer keeps a random state of its own, so each run has a new one.
            with tf.GradientTape() as tape:
                result = function(*map(read, args), **{name: read(value) for name, value in kwargs.items()})
            outputs = tf.nest.flatten(result)
            yield _bits(outputs)
            outputs = [each for each in outputs if each.dtype.is_floating]
            if outputs and (sources := tape.watched_variables()):
                generator = np.random.default_rng(1)
                upstream = [tf.constant(generator.standard_normal(each.shape), each.dtype) for each in outputs]
                yield _bits(tape.gradient(outputs, sources, upstream))

        return step

    def same(self, first: list[Any], second: list[Any]) -> bool:
        return first == second

    def check_device(self) -> None:
        """Raise if a kernel has left the device unusable."""
        (tf.ones(1) + 1).numpy()


def _bits(tensors: list[Any]) -> list[bytes]:
    # Converting a gradient's slices sums them, as an optimizer would.
    return [np.asarray(tf.convert_to_tensor(each)).tobytes() for each in tensors if each is not None]
