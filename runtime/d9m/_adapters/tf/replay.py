"""In a replay, record TensorFlow's ops, and note what may vary in the graphs that cannot be followed."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from traceback import FrameSummary
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.data.ops import interleave_op, map_op
from tensorflow.python.eager import backprop
from tensorflow.python.framework import config, op_callbacks, op_def_registry, random_seed
from tensorflow.python.ops import control_flow_util
from tensorflow.python.util import tf_stack

from d9m._adapters.tf.steps import is_readable
from d9m._core import digests
from d9m._core.digests import Digest
from d9m._core.frames import site_among
from d9m._core.log import Place
from d9m._core.patches import intercept
from d9m._core.recorder import Passes, Recorder

_HAS_HIDDEN_INPUTS = re.compile(r"PyFunc|^__|Call|While|If$")
_KEEPS_STATE = re.compile(r"Random|Rng|Stateful[^P]|Multinomial|TruncatedNormal|AssignVariable|(Eager)?PyFunc$")
_OPS = "tensorflow.python.eager.backprop._gradient_function tensorflow.python.framework.op_callbacks.add_op_callback"
_GRAPHS = """.__internal__.function.Function tensorflow.python.data.ops.map_op._ParallelMapDataset
    tensorflow.python.data.ops.interleave_op._ParallelInterleaveDataset"""


def attach(recorder: Recorder) -> None:
    digests.value_readers.append(_read_value)
    recorder.watch("tensorflow", _watch_ops, "TensorFlow's ops", _OPS)
    recorder.watch("tensorflow", _follow_functions, "what goes on in TensorFlow's graphs", _GRAPHS)


def _read_value(value: Any) -> str | None:
    if isinstance(value, tf.random.Generator) and tf.executing_eagerly():
        return digests.GENERATOR + Digest(value.state).hex()
    if is_readable(value) and value.shape.num_elements() <= digests.MOST_ELEMENTS:
        return digests.DATA + Digest(value).hex()
    return None


def _watch_ops(recorder: Recorder, undo: ExitStack) -> None:
    sites: dict[tuple[object, ...], Place | None] = {}
    backward: list[tuple[str, Place | None]] = []  # The ops whose gradients are being taken.
    busy = threading.Lock()
    passes = Passes()

    @recorder.log.careful
    def note(op: str, inputs: Any, outputs: Any) -> None:
        tensors = tf.nest.flatten(list(inputs))
        of, site = backward[-1] if backward else (None, recorder.log.place())
        if of is None:
            sites.update(dict.fromkeys(_keys(op, tensors, outputs), site))
        is_stateful = any(getattr(each, "dtype", None) in (tf.resource, tf.variant) for each in tensors)
        is_stateful |= getattr(op_def_registry.get(op), "is_stateful", False)
        if is_stateful or not outputs or _HAS_HIDDEN_INPUTS.search(op):
            return
        if (number := passes.count(recorder.step, site, op, of)) is not None:
            recorder.log.write(
                "op",
                op=op,
                step=recorder.step,
                site=site,
                backward=of,
                number=number,
                inputs=[Digest(each).hex() for each in tensors],
                outputs=[Digest(each).hex() for each in outputs],
                drew=None,
                strict=config.is_op_determinism_enabled(),
            )

    def gradient(op: str, attributes: Any, count: int, inputs: Any, outputs: Any, *rest: Any) -> Any:
        site = next((sites[key] for key in _keys(op, inputs, outputs) if key in sites), None)
        backward.append((op, site or recorder.log.place()))
        try:
            return backprop._gradient_function(op, attributes, count, inputs, outputs, *rest)
        finally:
            backward.pop()

    def callback(
        op: str | bytes, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is None and busy.acquire(blocking=False):  # Reading a variable is an op too.
            try:
                note(op.decode() if isinstance(op, bytes) else op, inputs, outputs)
            finally:
                busy.release()

    recorder.at_replay(lambda: op_callbacks.add_op_callback(callback))
    pywrap_tfe.TFE_Py_RegisterGradientFunction(gradient)


def _keys(op: str, inputs: Any, outputs: Any) -> Iterator[tuple[object, ...]]:
    """Ways to know an op again, the surest first. The tape keeps only the tensors that its gradient needs."""
    for role, tensors in ("output", outputs), ("input", inputs):
        yield from ((op, role, each._id) for each in tensors or () if isinstance(each, tf.__internal__.EagerTensor))
    yield (op,)


def _follow_functions(recorder: Recorder, undo: ExitStack) -> None:
    hazards = _watch_hazards(recorder, undo)

    def call(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a function op by op, unless it is part of a graph that is being built, or XLA makes its draws."""
        if not recorder.is_replaying or not tf.executing_eagerly():
            return original(function, *args, **kwargs)
        if function._jit_compile:
            function.get_concrete_function(*args, **kwargs)
            if any(hazard == "xla-draw" for hazard, _, _ in hazards):
                return original(function, *args, **kwargs)
            recorder.log.write("uncompiled", compiler="XLA")
        was_eager = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(True)
        try:
            return original(function, *args, **kwargs)
        finally:
            tf.config.run_functions_eagerly(was_eager)

    intercept(tf.__internal__.function.Function, "__call__", call, undo)


def _watch_hazards(recorder: Recorder, undo: ExitStack) -> set[tuple[str, str, int]]:
    seen: set[tuple[str, str, int]] = set()

    @recorder.log.careful
    def note(hazard: str) -> None:
        # TensorFlow's own stack maps the code that AutoGraph wrote back to the user's.
        stack = [FrameSummary(each.filename, each.lineno, each.name) for each in tf_stack.extract_stack()]
        site = site_among(stack)
        if site and (source := recorder.log.source(site.file)) and (hazard, site.file, site.line) not in seen:
            seen.add((hazard, site.file, site.line))
            place = source[0], source[1] + site.line
            recorder.log.write("hazard", hazard=hazard, site=place, step=recorder.step, calls=site.called)

    def get_seed(original: Callable[[Any], Any], op_seed: Any) -> Any:
        seeds = original(op_seed)
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        if graph is not None and control_flow_util.GraphOrParentsInXlaContext(graph):
            note("xla-draw")
        elif seeds[0] is None:
            note("unseeded-op")
        return seeds

    def inspect(dataset: Any, _: None) -> None:
        if config.is_op_determinism_enabled():
            return
        if str(getattr(dataset, "_deterministic", "")).lower() == "false":
            note("unordered-map")
        elif _is_stateful(dataset._map_func.function):
            note("parallel-draws")

    intercept(random_seed, "get_seed", get_seed, undo)
    recorder.after(map_op._ParallelMapDataset, "__init__", inspect, undo)
    recorder.after(interleave_op._ParallelInterleaveDataset, "__init__", inspect, undo)
    return seen


def _is_stateful(function: Any) -> bool:
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    return any(_KEEPS_STATE.match(node.op) for node in nodes)
