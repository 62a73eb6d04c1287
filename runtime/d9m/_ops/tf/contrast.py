"""`adjust_contrast`, from a reduction that adds in a fixed order."""

from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_image_ops

from d9m._ops.tf.kernel import Function, Kernel
from d9m._ops.tf.tensors import widen


def _adjust_contrast(native: Function, images: Any, contrast_factor: Any, name: str | None = None) -> Any:
    images = tf.convert_to_tensor(images)
    factor = contrast_factor if tf.is_tensor(contrast_factor) else tf.convert_to_tensor(contrast_factor, tf.float32)
    factor = tf.convert_to_tensor(factor)
    if (
        images.dtype not in (tf.float16, tf.float32)
        or images.shape.rank in (0, 1, 2)
        or factor.dtype != tf.float32
        or not factor.shape.is_compatible_with([])
    ):
        return native(images, factor, name=name)  # It raises.
    wide = widen(images)
    mean = tf.reduce_mean(wide, [-3, -2], keepdims=True)
    return tf.cast((wide - mean) * tf.reshape(factor, []) + mean, images.dtype, name=name)


ADJUST_CONTRAST = Kernel("adjust_contrastv2", [gen_image_ops], _adjust_contrast)
