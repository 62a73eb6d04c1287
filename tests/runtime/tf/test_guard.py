import queue
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.config import is_op_determinism_enabled as is_on
from tensorflow.python.ops import stateful_random_ops

import d9m
from d9m._adapters.tf import streams


@pytest.fixture(autouse=True)
def unseeded(monkeypatch):
    tf.random.set_seed(None)
    monkeypatch.setattr(stateful_random_ops, "global_generator", None)


def draw():
    return [
        float(tf.random.normal([])),
        float(tf.random.get_global_generator().normal([])),
        float(keras.random.normal([])),
        float(keras.initializers.HeNormal()([1])[0]),
    ]


def test_the_mode_is_on_until_the_last_guard_ends():
    before = tf.GradientTape.gradient, type(tf.function(draw)).__call__
    with pytest.raises(KeyError), d9m.guard():
        with d9m.guard():
            assert is_on()
        assert is_on()
        raise KeyError
    assert not is_on()
    assert (tf.GradientTape.gradient, type(tf.function(draw)).__call__) == before


def test_every_stream_varies_until_it_is_seeded():
    seeded = d9m.guard(0)(draw)
    assert all(a != b for a, b in zip(draw(), draw(), strict=True))
    assert seeded() == seeded()
    assert all(a != b for a, b in zip(seeded(), d9m.guard(1)(draw)(), strict=True))


@pytest.mark.parametrize("used_first", [False, True])
def test_the_streams_go_on_as_if_a_seeded_guard_had_not_run(used_first):
    def outer(between):
        with d9m.guard(1):
            if used_first:
                draw()
            between()
            return draw()

    assert outer(d9m.guard(1)(draw)) == outer(d9m.guard(2)(draw)) == outer(lambda: None)


def test_unseeded_streams_end_unseeded():
    d9m.guard(0)(draw)()
    assert stateful_random_ops.global_generator is None
    assert tf.random.normal([]) != d9m.guard(0)(draw)()[0]


def test_a_function_traced_under_one_guard_is_reseeded_by_the_next():
    noise = tf.function(lambda: tf.random.get_global_generator().normal([]))
    first, second, other = (float(d9m.guard(seed)(noise)()) for seed in (0, 0, 1))
    assert first == second != other


def test_a_nested_guard_does_not_rewind_a_traced_random_op():
    noise = tf.function(lambda: tf.random.normal([]))
    with d9m.guard(0):
        assert len({float(d9m.guard()(noise)()) for _ in range(3)}) == 3


def test_keras_training_varies_until_it_is_guarded():
    x = np.linspace(0, 1, 32, dtype="float32").reshape(8, 4)

    def train():
        model = keras.Sequential([keras.layers.Dense(4), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(tf.data.Dataset.from_tensor_slices((x, x[:, 0])).shuffle(8).batch(4), verbose=0, shuffle=False)
        return b"".join(weights.tobytes() for weights in model.get_weights())

    assert train() != train()
    assert d9m.guard(0)(train)() == d9m.guard(0)(train)()


def clock():
    return tf.timestamp()


def unseeded_op():
    return tf.random.uniform([2])


def global_generator():
    return tf.random.get_global_generator().normal([])


def entropy():
    return tf.random.Generator.from_non_deterministic_state()


def raw_op():
    return tf.raw_ops.RandomUniform(shape=[2], dtype=tf.float32)


def needs_own_seed():
    return tf.nn.fractional_max_pool(tf.ones([1, 4, 4, 1]), [1, 1.5, 1.5, 1])


@pytest.mark.parametrize("how", [lambda function: function, tf.function], ids=["eager", "traced"])
@pytest.mark.parametrize(
    ("function", "problem", "remedy"),
    [
        (clock, "timestamp` reads the clock", "Python"),
        (unseeded_op, "`tf.random` has no seed", "d9m.guard(seed=0)"),
        (global_generator, "get_global_generator` has no seed", "d9m.guard(seed=0)"),
        (entropy, "from_non_deterministic_state` takes no seed", "from_seed"),
        (raw_op, "has no seed of its own", "seed"),
        (needs_own_seed, "fractional_max_pool` has no seed of its own", "seed"),
    ],
)
def test_a_refusal_names_the_op_the_line_and_the_remedy(how, function, problem, remedy):
    with pytest.raises(d9m.NondeterminismError) as caught, d9m.guard():
        how(function)()
    headline, place, advice = str(caught.value).split("\n\n")
    assert problem in headline
    line = function.__code__.co_firstlineno + 1
    assert f"test_guard.py:{line}, in {function.__name__}\n    return tf." in place
    assert remedy in advice.partition("help:")[2]
    assert isinstance(caught.value.__cause__, tf.errors.OpError | RuntimeError | ValueError)


@pytest.mark.parametrize(
    ("message", "op"),
    [
        (
            "HLO instruction select-and-scatter.7 does not have a deterministic implementation, but",
            "select-and-scatter",
        ),
        ("GPU Scatter ops for dtype variant do not yet have a deterministic implementation", "Scatter ops"),
    ],
)
def test_a_refusal_that_only_a_gpu_makes_and_no_table_knows_is_converted(message, op):
    with pytest.raises(d9m.NondeterminismError, match=f"^`{op}"), d9m.guard():
        raise tf.errors.UnimplementedError(None, None, message)


def test_a_kernel_cached_before_the_first_guard_is_still_refused(monkeypatch):
    monkeypatch.setattr(streams, "_is_stale", None)
    raw_op()
    with pytest.raises(d9m.NondeterminismError), d9m.guard():
        raw_op()


@pytest.mark.parametrize("clock", [tf.timestamp, tf.function(tf.timestamp)], ids=["eager", "traced"])
def test_a_tabled_op_that_ran_between_two_guards_is_refused(clock):
    d9m.guard()(tf.ones)(1)
    clock()
    with pytest.raises(d9m.NondeterminismError), d9m.guard():
        clock()


def test_a_refusal_in_fit_can_be_caught_inside_the_guard():
    class Clocked(keras.layers.Layer):
        def call(self, x):
            return x + tf.cast(tf.timestamp(), x.dtype)

    model = keras.Sequential([keras.layers.Dense(1), Clocked(name="clocked")])
    model.compile("sgd", "mse")
    with d9m.guard(0), pytest.raises(d9m.NondeterminismError, match=r"/clocked`\)\n    return x \+ tf.cast"):
        model.fit(np.ones((2, 1)), np.ones(2), verbose=0)


def test_an_xla_refusal_is_chained_through_keras():
    model = keras.Sequential([keras.layers.Conv2D(1, 1), keras.layers.MaxPooling2D()])
    model.compile("sgd", "mse", jit_compile=True)  # Before the guard, inside which Keras turns XLA off.
    with (
        pytest.raises(d9m.NondeterminismError, match=r"(?s)^`max_pool.*jit_compile") as caught,
        d9m.guard(0, substitute=False),
    ):
        model.fit(np.ones((1, 2, 2, 1)), np.ones((1, 1, 1, 1)), verbose=0)
    assert isinstance(caught.value.__cause__, tf.errors.UnimplementedError)


def test_a_refusal_in_a_gradient_can_be_caught_inside_the_guard():
    clocked = tf.custom_gradient(lambda x: (x * 1, lambda gradient: gradient * clock()))
    x = tf.Variable(1.0, dtype=tf.float64)
    with d9m.guard():
        with tf.GradientTape() as tape:
            y = clocked(x)
        with pytest.raises(d9m.NondeterminismError, match=", in clock\n"):
            tape.gradient(y, x)


def test_another_error_is_untouched():
    with pytest.raises(tf.errors.InvalidArgumentError), d9m.guard():
        tf.function(lambda x: tf.debugging.check_numerics(x, "nan"))(tf.constant(np.nan))


def test_a_guard_around_each_step_leaves_the_masks_varying():
    tf.random.set_seed(0)
    inner = tf.function(lambda: tf.nn.dropout(tf.ones(40), 0.5))
    step = tf.function(lambda: inner())

    def masks(*seeds):
        return [d9m.guard(seed)(step)().numpy().tobytes() for seed in seeds]

    assert len(set(masks(None, None, None, None))) == 4
    first = masks(0, 1, 2, 3)
    assert len(set(first)) == 4
    assert masks(0, 1, 2, 3) == first


def test_keras_is_seeded_in_a_thread_that_is_older_than_the_guard():
    asked, drawn = queue.Queue(), queue.Queue()

    def serve():
        while asked.get(timeout=60):
            drawn.put(float(keras.random.normal([])))

    def draws(seed):
        with d9m.guard(seed):
            asked.put(True), asked.put(True)
            return drawn.get(timeout=60), drawn.get(timeout=60), float(keras.random.normal([]))

    threading.Thread(target=serve).start()
    try:
        first, again, other = draws(0), draws(0), draws(1)
    finally:
        asked.put(False)
    assert first == again
    assert len({*first, *other}) == 6


@pytest.mark.skipif(
    not tf.test.is_built_with_cuda() or not tf.config.list_physical_devices("GPU"), reason="needs a GPU"
)
def test_a_gpu_kernel_is_refused():
    with pytest.raises(d9m.NondeterminismError, match="adjust_contrast"), d9m.guard(substitute=False):
        tf.image.adjust_contrast(tf.ones([1, 4, 4, 3]), 2.0)


def test_tensorflow_imported_after_enable_is_covered_and_its_devices_are_not_started(run):
    result = run(
        """
        import gc, sys
        gc.disable()  # This, and leaving out Keras's optional imports, only save time.
        sys.modules.update(dict.fromkeys(["jax", "matplotlib", "pandas", "scipy", "sklearn", "torch"]))
        import d9m.tf as ours
        import d9m.tf.compat.v1, d9m.tf.keras
        d9m.enable(3)
        assert "tensorflow" not in sys.modules and not hasattr(ours, "nothing")

        from d9m.tf import image
        from d9m.tf.keras import layers
        assert ours.image is image and ours.compat.v1.nn.fused_batch_norm and layers.Resizing

        import tensorflow as tf, keras, numpy as np
        with d9m.guard(4, mode="warn", substitute=False):
            pass
        tf.config.threading.set_intra_op_parallelism_threads(1)  # It raises once the devices have started.

        def draw():
            streams = tf.random, tf.random.get_global_generator(), keras.random
            return [np.random.rand(), *(float(stream.normal([])) for stream in streams)]

        first = draw()
        keras.utils.set_random_seed(3)
        tf.random.set_global_generator(tf.random.Generator.from_seed(3))
        assert draw() == first

        graph = tf.function(tf.math.bincount).get_concrete_function(tf.TensorSpec([3], tf.int32)).graph
        assert "UnsortedSegmentSum" in {op.type for op in graph.get_operations()}
        with tf.Graph().as_default(), d9m.guard(5):
            assert tf.compat.v1.get_seed(None)[0] == 5
        tf.random.Generator.from_non_deterministic_state()
        """,
        status=1,
    )
    assert "\n  train.py:31, in <module>\n" in result.stderr.partition("\nd9m.NondeterminismError: ")[2]
