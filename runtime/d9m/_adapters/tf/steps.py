"""TensorFlow's tensors, generators and batches."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import iterator_ops
from tensorflow.python.eager import context, execute
from tensorflow.python.ops.gen_resource_variable_ops import read_variable_op
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from d9m._core import digests
from d9m._core.digests import Digest
from d9m._core.recorder import Recorder

_OPAQUE = {tf.resource.as_datatype_enum, tf.variant.as_datatype_enum}
_EagerTensor = tf.__internal__.EagerTensor


def attach(recorder: Recorder) -> None:
    digests.readers.update({_EagerTensor: _read_tensor, tf.Variable: _read_variable})
    digests.readers.update(dict.fromkeys((tf.IndexedSlices, tf.SparseTensor, tf.RaggedTensor), _read_composite))
    recorder.describers.append(_describe)
    needs = "tensorflow.python.data.ops.iterator_ops.OwnedIterator"
    recorder.watch("tensorflow", _watch_batches, "the batches of `tf.data`", needs)


def _watch_batches(recorder: Recorder, undo: ExitStack) -> None:
    def note(iterator: Any, batch: Any) -> None:
        if context.executing_eagerly():
            recorder.batch(batch)

    def note_optional(iterator: Any, optional: Any) -> None:
        """The program is about to ask the same two questions. Each is an op, so it gets our answers."""
        if context.executing_eagerly() and (has_value := optional.has_value()):
            batch = optional.get_value()
            optional.has_value, optional.get_value = lambda name=None: has_value, lambda name=None: batch
            recorder.batch(batch)

    recorder.after(iterator_ops.OwnedIterator, "__next__", note, undo)
    recorder.after(iterator_ops.OwnedIterator, "get_next_as_optional", note_optional, undo)


def is_readable(value: Any) -> bool:
    return isinstance(value, _EagerTensor) and value._datatype_enum() not in _OPAQUE


def reader(variables: list[Any]) -> Callable[[], list[Any]]:
    """Reads their values with one op in place of one each. Any but plain variables on one CPU come back as they are."""
    if not context.executing_eagerly() or set(map(type, variables)) != {ResourceVariable}:
        return lambda: variables
    handles = [variable.handle for variable in variables]
    device, *others = {handle.device for handle in handles}
    if others or "CPU" not in device:
        return lambda: variables
    attributes = "N", len(handles), "dtypes", [variable.dtype.as_datatype_enum for variable in variables]
    return lambda: list(execute.execute(b"_ReadVariablesOp", len(handles), handles, attributes, context.context()))


def _read_tensor(digest: Digest, tensor: Any) -> bool:
    if is_readable(tensor):
        digest.add(tensor._numpy())  # `numpy` would copy it.
    return True


def _read_variable(digest: Digest, variable: Any) -> bool:
    if not context.executing_eagerly():
        with tf.init_scope():
            digest.add(variable.numpy())
    elif type(variable) is ResourceVariable:  # Its own ways to read take two ops and several scopes.
        _read_tensor(digest, read_variable_op(variable.handle, variable.dtype))
    else:
        digest.add(variable.numpy())
    return True


def _read_composite(digest: Digest, value: Any) -> bool:
    digest.add(tf.nest.flatten(value, expand_composites=True))
    return True


def _describe(facts: dict[str, Any]) -> None:
    facts["tensorflow threads"] = tf.config.threading.get_intra_op_parallelism_threads() or "default"
    for device in tf.config.list_physical_devices("GPU")[:1]:
        facts["gpu"] = tf.config.experimental.get_device_details(device).get("device_name")
