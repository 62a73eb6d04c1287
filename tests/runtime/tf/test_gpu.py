"""What only a GPU can show: that the original varies or raises, and that the equivalent repeats."""

import contextlib

import pytest
import tensorflow as tf
from runtime.tf.op_table import ROWS, Draw, assert_close, evaluate

import d9m

pytestmark = pytest.mark.skipif(
    not tf.test.is_built_with_cuda() or not tf.config.list_physical_devices("GPU"), reason="needs a GPU"
)


def rows(condition):
    return pytest.mark.parametrize("row", list(filter(condition, ROWS)), ids=lambda row: row.path)


def distinct_results(row, function):
    case = row.draw(Draw(0, large=True))
    return len({b"".join(x.numpy().tobytes() for x in evaluate(case, function)) for _ in range(20)})


@rows(lambda row: row.substituted)
def test_the_original_raises(row):
    with pytest.raises(d9m.NondeterminismError), d9m.guard(0, substitute=False):
        evaluate(row.draw(Draw(0, large=True)), row.original)


@rows(lambda row: row.substituted)
def test_the_substituted_original_repeats(row):
    with d9m.guard(0):
        assert distinct_results(row, row.original) == 1


@rows(lambda row: row.path in ("math.segment_sum", "math.unsorted_segment_sum", "math.unsorted_segment_mean"))
def test_the_original_varies_with_the_mode_off(row):
    assert distinct_results(row, row.original) > 1


@rows(lambda row: True)
def test_the_equivalent_repeats(row):
    with d9m.guard(0, substitute=False) if row.substituted else contextlib.nullcontext():
        assert distinct_results(row, row.ours) == 1


@rows(lambda row: True)
def test_the_equivalent_stays_on_the_gpu_and_matches_the_original(row):
    case = row.draw(Draw(0, large=True))
    with d9m.guard(0, substitute=False):
        actual = evaluate(case, row.ours)
    assert all("GPU" in tensor.backing_device for tensor in actual)
    assert_close(actual, evaluate(case, row.original), 1e-2)  # Sums of thousands of terms, in another order.
