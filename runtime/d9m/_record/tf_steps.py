"""TensorFlow's tensors, generators and batches."""

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.eager import context

from d9m._record import digests, streams
from d9m._record.digests import Digest
from d9m._record.patching import patch
from d9m._record.recorder import Recorder

_OPAQUE = (tf.resource, tf.variant)


def attach(_: ModuleType, recorder: Recorder) -> None:
    digests.readers.append(_read)
    streams.readers["tensorflow"] = _state

    @recorder.log.careful
    def note(batch: Callable[[], Any]) -> None:
        if tf.executing_eagerly() and (value := batch()) is not None:
            recorder.digest("batch").add(value)

    def next_batch(original: Callable[[Any], Any], iterator: Any) -> Any:
        batch = original(iterator)
        note(lambda: batch)
        return batch

    def next_optional(original: Callable[[Any], Any], iterator: Any) -> Any:
        optional = original(iterator)
        note(lambda: optional.get_value() if optional.has_value() else None)
        return optional

    patch(OwnedIterator, "__next__", next_batch)
    patch(OwnedIterator, "get_next_as_optional", next_optional)


def is_readable(value: Any) -> bool:
    return isinstance(value, tf.__internal__.EagerTensor) and value.dtype not in _OPAQUE


def _read(digest: Digest, value: Any) -> bool:
    if isinstance(value, tf.Variable):
        with contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope():
            digest.add(value.numpy())
    elif is_readable(value):
        digest.add(value.numpy())
    elif isinstance(value, tf.IndexedSlices | tf.SparseTensor | tf.RaggedTensor):
        digest.add(tf.nest.flatten(value, expand_composites=True))
    else:
        return False
    return True


def _state() -> str | None:
    """The seed, and the generator from which eager ops take theirs. The ops' own counters cannot be read."""
    current = context.context_safe()
    if current is None or current._seed is None:
        return None
    generator = getattr(current, "_rng", None)
    return streams.short(f"{current._seed} {generator and streams.python_state(generator)}".encode())
