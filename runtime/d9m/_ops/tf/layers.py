"""Keras's layers and functions, each with the kernels under it replaced."""

import copyreg
import functools
from abc import ABCMeta
from typing import Any

# TensorFlow comes first: importing it under a guard imports the kernels' modules, which must not be half loaded then.
import tensorflow as tf

from d9m._ops.tf import bincount as _bincount
from d9m._ops.tf import channels, contrast, quantization, resize
from d9m._ops.tf.kernel import Kernel, equivalent

_LAYERS: dict[str, list[Kernel]] = {
    "BatchNormalization": [channels.BATCH_NORM],
    "CategoryEncoding": _bincount.KERNELS,
    "Hashing": _bincount.KERNELS,
    "IntegerLookup": _bincount.KERNELS,
    "RandomContrast": [contrast.ADJUST_CONTRAST],
    "Resizing": [resize.NEAREST],
    "StringLookup": _bincount.KERNELS,
    "TextVectorization": _bincount.KERNELS,
    "UpSampling2D": [resize.NEAREST],
}
NAMES = list(_LAYERS)


class _Layer(ABCMeta):
    """Lets `pickle` find a layer's class, whose module and name are its original's. It can be mixed with `ABC`."""


def _find(cls: _Layer) -> str | tuple[Any, ...]:
    is_ours = cls.__module__ == "keras.layers"
    return (layer, (cls.__name__,)) if is_ours else cls.__qualname__


copyreg.pickle(_Layer, _find)


@functools.cache
def layer(name: str) -> type:
    """A subclass of the layer in `tf.keras`. It is made on first use, since not every Keras has every layer."""
    if name not in _LAYERS:
        raise AttributeError(f"module 'd9m.tf.keras.layers' has no attribute {name!r}")
    base = getattr(tf.keras.layers, name)
    # Keras saves a layer's class by its module and name. With these, a saved model loads where d9m is not installed.
    members = {"__module__": "keras.layers", "__doc__": base.__doc__, "call": equivalent(base.call, *_LAYERS[name])}
    return _Layer(name, (base,), members)


def bincount() -> Any:
    import keras

    return equivalent(keras.ops.bincount, *_bincount.KERNELS)


def fake_quant() -> Any:
    import keras

    return equivalent(keras.quantizers.fake_quant_with_min_max_vars, quantization.PER_TENSOR, quantization.PER_CHANNEL)
