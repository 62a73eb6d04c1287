"""The user's line and the layer behind an op, and the forward line behind a gradient."""

import sys
from collections.abc import Iterable
from traceback import FrameSummary, walk_stack
from typing import Any

import tensorflow as tf
from tensorflow.python.util import tf_stack

from d9m._adapters.tf.hazards import Hazard
from d9m._core import frames as _frames
from d9m._core.errors import Place

_KEY = "_d9m_origins"


def here() -> Place:
    """While tracing, only TensorFlow's own stack leads from AutoGraph's code back to the user's."""
    site = _frames.here() if tf.executing_eagerly() else _frames.site_among(_summaries(tf_stack.extract_stack()))
    return Place(site, module=_running_layers())


def note_forward(op: str, first_input: Any, output: Any) -> None:
    """A tape keeps no op, but does keep this input. The result's shape tells several uses of one input apart."""
    vars(first_input).setdefault(_KEY, {}).setdefault(op, {})[str(output.shape)] = here()


def of_running(hazard: Hazard) -> Place:
    """The place of the op that is being run or traced."""
    place = here()
    if not hazard.forward:
        return place
    op, gradient = being_differentiated(hazard.forward)
    if op is None:
        return place
    if noted := getattr(op.inputs[0], _KEY, {}).get(hazard.forward):
        forward = noted.get(str(gradient.shape)) or next(reversed(noted.values()))
    elif isinstance(op, tf.Operation):
        forward = of_traced(op)
    else:
        return place
    return Place(place.site, forward.site, forward.module)


def of_traced(op: Any) -> Place:
    """The place of an op that was traced unwatched. Under Keras, its name scope stands for the layer's path.

    An op from a SavedModel has no stack, so it gets the line that first calls its graph.
    """
    frames = _summaries(op.traceback or ())
    in_layer = any(frame.name == "__call__" and "keras" in frame.filename for frame in frames)
    scope = op.name.removeprefix("gradient_tape/").rpartition("/")[0]
    return Place(_frames.site_among(frames) or _frames.here(), module=scope if in_layer else None)


def being_differentiated(op_type: str) -> tuple[Any, Any]:
    """The arguments of the running gradient function for this type of op: the op, and its output's gradient."""
    for frame, _ in walk_stack(sys._getframe(1)):
        names = frame.f_code.co_varnames
        op = frame.f_locals.get("op") if names[:1] == ("op",) else None
        if getattr(op, "type", None) in (op_type, op_type.encode()):
            gradients = tf.nest.flatten([frame.f_locals.get(name) for name in names[1:]])
            if (gradient := next(filter(tf.is_tensor, gradients), None)) is not None:
                return op, gradient
    return None, None


def _running_layers() -> str | None:
    calls = (frame for frame, _ in walk_stack(sys._getframe(1)) if frame.f_code.co_name.endswith("__call__"))
    found = (frame.f_locals.get("self") for frame in calls)
    layers = {id(each): each for each in found if hasattr(type(each), "trainable_variables")}
    # A module that never called its base class's constructor has no name.
    names = [getattr(layer, "name", None) or type(layer).__name__ for layer in layers.values()]
    return "/".join(reversed(names)) or None


def _summaries(frames: Iterable[Any]) -> list[FrameSummary]:
    return [FrameSummary(frame.filename, frame.lineno, frame.name, lookup_line=False) for frame in frames]
