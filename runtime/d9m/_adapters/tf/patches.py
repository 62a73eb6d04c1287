"""What the guard changes in TensorFlow, and the private names that each change needs.

This does not import TensorFlow, so the modules that do are imported as their patches are installed.
"""

import functools
import sys
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING

from d9m._adapters import LazyModule
from d9m._adapters.refusals import translating
from d9m._adapters.tf import streams
from d9m._core.errors import NondeterminismError
from d9m._core.patches import Patch, wrap

if TYPE_CHECKING:
    from d9m._adapters.tf import graphs, watchers
else:
    graphs = LazyModule("d9m._adapters.tf.graphs")
    watchers = LazyModule("d9m._adapters.tf.watchers")

FLOOR = (2, 8)  # The first release with `enable_op_determinism`, and the first that runs on Python 3.10.


def _restore_at_exit(tf: ModuleType, undo: ExitStack) -> None:
    config = sys.modules["tensorflow.python.framework.config"]  # Only enabling is public.
    if not config.is_op_determinism_enabled():
        undo.callback(config.disable_op_determinism)
        streams.mode_comes_on()


def _switch_on(tf: ModuleType, undo: ExitStack) -> None:
    try:
        tf.config.experimental.enable_op_determinism()
    except Exception as error:
        raise NondeterminismError(f"the guard cannot turn TensorFlow's deterministic mode on: {error!r}") from error


def _translate(tf: ModuleType, undo: ExitStack) -> None:
    """While tracing, let the error through: AutoGraph has yet to add the user's line, and would change our type."""
    around = functools.partial(translating, when=tf.executing_eagerly)
    wrap(tf.GradientTape, "gradient", around, undo)
    wrap(tf.__internal__.function.Function, "__call__", around, undo)


def _substitute(tf: ModuleType, undo: ExitStack) -> None:
    from d9m._ops.tf import substitution

    substitution.substitute(undo)


def _private(names: str) -> str:
    return " ".join(f"tensorflow.python.{name}" for name in names.split())


_patch = functools.partial(Patch, "tensorflow", tried="TensorFlow 2.8 and 2.22")
_MODE = "framework.config.is_op_determinism_enabled framework.config.disable_op_determinism"
_OPS = "framework.op_def_registry.get util.tf_stack.extract_stack util.tf_decorator.make_decorator"
_GRAPHS = """eager.function.ConcreteFunction._call_flat data.ops.structured_function.StructuredFunctionWrapper
    client.session.BaseSession._do_run framework.ops.Graph._get_function"""
_SEEDED = """framework.random_seed.get_seed ops.nn_ops.fractional_max_pool_v2
    ops.stateful_random_ops.get_global_generator ops.image_ops_impl.sample_distorted_bounding_box_v2"""

PATCHES = [
    _patch(
        _restore_at_exit,
        "TensorFlow's earlier kernels, or put its mode back",
        _private(f"{_MODE} eager.context.Context.clear_kernel_cache"),
    ),
    _patch(_switch_on, "TensorFlow", essential=True),
    _patch(watchers.hold, "whether TensorFlow's switch stays on", _private(f"{_OPS} util._pywrap_determinism.enable")),
    _patch(_translate, "the refusals in TensorFlow's functions", ".__internal__.function.Function"),
    _patch(
        _substitute,
        "the ops that it would replace in TensorFlow",
        _private(f"{_OPS} framework.ops._gradient_registry._registry"),
        lambda policy: policy.substitute,
    ),
    _patch(
        watchers.check_ops,
        "TensorFlow's ops",
        _private(f"{_OPS} ops.parallel_for.pfor._create_op framework.ops.Operation._set_device"),
    ),
    _patch(
        watchers.note_forward_ops,
        "the forward lines of TensorFlow's gradients",
        _private(f"{_OPS} eager.execute.must_record_gradient"),
        lambda policy: not policy.substitute,
    ),
    _patch(graphs.check, "the ops in TensorFlow's graphs", _private(f"{_OPS} {_GRAPHS}")),
    _patch(
        watchers.excuse,
        'TensorFlow\'s seeds against `allow` and `mode="warn"`',
        _private(f"{_OPS} {_SEEDED}"),
        lambda policy: policy.lenient,
    ),
]
