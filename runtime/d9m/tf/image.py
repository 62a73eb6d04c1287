"""Deterministic equivalents for `tf.image`."""

from d9m._ops.tf.functions import adjust_contrast, crop_and_resize, random_contrast, resize, stateless_random_contrast

__all__ = ["adjust_contrast", "crop_and_resize", "random_contrast", "resize", "stateless_random_contrast"]
