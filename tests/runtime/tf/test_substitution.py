"""TensorFlow's own functions under a guard."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from runtime.tf.op_table import ROWS, Case, Draw, assert_close, evaluate, recorded_ops
from tensorflow.python.framework import ops

import d9m
from d9m._adapters.tf.hazards import HAZARDS

pytestmark = pytest.mark.usefixtures("plain_kernels")
SUBSTITUTED = [row for row in ROWS if row.substituted]


def replaceable():
    """Every registered gradient, and every function in a module of ops."""
    found = {name: entry["type"] for name, entry in ops._gradient_registry._registry.items()}
    modules = [module for name, module in sys.modules.items() if name.startswith("tensorflow.python.ops.")]
    for module in (*modules, tf.quantization):
        found |= {f"{module.__name__}.{name}": value for name, value in vars(module).items() if callable(value)}
    return found


def changed(before):
    now = replaceable()
    return {name.rpartition(".")[2] for name, value in before.items() if now[name] is not value}


def contrast_ops():
    with recorded_ops() as seen:
        tf.image.adjust_contrast(tf.ones([2, 2, 1]), 2.0)
    return seen


@pytest.mark.parametrize("row", SUBSTITUTED, ids=lambda row: row.path)
def test_the_original_runs_our_kernel(row):
    cases = [row.draw(Draw(seed)) for seed in range(2)]
    with recorded_ops() as native_ops:
        expected = [evaluate(case, row.original) for case in cases]
    traced = tf.function(lambda *x: evaluate(cases[0], row.original, *x), autograph=False)
    with d9m.guard(0), recorded_ops() as our_ops:
        actual = [evaluate(case, row.original) for case in cases]
        actual += [traced(*cases[0].tensors), evaluate(cases[0], row.ours)]
    assert native_ops & row.kernels
    assert not our_ops & row.kernels
    for ours, theirs in zip(actual, [*expected, expected[0], expected[0]], strict=True):
        assert_close(ours, theirs)


def test_only_the_ops_concerned_change_and_all_come_back():
    before = replaceable()
    watched = {getattr(tf.raw_ops, hazard.op).__name__ for hazard in HAZARDS if hazard.watched}
    assert watched >= {"adjust_contrastv2", "bincount", "dense_bincount", "sparse_tensor_dense_mat_mul", "svd"}
    with pytest.raises(KeyError), d9m.guard():
        with d9m.guard(mode="warn", substitute=False):
            d9m.tf.image.adjust_contrast(tf.ones([2, 2, 1]), 2.0)
        assert changed(before) == {
            *watched,
            *("CropAndResize", "Dilation2D", "MaxPool", "MaxPool3D", "MaxPoolWithArgmax", "ResizeNearestNeighbor"),
            *("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel"),
            *("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"),
            "_create_op",  # It copies the ops that are vectorised.
        }
        raise KeyError
    assert not changed(before)


def test_an_equivalent_leaves_nothing_behind_even_when_it_raises():
    before = replaceable()
    with pytest.raises(tf.errors.InvalidArgumentError):
        d9m.tf.math.unsorted_segment_mean([1.0], [0, 0], 1)
    assert not changed(before)


def test_substitution_can_be_declined():
    with d9m.guard(substitute=False):
        assert "AdjustContrastv2" in contrast_ops()


def test_a_guard_reaches_other_threads_and_an_equivalent_does_not():
    class Factor:
        def __array__(self, *args, **kwargs):
            seen.update(pool.submit(contrast_ops).result())
            return np.array(2, "float32")

    seen = set()
    with ThreadPoolExecutor(1) as pool:
        d9m.tf.image.adjust_contrast(tf.ones([2, 2, 1]), Factor())
        assert "AdjustContrastv2" in seen
        with d9m.guard():
            assert "AdjustContrastv2" not in pool.submit(contrast_ops).result()


def test_training_mode_batch_norm_and_pooling_outside_xla_keep_their_kernels():
    def call(_, x):
        return tf.nn.max_pool2d(tf.compat.v1.nn.fused_batch_norm(x, [1.0], [0.0])[0], 2, 2, "SAME")

    with d9m.guard(), recorded_ops() as seen:
        evaluate(Case([Draw(0).floats(2, 4, 4, 1)], call), None)
    assert {"FusedBatchNormGradV3", "MaxPoolGrad"} <= seen


def test_a_model_saved_without_d9m_gets_our_gradient(tmp_path):
    module = tf.Module()
    module.grow = tf.function(lambda x: tf.image.resize(x, [5, 7], "nearest"), [tf.TensorSpec([None, None, None, 1])])
    tf.saved_model.save(module, str(tmp_path))
    case = Case([Draw(0).floats(2, 3, 4, 1)], lambda f, x: f(x))
    with recorded_ops() as native_ops:
        expected = evaluate(case, tf.saved_model.load(str(tmp_path)).grow)
    with d9m.guard(), recorded_ops() as our_ops:
        assert_close(evaluate(case, tf.saved_model.load(str(tmp_path)).grow), expected)
    assert "ResizeNearestNeighborGrad" in native_ops - our_ops


def test_ragged_tensors_are_built_without_the_bincount_kernel():
    with d9m.guard(), recorded_ops() as seen:
        assert tf.RaggedTensor.from_value_rowids([5, 6, 7], [0, 0, 2]).to_list() == [[5, 6], [], [7]]
    assert not seen & {"Bincount", "DenseBincount"}


def compiled(case):
    specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in case.tensors]
    return tf.function(lambda *x: evaluate(case, None, *x), specs, autograph=False, jit_compile=True)(*case.tensors)


def test_xla_refuses_the_max_pool_gradient_without_substitution():
    case = Case([tf.ones([1, 4, 4, 1])], lambda _, x: tf.nn.max_pool2d(x, 2, 2, "VALID"))
    with pytest.raises(d9m.NondeterminismError, match="max_pool"), d9m.guard(substitute=False):
        compiled(case)


@pytest.mark.parametrize(
    ("shape", "window", "strides", "padding"),
    [
        ([2, 7, 6, 2], 2, 2, "VALID"),
        ([2, 7, 6, 2], [2, 4], [3, 1], "SAME"),
        ([1, 4, 5, 4, 2], 2, [1, 2, 2], "SAME"),
    ],
)
def test_max_pool_has_a_gradient_under_xla(shape, window, strides, padding):
    images, layout = Draw(0).floats(*shape), "NDHWC"
    if len(shape) < 5:  # The CPU's 3-D kernel gives the gradient to each of equal values, unlike the others.
        images, layout = tf.round(images), None
    case = Case([images], lambda _, x: tf.nn.max_pool(x, window, strides, padding, layout))
    expected = evaluate(case, None)
    with d9m.guard():
        assert_close(compiled(case), expected)


def test_max_pool_has_a_gradient_from_outside_a_compiled_function():
    def pool(x):
        return tf.nn.max_pool2d(x, 3, 2, "SAME")

    case = Case([Draw(0).floats(2, 5, 6, 2)], lambda f, x: f(x))
    with d9m.guard():
        assert_close(evaluate(case, tf.function(pool, jit_compile=True)), evaluate(case, pool))


def test_a_weighted_count_on_the_cpu_repeats():
    draw = Draw(0)
    values, weights = draw.integers(0, 4, 500_000), draw.floats(500_000)
    with d9m.guard(), tf.device("/CPU:0"):
        assert len({tf.math.bincount(values, weights).numpy().tobytes() for _ in range(10)}) == 1
