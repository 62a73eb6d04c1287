"""The settings in which some TensorFlow cases run."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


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
