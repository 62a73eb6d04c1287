"""The gradients of nearest-neighbour resizing and of `crop_and_resize`.

Both learn where each output pixel came from by running the forward kernel on an image of coordinates. So they agree
with it to the last rounding, on any device.
"""

from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.ops import gen_image_ops

from d9m._ops.tf.kernel import Call, Gradient
from d9m._ops.tf.tensors import count_up, like, sizes, take_rows, widen


def _nearest_backward(call: Call, gradient: Any) -> list[Any]:
    images = call.inputs[0]
    batch, height, width, channels = sizes(images, 4)
    _, new_height, new_width, _ = sizes(gradient, 4)
    options = {name: call.attribute(name) for name in ("align_corners", "half_pixel_centers")}

    if _repeats(height, new_height, **options) and _repeats(width, new_width, **options):
        # One axis at a time: TensorFlow would transpose the whole gradient to reduce both at once.
        rows = tf.reshape(widen(gradient), [batch * height, new_height // height, new_width * channels])
        pixels = tf.reshape(tf.reduce_sum(rows, 1), [batch * height * width, new_width // width, channels])
        return [like(tf.reduce_sum(pixels, 1), images), None]

    def sources(size: Any, new_size: Any) -> Any:
        ramp = tf.cast(count_up(size), tf.float32)[None, :, None, None]
        resized = tf.raw_ops.ResizeNearestNeighbor(images=ramp, size=[tf.cast(new_size, tf.int32), 1], **options)
        return tf.cast(tf.reshape(resized, [-1]), tf.int64)

    rows = count_up(batch)[:, None] * height + sources(height, new_height)
    pixels = rows[:, :, None] * width + sources(width, new_width)
    return [like(tf.math.unsorted_segment_sum(widen(gradient), pixels, batch * height * width), images), None]


def _repeats(size: Any, new_size: Any, align_corners: bool, half_pixel_centers: bool) -> bool:
    """Whether every pixel of an axis is sure to be repeated the same number of times."""
    if align_corners or not (isinstance(size, int) and isinstance(new_size, int)) or not size or new_size % size:
        return False
    # Without the half pixel, samples fall on the borders between pixels, where only an exact scale is safe.
    return half_pixel_centers or (new_size // size).bit_count() == 1


def _crop_backward(call: Call, gradient: Any) -> list[Any]:
    image, boxes = call.inputs[:2]
    to_image = _crop_image_gradient(call, gradient) if image.dtype.is_floating and 0 not in call.unwanted else None
    # As in TensorFlow, the boxes get the bilinear gradient whatever the method.
    to_boxes = like(_crop_boxes_gradient(call, gradient), boxes) if 1 not in call.unwanted else None
    return [to_image, to_boxes, None, None]


class _Samples(NamedTuple):
    """Where each pixel of each crop was read. All but `pixels` have the shape [box, row, column, 1]."""

    inside: Any
    down: Any  # The share of the lower row.
    right: Any
    pixels: Any  # [corner, box, row, column]: top left, top right, bottom left, bottom right, in the flattened batch.


def _samples(call: Call, gradient: Any, method: str) -> _Samples:
    image, boxes, box_indices = call.inputs[:3]
    _, height, width, _ = sizes(image, 4)
    ramps = tf.meshgrid(tf.cast(count_up(height), tf.float32), tf.cast(count_up(width), tf.float32), indexing="ij")
    places = tf.raw_ops.CropAndResize(
        image=tf.stack(ramps, -1)[None],
        boxes=tf.stop_gradient(boxes),
        box_ind=tf.zeros_like(box_indices),
        crop_size=tf.shape(gradient)[1:3],
        method=method,
        extrapolation_value=-1.0,
    )
    inside = places[..., :1] >= 0
    places = tf.maximum(places, 0)
    top, left = tf.unstack(tf.cast(tf.floor(places), tf.int64), 2, axis=-1)
    bottom, right = tf.unstack(tf.cast(tf.math.ceil(places), tf.int64), 2, axis=-1)
    first_row = tf.cast(box_indices, tf.int64)[:, None, None] * height
    pixels = tf.stack([(first_row + row) * width + column for row in (top, bottom) for column in (left, right)])

    # `moved` is zero. It carries the places' dependence on the boxes, for higher derivatives.
    moved = (boxes - tf.stop_gradient(boxes))[:, None, None, :] * _reach(image, gradient)
    shares = places - tf.floor(places) + moved[..., :2] + moved[..., 2:]
    return _Samples(inside, shares[..., :1], shares[..., 1:], pixels)


def _reach(image: Any, gradient: Any) -> Any:
    """[row, column, 4]: how far a sample moves, in pixels, with each of its box's y1, x1, y2 and x2."""

    def along(axis: int) -> Any:
        count = tf.cast(tf.shape(gradient)[axis], tf.float32)
        return tf.where(count > 1, tf.range(count) / tf.maximum(count - 1, 1), 0.5)

    far = tf.stack(tf.meshgrid(along(1), along(2), indexing="ij"), -1)
    span = tf.cast(tf.shape(image)[1:3] - 1, tf.float32)
    return tf.concat([(1 - far) * span, far * span], -1)


def _crop_image_gradient(call: Call, gradient: Any) -> Any:
    image = call.inputs[0]
    batch, height, width, _ = sizes(image, 4)
    inside, down, right, pixels = _samples(call, gradient, call.attribute("method"))
    pixels = tf.where(inside[..., 0], pixels, tf.constant(-1, tf.int64))
    gradient = tf.where(inside, gradient, 0.0)
    if call.attribute("method") == "nearest":
        pixels, parts = pixels[0], gradient
    else:
        parts = tf.stack([row * column for row in (1 - down, down) for column in (1 - right, right)]) * gradient
    if image.dtype == tf.float64:
        parts = tf.cast(parts, tf.float64)
    return like(tf.math.unsorted_segment_sum(parts, pixels, batch * height * width), image)


def _crop_boxes_gradient(call: Call, gradient: Any) -> Any:
    image = call.inputs[0]
    batch, height, width, channels = sizes(image, 4)
    inside, down, right, pixels = _samples(call, gradient, "bilinear")
    corners = tf.cast(take_rows(tf.reshape(image, [batch * height * width, channels]), pixels), tf.float32)
    top_left, top_right, bottom_left, bottom_right = tf.unstack(corners, 4)
    slopes = [
        (1 - right) * (bottom_left - top_left) + right * (bottom_right - top_right),
        (1 - down) * (top_right - top_left) + down * (bottom_right - bottom_left),
    ]
    pulls = tf.where(inside, tf.stack([tf.reduce_sum(slope * gradient, -1) for slope in slopes], -1), 0.0)
    return tf.reduce_sum(tf.concat([pulls, pulls], -1) * _reach(image, gradient), [1, 2])


CROP_AND_RESIZE = Gradient("CropAndResize", "crop_and_resize", [gen_image_ops], _crop_backward)
NEAREST = Gradient("ResizeNearestNeighbor", "resize_nearest_neighbor", [gen_image_ops], _nearest_backward)
