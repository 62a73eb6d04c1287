"""One row for each equivalent: how to draw a call, a call of real size, and the kernels that it must not run."""

import contextlib
import operator
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks

import d9m

FLOATS = [tf.float32, tf.float64, tf.float16, tf.bfloat16]


@dataclass
class Case:
    """`call(function, *tensors)`. Gradients are taken for the `tensors` that are floats."""

    tensors: list
    call: Callable


@dataclass
class Row:
    path: str
    draw: Callable[["Draw"], Case]
    kernels: set[str]
    dtypes: list = field(default_factory=lambda: [tf.float32])
    in_float64: Callable | None = None  # The op's formula, if it has no kernel for float64.
    substituted: bool = True

    @property
    def original(self):
        return operator.attrgetter(self.path)(tf)

    @property
    def ours(self):
        return operator.attrgetter(self.path)(d9m.tf)


class Draw:
    """Seeded choices. A `large` draw takes the last of each choice, and sizes that make GPU threads collide."""

    def __init__(self, seed, dtype=tf.float32, *, empty=False, special=False, large=False):
        self.rng = np.random.default_rng(seed)
        self.dtype, self.empty, self.special, self.large = dtype, empty, special, large

    def size(self, low=1, high=6, large=64):
        return large if self.large else int(self.rng.integers(low, high + 1))

    def batch(self, large=8):
        return 0 if self.empty else self.size(1, 3, large)

    def choice(self, *options):
        return options[-1 if self.large else self.rng.integers(len(options))]

    def floats(self, *shape, ties=False, dtype=None):
        values = self.rng.normal(size=shape)
        if ties and self.choice(True, False):
            values = values.round()
        if (dtype or self.dtype).is_complex:
            values = values + 1j * self.rng.normal(size=shape)
        if self.special and dtype is None and values.size:
            values.flat[self.rng.integers(values.size, size=3)] = [np.inf, -np.inf, np.nan]
        return tf.constant(values.astype((dtype or self.dtype).as_numpy_dtype))

    def integers(self, low, high, *shape):
        return tf.constant(self.rng.integers(low, high, shape), self.choice(tf.int32, tf.int64))

    def images(self, smallest=1, **options):
        sides = self.size(smallest, smallest + 5), self.size(smallest, smallest + 5)
        return self.floats(self.batch(), *sides, self.size(1, 3, 16), **options)


def new_size(draw, images):
    factors = draw.size(1, 3, 3), draw.size(1, 3, 3)
    whole = [side * factor for side, factor in zip(images.shape[-3:-1], factors, strict=True)]
    return draw.choice(whole, [draw.size(1, 50, 200), draw.size(1, 13, 200)])


def resize(draw):
    images = draw.images()
    images = images if draw.empty else draw.choice(images[0], images)
    size, antialias = new_size(draw, images), draw.choice(True, False)
    return Case([images], lambda f, x: f(x, size, "nearest", antialias=antialias))


def resize_v1(draw):
    images = draw.images()
    size, options = new_size(draw, images), draw.choice({"align_corners": True}, {"half_pixel_centers": True}, {})
    return Case([images], lambda f, x: f(x, size, **options))


def adjust_contrast(draw):
    images = draw.images()
    images = images if draw.empty else draw.choice(images[0], images[None], images)
    return Case([images, draw.floats(dtype=tf.float32)], lambda f, x, factor: f(x, factor))


def contrast_formula(images, factor):
    mean = tf.reduce_mean(images, [-3, -2], keepdims=True)
    return mean + factor * (images - mean)


def random_contrast(draw):
    def call(function, images):
        tf.random.set_seed(1)
        return function(images, 0.5, 2.0, seed=2)

    return Case([draw.images()], call)


def stateless_contrast(draw):
    return Case([draw.images()], lambda f, x: f(x, 0.5, 2.0, seed=[1, 2]))


def crop_and_resize(draw):
    batch, count = draw.size(1, 3, 2), draw.batch(256)
    image = draw.floats(batch, draw.size(2), draw.size(2), draw.size(1, 3, 16))
    boxes = tf.constant(draw.rng.uniform(-0.2, 1.2, (count, 4)), tf.float32)
    owners = tf.constant(draw.rng.integers(batch, size=count), tf.int32)
    options = [draw.size(1, 4, 14), draw.size(1, 4, 14)], draw.choice("nearest", "bilinear"), draw.choice(0.0, 2.5)
    return Case([image, boxes, owners], lambda f, *tensors: f(*tensors, *options))


def fused_batch_norm(draw):
    layout = draw.choice("NCHW", "NCHW" if draw.empty else "NDHWC", "NHWC")  # The op misshapes an empty 5-D gradient.
    x = draw.floats(draw.batch(), *(draw.size(1, 4, 32) for _ in layout[1:]))
    scale, offset, mean, deviation = (draw.floats(x.shape[layout.index("C")], dtype=tf.float32) for _ in range(4))
    options = {"data_format": layout, "is_training": False, "epsilon": draw.choice(0.1, 0.001)}
    return Case([x, scale, offset], lambda f, *tensors: f(*tensors, mean, deviation**2, **options)[0])


def batch_norm_formula(x, scale, offset, mean, variance, data_format, is_training, epsilon):
    shape = [-1, 1, 1] if data_format == "NCHW" else [-1]
    statistics = (tf.reshape(tf.cast(vector, x.dtype), shape) for vector in (mean, variance, offset, scale))
    return [tf.nn.batch_normalization(x, *statistics, epsilon)]


def sparse_matmul(draw):
    rows, inner, columns = draw.size(large=256), draw.size(large=2048), draw.size()
    adjoint_a, adjoint_b, sparse_first = (draw.choice(first, not first) for first in (True, True, False))
    shape = [inner, rows] if adjoint_a else [rows, inner]
    count = draw.batch(20_000) * 5
    indices = tf.constant(draw.rng.integers(shape, size=(count, 2)), tf.int64)  # Unordered, and with repeats.
    dense = draw.floats(*([columns, inner] if adjoint_b else [inner, columns]))

    def call(function, indices, values, dense):
        sparse = tf.SparseTensor(indices, values, shape)
        if sparse_first:
            return function(sparse, dense, adjoint_a, adjoint_b)
        return function(dense, sparse, not adjoint_b, not adjoint_a)

    return Case([indices, draw.floats(count), dense], call)


def bincount(draw):
    shape = [draw.batch(100) * 3, draw.size(large=1000)][: draw.choice(1, 2)]
    values, kind = draw.integers(0, 9, *shape), draw.choice("plain", "binary", "weighted")
    options = {"axis": draw.choice(-1, None), "minlength": draw.choice(4, None), "maxlength": draw.choice(6, None)}
    if kind == "weighted" or draw.special:
        weights = draw.floats(*shape)  # The op has no gradient for them.
        return Case([values], lambda f, x: f(x, weights, **options))
    return Case([values], lambda f, x: f(x, dtype=draw.dtype, binary_output=kind == "binary", **options))


def segments(draw):
    count = draw.batch(30_000) * 3
    ids = tf.sort(draw.integers(0, 6, count))
    return Case([draw.floats(count, *draw.choice([], [2, 3], [16])), ids], lambda f, *tensors: f(*tensors))


def unsorted_segments(draw):
    count, shape = draw.size(), [draw.batch(30_000) * 3, *draw.choice([2], [])]
    tensors = [draw.floats(*shape, *draw.choice([], [2, 3], [16])), draw.integers(-2, count, *shape)]
    return Case(tensors, lambda f, *tensors: f(*tensors, count))


def bias_add(draw):
    layout = draw.choice("NCHW", "N...C", None)
    value = draw.floats(draw.batch(), *(draw.size() for _ in range(draw.size(2, 4, 3))))
    return Case([value, draw.floats(value.shape[1 if layout == "NCHW" else -1])], lambda f, *x: f(*x, layout))


def morphology(draw):
    images = draw.images(5, ties=True)
    filters = draw.floats(draw.size(1, 3, 3), draw.size(1, 3, 3), images.shape[-1], ties=True)
    strides, rates = ([1, draw.size(1, most, 1), draw.size(1, most, 1), 1] for most in (3, 2))
    padding = draw.choice("VALID", "SAME")
    return Case([images, filters], lambda f, *tensors: f(*tensors, strides, padding, "NHWC", rates))


def max_pool_with_argmax(draw):
    window = [draw.size(1, 3, 5), draw.size(1, 3, 5)], [draw.size(1, 3, 1), draw.size(1, 3, 1)]
    padding, with_batch = draw.choice("VALID", "SAME"), draw.choice(True, False)
    return Case([draw.images(3, ties=True)], lambda f, x: f(x, *window, padding, include_batch_in_index=with_batch))


def fake_quant(draw, per_channel=False):
    inputs = draw.images(ties=True)
    ranges = [draw.choice((0, 0), (-1, 1), (0.5, 2), (-2, -0.5), (-0.7, 1.1)) for _ in range(inputs.shape[-1])]
    low, high = tf.unstack(tf.constant(ranges if per_channel else ranges[0], tf.float32), axis=-1)
    options = {"num_bits": draw.choice(2, 5, 8), "narrow_range": draw.choice(True, False)}
    return Case([inputs, low, high], lambda f, *tensors: f(*tensors, **options))


def svd(draw):
    kind = draw.choice("full", "values", "thin")
    rows = draw.size(1, 2 if kind == "full" else 6, 1000)  # The op has no gradient for a taller full matrix.
    options = {"full_matrices": kind == "full", "compute_uv": kind != "values"}
    return Case([draw.floats(draw.batch(), rows, 1)], lambda f, x: f(x, **options))


NEAREST, CONTRAST = {"ResizeNearestNeighborGrad"}, {"AdjustContrastv2"}
DILATION = {"Dilation2DBackpropInput", "Dilation2DBackpropFilter"}
SEGMENTS = {"SegmentSum", "SegmentMean", "UnsortedSegmentSum"}
NUMBERS = [*FLOATS, tf.complex64]

ROWS = [
    Row("image.resize", resize, NEAREST, FLOATS),
    Row("compat.v1.image.resize_nearest_neighbor", resize_v1, NEAREST, FLOATS),
    Row("image.adjust_contrast", adjust_contrast, CONTRAST, [tf.float32, tf.float16], contrast_formula),
    Row("image.random_contrast", random_contrast, CONTRAST),
    Row("image.stateless_random_contrast", stateless_contrast, CONTRAST),
    Row("image.crop_and_resize", crop_and_resize, {"CropAndResizeGradImage", "CropAndResizeGradBoxes"}, FLOATS[:3]),
    Row(
        "compat.v1.nn.fused_batch_norm",
        fused_batch_norm,
        {"FusedBatchNormGradV3"},
        [tf.float32, *FLOATS[2:]],
        batch_norm_formula,
    ),
    Row("sparse.sparse_dense_matmul", sparse_matmul, {"SparseTensorDenseMatMul"}, NUMBERS),
    Row("math.bincount", bincount, {"Bincount", "DenseBincount"}, FLOATS[:2]),
    Row("math.segment_sum", segments, SEGMENTS, NUMBERS, substituted=False),
    Row("math.segment_mean", segments, SEGMENTS, NUMBERS, substituted=False),
    Row("math.unsorted_segment_sum", unsorted_segments, SEGMENTS, NUMBERS, substituted=False),
    Row("math.unsorted_segment_mean", unsorted_segments, SEGMENTS, FLOATS, substituted=False),
    Row("nn.bias_add", bias_add, {"BiasAddGrad"}, NUMBERS, substituted=False),
    Row("nn.dilation2d", morphology, DILATION, FLOATS),
    Row("nn.erosion2d", morphology, DILATION, FLOATS),
    Row("nn.max_pool_with_argmax", max_pool_with_argmax, {"MaxPoolGradWithArgmax"}, FLOATS),
    Row("quantization.fake_quant_with_min_max_vars", fake_quant, {"FakeQuantWithMinMaxVarsGradient"}),
    Row(
        "quantization.fake_quant_with_min_max_vars_per_channel",
        lambda draw: fake_quant(draw, per_channel=True),
        {"FakeQuantWithMinMaxVarsPerChannelGradient"},
    ),
    Row("linalg.svd", svd, {"Svd"}, FLOATS[:2]),
]


def is_float(tensor):
    return tensor.dtype.is_floating or tensor.dtype.is_complex


def weights_for(output):
    """An uneven gradient for the output, which every float type holds exactly."""
    phase = 1 - 2j if output.dtype.is_complex else 1
    if output.shape.is_fully_defined():
        weights = (np.arange(output.shape.num_elements()) * 7 % 11 - 4).reshape(output.shape) * phase
        return tf.constant(np.asarray(weights).astype(output.dtype.as_numpy_dtype))
    return tf.cast(tf.reshape(tf.range(tf.size(output)) * 7 % 11 - 4, tf.shape(output)), output.dtype) * phase


def evaluate(case, function, *tensors, persistent=False):
    """The outputs, then the gradients."""
    tensors = tensors or case.tensors
    floats = list(filter(is_float, tensors))
    with tf.GradientTape(persistent) as tape:
        tape.watch(floats)
        outputs = tf.nest.flatten(case.call(function, *tensors))
    targets = list(filter(is_float, outputs))
    return [*outputs, *(tape.gradient(targets, floats, list(map(weights_for, targets))) if floats else ())]


def assert_close(actual, expected, tolerance=2e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(as_array(ours), as_array(theirs), rtol=tolerance, atol=tolerance)


def as_array(tensor):
    return np.asarray(tf.convert_to_tensor(tensor), np.complex128 if tensor.dtype.is_complex else np.float64)


@contextlib.contextmanager
def recorded_ops():
    """The types of the ops that this thread runs or traces."""
    seen = set()

    def record(op_type, *args, **kwargs):
        seen.add(tf.compat.as_str(op_type))

    op_callbacks.add_op_callback(record)
    try:
        yield seen
    finally:
        op_callbacks.remove_op_callback(record)
