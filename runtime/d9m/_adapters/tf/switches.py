"""TensorFlow's deterministic mode."""

import functools
import sys
from contextlib import ExitStack
from types import ModuleType

from d9m._adapters.tf import versions
from d9m._core.errors import NondeterminismError
from d9m._core.patches import set_variable, wrap
from d9m._guard.refusals import translating


def switch_on(tf: ModuleType, undo: ExitStack) -> None:
    if variables := variables_for(tf.__version__):
        for name in variables:
            set_variable(name, "1", undo)
        return

    config = sys.modules["tensorflow.python.framework.config"]  # Only enabling is public.
    was_on = config.is_op_determinism_enabled()
    undo.callback(config.enable_op_determinism if was_on else config.disable_op_determinism)
    if not was_on:
        config.enable_op_determinism()
        # Some kernels check the mode only when they are made. Dropping them also rewinds seeded random ops, so a
        # nested guard must not do it.
        sys.modules["tensorflow.python.eager.context"].context().clear_kernel_cache()

    # While tracing, let the error through: AutoGraph has yet to add the user's line, and would change our type.
    around = functools.partial(translating, when=tf.executing_eagerly)
    wrap(tf.GradientTape, "gradient", around, undo)
    wrap(tf.__internal__.function.Function, "__call__", around, undo)


def variables_for(version: str) -> list[str]:
    """The environment variables that are this version's only control. From 2.8 there is a call instead."""
    release = versions.parse(version)
    if release >= versions.FLOOR:
        return []
    if release >= (2, 5):
        return ["TF_DETERMINISTIC_OPS", "TF_CUDNN_USE_FRONTEND"]
    if release >= (2, 1):
        return ["TF_DETERMINISTIC_OPS"]
    if release >= (1, 14):
        return ["TF_CUDNN_DETERMINISTIC"]
    raise NondeterminismError(f"TensorFlow {version} has no determinism control. Upgrade to 2.10 or later.")
