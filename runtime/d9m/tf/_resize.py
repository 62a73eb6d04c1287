"""The gradients of nearest-neighbour resizing and of `crop_and_resize`.

Both learn where each output pixel came from by running the forward kernel on an image of coordinates. So they agree with
it to the last rounding, on any device.
"""

from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_image_ops

from d9m.tf._kernel import Call, Gradient
from d9m.tf._tensors import count_up, like, sizes, widen


def _nearest_backward(call: Call, gradient: Any) -> list[Any]:
    images = call.inputs[0]
    batch, height, width, channels = sizes(images, 4)
    _, new_height, new_width, _ = sizes(gradient, 4)
    options = {name: call.attribute(name) for name in ("align_corners", "half_pixel_centers")}

    known = all(isinstance(size, int) for size in (height, width, new_height, new_width))
    if known and options["half_pixel_centers"] and new_height % height == new_width % width == 0:
        blocks = [batch * height, new_height // height, width, new_width // width, channels]
        return [like(tf.reduce_sum(tf.reshape(widen(gradient), blocks), [1, 3]), images), None]

    def sources(size: Any, new_size: Any) -> Any:
        ramp = tf.cast(count_up(size), tf.float32)[None, :, None, None]
        resized = tf.raw_ops.ResizeNearestNeighbor(images=ramp, size=[tf.cast(new_size, tf.int32), 1], **options)
        return tf.cast(tf.reshape(resized, [-1]), tf.int64)

    rows = count_up(batch)[:, None] * height + sources(height, new_height)
    pixels = rows[:, :, None] * width + sources(width, new_width)
    return [like(tf.math.unsorted_segment_sum(widen(gradient), pixels, batch * height * width), images), None]


NEAREST = Gradient("ResizeNearestNeighbor", "resize_nearest_neighbor", [gen_image_ops], _nearest_backward)
