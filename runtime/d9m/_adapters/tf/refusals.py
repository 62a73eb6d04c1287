"""Recognise the errors that TensorFlow raises in deterministic mode."""

import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from d9m._core.errors import Refusal


class _Kind(NamedTuple):
    problem: str
    why: str
    remedy: str


_NO_KERNEL = _Kind(
    "has no deterministic implementation on the GPU",
    "TensorFlow's GPU kernel for this op may give another result on each run.",
    'Compute it from other ops, or run it under `tf.device("/CPU:0")`.',
)
_NO_XLA_KERNEL = _Kind(
    "has no deterministic backward pass",
    "The code that XLA generates for this op may give another result on each run.",
    "Pass `jit_compile=False`.",
)
_CLOCK = _Kind("reads the clock", "The time differs on each run.", "Read the clock in Python, with `time.time()`.")
_NO_SEED = _Kind(
    "has no seed",
    "With no global seed and none of its own, a random op starts from another state on each run.",
    "Give a seed first: `d9m.guard(seed=0)`, `d9m.enable(seed=0)` or `keras.utils.set_random_seed(0)`.",
)
_NO_GENERATOR_SEED = _Kind(
    "has no seed",
    "The global generator starts from another state on each run, and `tf.random.set_seed` does not reach it.",
    "Give a seed first: `d9m.guard(seed=0)`, `d9m.enable(seed=0)` or "
    "`tf.random.set_global_generator(tf.random.Generator.from_seed(0))`.",
)
_ENTROPY = _Kind(
    "takes no seed",
    "It starts a generator from another state on each run.",
    "Call `tf.random.Generator.from_seed` instead.",
)
_NO_OP_SEED = _Kind("has no seed of its own", "This op ignores the global seed.", "Pass it a non-zero `seed=`.")

# A pattern for TensorFlow's message, the op's name if the pattern has no group for it, and what went wrong.
_MESSAGES = [
    (r"GPU MaxPool gradient ops do not yet have a deterministic XLA", "MaxPoolGrad", _NO_XLA_KERNEL),
    (r"HLO instruction (\S+) does not have a deterministic implementation", "", _NO_XLA_KERNEL),
    (r"GPU (Scatter ops for dtype \w+) do not yet have a deterministic implementation", "", _NO_KERNEL),
    (r"[Dd]eterministic GPU implementation of (.+?)(?:,| is | not |\.|$)", "", _NO_KERNEL),
    (r"Determinism is not yet supported (?:in GPU implementation of|for) (.+?)(?:\.| with | when |$)", "", _NO_KERNEL),
    (r"(\w+) that would have been executed is not deterministic", "", _NO_KERNEL),
    (r"Timestamp cannot be called when determinism is enabled", "tf.timestamp", _CLOCK),
    (r"Random ops require a seed to be set when determinism is enabled", "tf.random", _NO_SEED),
    (r'"get_global_generator" cannot be called', "tf.random.get_global_generator", _NO_GENERATOR_SEED),
    (r'"from_non_deterministic_state" cannot be called', "tf.random.Generator.from_non_deterministic_state", _ENTROPY),
    (r"random ops must have a seed specified", "tf.raw_ops", _NO_OP_SEED),
    (r'(tf\.[\w.]+) requires (?:a non-zero seed|"seed" (?:or|and) "seed2" to be non-zero)', "", _NO_OP_SEED),
]


def recognise(error: BaseException) -> Refusal | None:
    errors = sys.modules.get("tensorflow.python.framework.errors_impl")
    if errors is None or not isinstance(error, RuntimeError | ValueError | errors.OpError):
        return None
    return next(_among(str(error)), None)


def foretold(message: str) -> Refusal:
    """The refusal that TensorFlow would make with this message."""
    return next(_among(message))


def _among(text: str) -> Iterator[Refusal]:
    for line in text.splitlines():
        for pattern, op, kind in _MESSAGES:
            if match := re.search(pattern, line):
                yield Refusal("tensorflow", line, op or match[1], *kind)
