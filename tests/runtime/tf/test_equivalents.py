"""Each equivalent against its original."""

import inspect
import itertools
import pickle
import re

import numpy as np
import pytest
import tensorflow as tf
from runtime.tf.op_table import ROWS, Case, Draw, as_array, assert_close, evaluate, is_float, recorded_ops, weights_for

import d9m

ROUNDING = {tf.float16: 2**-11, tf.bfloat16: 2**-8, tf.float32: 2**-24, tf.complex64: 2**-24, tf.float64: 2**-53}

pytestmark = pytest.mark.usefixtures("plain_kernels")
every_op = pytest.mark.parametrize("row", ROWS, ids=lambda row: row.path)

# Tracing is slow, so those tests leave out the functions that only wrap another row's kernel.
KERNEL_ROWS = [row for row in ROWS if not re.search("random|erosion|unsorted_segment_mean|per_channel", row.path)]
every_kernel = pytest.mark.parametrize("row", KERNEL_ROWS, ids=lambda row: row.path)


def row_for(path):
    return next(row for row in ROWS if row.path == path)


def test_the_table_has_every_equivalent():
    paths = ["image", "linalg", "math", "nn", "quantization", "sparse", "compat.v1.image", "compat.v1.nn"]
    modules = {path: __import__(f"d9m.tf.{path}", fromlist=["__all__"]) for path in paths}
    assert {f"{path}.{name}" for path in paths for name in modules[path].__all__} == {row.path for row in ROWS}


@every_op
def test_signature_and_pickling(row):
    assert pickle.loads(pickle.dumps(row.ours)) is row.ours
    assert inspect.signature(row.ours) == inspect.signature(row.original)


@every_op
def test_values_and_gradients(row):
    for seed in range(8):
        case = row.draw(Draw(seed))
        with recorded_ops() as native_ops:
            expected = evaluate(case, row.original)
        with recorded_ops() as our_ops:
            actual = evaluate(case, row.ours)
        assert_close(actual, expected)
        assert not our_ops & row.kernels
        assert native_ops & row.kernels or expected[0].shape == case.tensors[0].shape  # A resize may have no work.


@pytest.mark.parametrize("row", [row for row in ROWS if len(row.dtypes) > 1], ids=lambda row: row.path)
def test_error_against_float64_is_at_most_twice_the_originals(row):
    for dtype, seed in itertools.product(row.dtypes, range(2)):
        case = row.draw(Draw(seed, dtype))
        wide = [
            tf.cast(x, tf.complex128 if dtype.is_complex else tf.float64) if is_float(x) else x for x in case.tensors
        ]
        if "crop" in row.path:
            wide[1] = case.tensors[1]  # Boxes are float32 only.
        exact = evaluate(case, row.in_float64 or row.original, *wide)
        only_in_xla = "contrast" in row.path and dtype == tf.float16  # On the CPU.
        original = tf.function(row.original, jit_compile=True) if only_in_xla else row.original
        for ours, theirs, right in zip(evaluate(case, row.ours), evaluate(case, original), exact, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            error, native_error = (np.linalg.norm(as_array(x) - as_array(right)) for x in (ours, theirs))
            # The original can be exact by luck, or be the reference itself, so a few roundings are always allowed.
            floor = 4 * ROUNDING.get(ours.dtype, 0) * np.linalg.norm(as_array(right))
            assert error <= max(2 * native_error, floor), (dtype, seed)


@every_op
@pytest.mark.parametrize("kind", ["empty", "special"])
def test_empty_inputs_infinity_and_nan(row, kind):
    for seed in range(2):
        case = row.draw(Draw(seed, **{kind: True}))
        try:
            expected = evaluate(case, row.original)
        except tf.errors.InvalidArgumentError:
            with pytest.raises(tf.errors.InvalidArgumentError):
                evaluate(case, row.ours)
        else:
            assert_close(evaluate(case, row.ours), expected)


@every_kernel
def test_traced_with_unknown_sizes(row):
    case = row.draw(Draw(1))
    specs = [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in case.tensors]

    traced = tf.function(lambda *x: evaluate(case, row.ours, *x), input_signature=specs, autograph=False)
    with recorded_ops() as ops:
        actual = traced(*case.tensors)
    assert not ops & row.kernels or "svd" in row.path  # It keeps the op in a branch, for wider matrices.
    assert_close(actual, evaluate(case, row.original))


def concrete(case, function):
    return tf.function(lambda *x: case.call(function, *x), autograph=False).get_concrete_function(*case.tensors)


@every_kernel
def test_a_trace_has_the_originals_static_shapes_and_a_gradient_from_outside(row):
    case = row.draw(Draw(0))
    ours = concrete(case, row.ours)
    for mine, native in zip(ours.outputs, concrete(case, row.original).outputs, strict=True):
        assert mine.shape.is_subtype_of(native.shape)
    with recorded_ops() as ops:
        # A persistent tape also asks for the gradients of what the backward pass reads.
        actual = evaluate(Case(case.tensors, lambda f, *x: f(*x)), ours, persistent=True)
    assert not ops & row.kernels
    assert_close(actual, evaluate(case, row.original))


@pytest.mark.parametrize(
    "row", [row for row in ROWS if not re.search("quant|bincount", row.path)], ids=lambda row: row.path
)
def test_second_derivatives(row):
    """Against differences of the original's gradient, which itself often has no gradient.

    `bincount` has no gradient, and that of fake quantization is not the derivative of its values.
    """
    dtype = tf.float64 if tf.float64 in row.dtypes else tf.float32
    case = row.draw(Draw(3, dtype))
    index = next(index for index, tensor in enumerate(case.tensors) if is_float(tensor))
    noise, direction = (Draw(seed, dtype).floats(*case.tensors[index].shape) for seed in (8, 9))
    start = case.tensors[index] + noise / 8  # No ties, at which a maximum has no derivative.

    def gradient(function, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = case.call(function, *case.tensors[:index], x, *case.tensors[index + 1 :])
            squares = [output * output for output in tf.nest.flatten(outputs) if is_float(output)]
        return tape.gradient(squares, x, list(map(weights_for, squares)))

    with recorded_ops() as ops, tf.GradientTape() as tape:
        tape.watch(start)
        slope = tf.reduce_sum(gradient(row.ours, start) * direction)
        actual = tape.gradient(slope, start)
    step = 1e-5 if re.search("dilation|erosion|pool|svd", row.path) else 1.0  # The rest are linear.
    ahead, behind = (gradient(row.original, start + sign * step * direction) for sign in (1, -1))
    assert not ops & row.kernels
    assert_close([actual], [(ahead - behind) / (2 * step)], 1e-3)


@pytest.mark.parametrize("path", ["math.segment_sum", "nn.bias_add", "sparse.sparse_dense_matmul"])
def test_forward_mode(path):
    case = row_for(path).draw(Draw(0))
    start = next(filter(is_float, case.tensors))

    def derivative(function):
        with tf.autodiff.ForwardAccumulator(start, start * start) as accumulator:
            return accumulator.jvp(case.call(function, *case.tensors))

    assert_close([derivative(row_for(path).ours)], [tf.convert_to_tensor(derivative(row_for(path).original))])


def test_a_saved_model_keeps_the_deterministic_gradients(tmp_path):
    cases = {row.path: row.draw(Draw(2)) for row in KERNEL_ROWS}
    module = tf.Module()
    module.functions = {path: concrete(case, row_for(path).ours) for path, case in cases.items()}
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    for path, case in cases.items():
        with recorded_ops() as ops:
            actual = evaluate(Case(case.tensors, lambda f, *x: f(*x)), loaded.functions[path])
        assert not ops & row_for(path).kernels
        assert_close(actual, evaluate(case, row_for(path).original))


IMAGE, VECTOR = np.ones((1, 4, 4, 2), "float32"), np.ones(3, "float32")


def sparse(row=0, column=0):
    return tf.SparseTensor([[row, column]], [1.0], [2, 3])


@pytest.mark.parametrize(
    ("path", "call"),
    [
        ("image.resize", lambda f: f(VECTOR, [2, 2], "nearest")),
        ("image.resize", lambda f: f(IMAGE, [0, 2], "nearest")),
        ("image.resize", lambda f: f(IMAGE, [2, 2], "nearest", unknown=1)),
        ("image.adjust_contrast", lambda f: f(VECTOR, 2.0)),
        ("image.adjust_contrast", lambda f: f(IMAGE, [2.0, 3.0])),
        ("image.crop_and_resize", lambda f: f(IMAGE, [[0, 0, 1, 1]], [1], [2, 2])),
        ("image.crop_and_resize", lambda f: f(IMAGE, [[0, 0, 1, 1]], [0], [2, 2], "bicubic")),
        ("sparse.sparse_dense_matmul", lambda f: f(sparse(), tf.ones([4, 2]))),
        ("sparse.sparse_dense_matmul", lambda f: f(sparse(), VECTOR)),
        ("sparse.sparse_dense_matmul", lambda f: f(sparse(), tf.ones([3, 2], tf.float64))),
        ("sparse.sparse_dense_matmul", lambda f: f(sparse(row=-1), tf.ones([3, 2]))),
        ("sparse.sparse_dense_matmul", lambda f: f(sparse(row=2), tf.ones([3, 2]))),
        ("sparse.sparse_dense_matmul", lambda f: f(sparse(column=3), tf.ones([3, 2]))),
        ("math.bincount", lambda f: f([1, -1])),
        ("math.bincount", lambda f: f([1, 2], VECTOR)),
        ("math.bincount", lambda f: f([[[1]]], axis=-1)),
        ("math.segment_sum", lambda f: f(VECTOR, [1, 0, 1])),
        ("math.segment_sum", lambda f: f(VECTOR, [-1, 0, 1])),
        ("math.segment_mean", lambda f: f(VECTOR, [0, 1])),
        ("math.unsorted_segment_sum", lambda f: f(VECTOR, [0, 1, 2], 2)),
        ("math.unsorted_segment_sum", lambda f: f(VECTOR, [0, 1], 2)),
        ("math.unsorted_segment_sum", lambda f: f(VECTOR, [0, 1, 1], -1)),
        ("nn.bias_add", lambda f: f(IMAGE, VECTOR)),
        ("nn.dilation2d", lambda f: f(IMAGE, tf.ones([2, 2, 3]), [1] * 4, "SAME", "NHWC", [1] * 4)),
        ("nn.max_pool_with_argmax", lambda f: f(IMAGE, 2, 2, "FULL")),
        ("quantization.fake_quant_with_min_max_vars", lambda f: f(VECTOR, 0, 1, num_bits=1)),
        ("quantization.fake_quant_with_min_max_vars", lambda f: f(VECTOR, 0)),
        ("quantization.fake_quant_with_min_max_vars_per_channel", lambda f: f(IMAGE, VECTOR, VECTOR)),
        ("linalg.svd", lambda f: f(VECTOR)),
    ],
)
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "traced"])
def test_bad_arguments_raise_the_originals_error(path, call, traced):
    def error_of(function):
        with pytest.raises((TypeError, ValueError, tf.errors.OpError)) as caught, tf.device("/CPU:0"):
            tf.function(lambda: call(function), autograph=False)() if traced else call(function)
        return caught.type

    assert error_of(row_for(path).ours) is error_of(row_for(path).original)


RAGGED = [[1, 2], [], [2, 3, 3]]


@pytest.mark.parametrize(
    ("path", "call"),
    [
        ("image.resize", lambda f: f(np.arange(8, dtype="uint8").reshape(2, 2, 2), [3, 5], "nearest")),
        ("image.resize", lambda f: f(IMAGE, [3, 5], "bicubic")),
        ("image.resize", lambda f: f(tf.RaggedTensor.from_tensor(IMAGE, ragged_rank=2), [3, 5], "nearest")),
        ("image.adjust_contrast", lambda f: f(np.arange(8, dtype="uint8").reshape(2, 2, 2), 2)),
        ("math.bincount", lambda f: f(tf.ragged.constant(RAGGED))),
        ("math.bincount", lambda f: f(3)),
        ("math.segment_mean", lambda f: f([1, 2, 4], [0, 0, 2])),
        ("math.unsorted_segment_sum", lambda f: f(tf.ragged.constant(RAGGED, tf.float32), [0, 1, 0], 2).to_tensor()),
        ("math.unsorted_segment_sum", lambda f: f(data=VECTOR, segment_ids=1, num_segments=tf.constant(2, tf.int64))),
        ("nn.bias_add", lambda f: f(tf.Variable(IMAGE, dtype=tf.float32), [1, 2])),
        ("compat.v1.nn.fused_batch_norm", lambda f: f(IMAGE, [1.0, 2.0], [3.0, 4.0])),
        ("linalg.svd", lambda f: f(np.arange(6.0).reshape(3, 2))),
        ("linalg.svd", lambda f: f([[3.0], [-1.0], [2.0], [5.0]], full_matrices=True)),
        ("linalg.svd", lambda f: f([[-3e30], [4e30]])),
        ("linalg.svd", lambda f: f(tf.zeros([3, 1]), full_matrices=True)),
        ("linalg.svd", lambda f: f(tf.zeros([2, 0, 1]), full_matrices=True)),
    ],
)
def test_other_kinds_of_argument(path, call):
    assert_close(*(tf.nest.flatten(call(function)) for function in (row_for(path).ours, row_for(path).original)))


def test_a_crop_sends_no_gradient_where_rounding_put_its_last_sample_outside():
    def call(function, image):
        return function(image, [[0, 0, 1, 1]], [0], [14, 23])

    cases = (Case([tf.ones([1, side, side, 1])], call) for side in range(2, 60))
    case = next(case for case in cases if np.min(call(tf.image.crop_and_resize, *case.tensors)) == 0)
    assert_close(evaluate(case, d9m.tf.image.crop_and_resize), evaluate(case, tf.image.crop_and_resize))


def test_autograph_and_xla_take_an_equivalent():
    def pooled(function, x):
        return function(x, [0, 1, 0], 2) if x[0] > 0 else tf.zeros(2)

    for jit_compile in (False, True):
        result = tf.function(pooled, jit_compile=jit_compile)(d9m.tf.math.unsorted_segment_sum, tf.ones(3))
        assert result.numpy().tolist() == [2, 1]


def test_a_negative_value_is_not_counted_in_another_row_under_xla():
    @tf.function(jit_compile=True)
    def count(values):
        return d9m.tf.math.bincount(values, minlength=3, maxlength=3, axis=-1)

    assert count(tf.constant([[0, 1], [-1, 1]])).numpy().tolist() == [[1, 1, 0], [0, 1, 0]]


def test_a_sparse_product_keeps_a_partly_known_shape():
    def multiply(columns):
        matrix = tf.SparseTensor([[0, 0]], [1.0], tf.stack([tf.constant(3, tf.int64), columns]))
        return d9m.tf.sparse.sparse_dense_matmul(matrix, tf.ones([4, 2]))

    assert tf.function(multiply).get_concrete_function(tf.TensorSpec([], tf.int64)).output_shapes == [3, 2]
