"""What the guard raises for, warns of and lets through, eagerly, in graphs and in `fit`."""

import inspect
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from runtime.tf.op_table import ROWS, Draw, assert_close, evaluate
from tensorflow.python.framework.config import disable_op_determinism, is_op_determinism_enabled

import d9m
from d9m._adapters.tf import hazards
from d9m._core import tables

keras = tf.keras
IMAGES = Draw(0).floats(2, 6, 6, 2)
COUNTED, WEIGHTS = tf.range(500_000) % 4, Draw(0).floats(500_000)
HAS_GPU = bool(tf.config.list_physical_devices("GPU"))
RATIO = [1, 1.4, 1.4, 1]

cpu_only = pytest.mark.skipif(HAS_GPU, reason="a GPU refuses this with no preview")
pytestmark = pytest.mark.filterwarnings("error::d9m.NondeterminismWarning")


def traced(function, **options):
    return tf.function(function, autograph=False, **options)


either_way = pytest.mark.parametrize("how", [lambda function: function, traced], ids=["eager", "traced"])


def preview(**options):
    return d9m.guard(0, preview=True, substitute=False, **options)


def refused(pattern):
    return pytest.raises(d9m.NondeterminismError, match=f"(?s){pattern}")


def line_of(function, offset=1):
    return f"test_checks.py:{function.__code__.co_firstlineno + offset}, in {function.__name__}"


def enlarge(x):
    return tf.image.resize(x, [7, 9], "nearest")


def contrast(x):
    return tf.image.adjust_contrast(x, 2.0)


def slope(function, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x) ** 2
    return tape.gradient(y, x)


def fit(*layers, x=IMAGES, **options):
    model = keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype), *layers], name="net")
    model.compile("sgd", lambda _, y: tf.reduce_mean(y**2), **options)
    model.fit(x.numpy(), np.ones(len(x)), verbose=0)
    return model


# --- The hazards and the tables ---


def test_each_refusal_in_the_tables_is_foretold_and_each_foretold_one_is_in_the_tables():
    rows = [row for row in tables.rows("tensorflow") if "refusal" in row]
    raised_by_python, mended_by_2_8 = {"fractional_max_pool", "sample_distorted_bounding_box"}, {"segment sum"}
    foretold = {hazards.offence_of(hazard).op for hazard in hazards.HAZARDS if hazard.refusal}
    assert foretold == {row["op"] for row in rows} - raised_by_python - mended_by_2_8


# --- Preview ---


@either_way
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.path)
def test_preview_raises_for_the_originals_that_a_gpu_refuses(row, how):
    case = row.draw(Draw(1))
    original = how(lambda *x: evaluate(case, row.original, *x))
    with preview():
        if row.substituted:
            with refused("has no deterministic .* on the GPU.*op_table.py"):
                original(*case.tensors)
        else:
            assert original(*case.tensors)


@pytest.mark.parametrize("row", [row for row in ROWS if row.substituted], ids=lambda row: row.path)
def test_preview_passes_the_equivalents_and_the_substitutes(row):
    case = row.draw(Draw(1))
    with preview():
        ours = evaluate(case, row.ours)
    with d9m.guard(0, preview=True):
        assert_close(evaluate(case, row.original), ours)


def on_cpu(function):
    def pinned(x):
        with tf.device("/CPU:0"):
            return function(x)

    return pinned


@either_way
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(enlarge, id="no gradient is taken"),
        pytest.param(on_cpu(contrast), id="pinned"),
        pytest.param(on_cpu(lambda x: traced(contrast)(x)), id="its caller is pinned"),
        pytest.param(on_cpu(lambda x: slope(enlarge, x)), id="the gradient is pinned"),
        pytest.param(lambda x: contrast(x[:0]), id="empty"),
        pytest.param(
            lambda x: tf.math.bincount(tf.cast(x**2, tf.int32), dtype=tf.int64), id="no GPU kernel for the type"
        ),
        pytest.param(lambda x: tf.linalg.svd(x, compute_uv=False), id="two columns"),
        pytest.param(
            lambda x: slope(lambda x: tf.compat.v1.nn.fused_batch_norm(x, [1.0, 1], [0.0, 0])[0], x), id="training"
        ),
        pytest.param(lambda x: slope(lambda x: tf.nn.max_pool2d(x, 3, 1, "SAME"), x), id="pooling outside XLA"),
        pytest.param(lambda x: tf.nn.softmax_cross_entropy_with_logits(x, x), id="the function avoids the op"),
        pytest.param(lambda x: tf.nn.dropout(x, 0.5), id="a draw outside XLA"),
        pytest.param(lambda x: tf.nn.fractional_avg_pool(x, RATIO, seed=1)[0], id="seeded"),
        pytest.param(lambda x: tf.data.Dataset.from_tensors(x).map(contrast).get_single_element(), id="pipeline"),
    ],
)
def test_preview_passes_what_a_gpu_runs(function, how):
    with preview():
        assert tf.is_tensor(how(function)(IMAGES))


def test_preview_passes_ops_that_a_graph_never_runs_or_compiles_with_xla():
    both = traced(lambda x: (contrast(x), x + 1))
    with preview():
        traced(contrast).get_concrete_function(IMAGES)
        traced(lambda x: (contrast(x), x)[1])(IMAGES)
        traced(lambda x: both(x)[1])(IMAGES)
        traced(lambda x: both(x)[0], jit_compile=True)(IMAGES)
        with refused("adjust_contrast"):
            traced(lambda x: both(x)[0])(IMAGES)


@either_way
@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: tf.raw_ops.AdjustContrastv2(images=x, contrast_factor=2.0), "adjust_contrast"),
        (lambda x: tf.raw_ops.Svd(input=x[..., :1]), "svd"),
        (lambda x: tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=x[0, 0], labels=x[0, 0]), "softmax_cross"),
        (lambda x: tf.raw_ops.SparseSoftmaxCrossEntropyWithLogits(features=x[0, 0], labels=[0] * 6), "softmax_cross"),
        (lambda x: tf.raw_ops.DebugNumericSummaryV2(input=x, tensor_debug_mode=3), "DebugNumericSummaryV2"),
    ],
)
def test_preview_raises_for_what_no_substitute_reaches(function, op, how):
    with refused(f"^`{op}.*tf.raw_ops"), d9m.guard(preview=True):
        how(function)(IMAGES)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.cond(x[0, 0, 0, 0] > 0, lambda: contrast(x), lambda: x),
        lambda x: tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, contrast(x)), (0, x)),
        lambda x: tf.switch_case(tf.size(x[x > 9]), [lambda: contrast(x), lambda: x]),
    ],
    ids=["cond", "while", "case"],
)
def test_preview_reads_control_flow(function):
    with refused(line_of(contrast)), preview():
        traced(function)(IMAGES)


def test_preview_reads_a_function_traced_earlier_and_a_saved_model(tmp_path):
    module = tf.Module()
    module.function = traced(lambda x: traced(contrast)(x), input_signature=[tf.TensorSpec.from_tensor(IMAGES)])
    module.function(IMAGES)
    tf.saved_model.save(module, str(tmp_path))
    with d9m.guard(preview=True):
        with refused(line_of(contrast)) as caught:
            module.function(IMAGES)
        assert "allow" not in str(caught.value)
        with refused("^`adjust_contrast`.*tf.saved_model.load"):
            tf.saved_model.load(str(tmp_path)).function(IMAGES)
    with refused("Neither `allow` nor"), d9m.guard(preview=True, allow=["adjust_contrast"]):
        module.function(IMAGES)


def test_preview_reads_what_a_session_runs():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session, d9m.guard(preview=True):
        variable = tf.compat.v1.Variable([1.0, 2.0], use_resource=False)
        update = tf.compat.v1.scatter_add(variable, [0, 0], [1.0, 1.0])
        session.run(variable.initializer)
        with refused(r"^`scatter_update`.*scatter_add\(variable"):
            session.run(update)
        assert session.run(variable).tolist() == [1, 2]


def test_ordinary_models_train_under_preview():
    layers = keras.layers
    with preview():
        vision = fit(
            *(layers.RandomFlip(), layers.Resizing(8, 8, interpolation="nearest"), layers.SeparableConv2D(2, 3)),
            *(layers.BatchNormalization(), layers.MaxPooling2D(), layers.UpSampling2D(interpolation="bilinear")),
            *(layers.Dropout(0.5), layers.GlobalAveragePooling2D(), layers.Dense(1)),
        )
        text = fit(layers.Embedding(4, 2), layers.GRU(2), layers.LayerNormalization(), x=tf.constant([[1, 2], [3, 3]]))
    assert int(vision.optimizer.iterations) == int(text.optimizer.iterations) == 1


@cpu_only
def test_without_preview_the_cpu_runs_it():
    with d9m.guard(substitute=False):
        assert_close([slope(enlarge, contrast(IMAGES))], [traced(lambda x: slope(enlarge, contrast(x)))(IMAGES)])


# --- Where a gradient came from ---


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda x: slope(enlarge, x),
        lambda x: slope(enlarge, tf.Variable(x)),
        lambda x: tf.function(slope)(enlarge, x),
        lambda x: slope(tf.function(enlarge), x),
        lambda x: traced(lambda x: tf.gradients(enlarge(x), x))(x),
    ],
    ids=["eager", "variable", "autograph", "tape outside", "tf.gradients"],
)
def test_a_gradients_error_names_the_forward_line(differentiate):
    with refused(rf"backward pass on the GPU\n\n  \S*{line_of(enlarge)}\n    return tf.image.resize"), preview():
        differentiate(IMAGES)


def test_a_gradients_error_tells_two_uses_of_one_tensor_apart():
    variable = tf.Variable(IMAGES)
    with preview(), tf.GradientTape(persistent=True) as tape:
        x = variable * 1
        first = tf.raw_ops.ResizeNearestNeighbor(images=x, size=[3, 3])
        second = tf.raw_ops.ResizeNearestNeighbor(images=x, size=[4, 4])
        third = tf.raw_ops.ResizeNearestNeighbor(images=variable, size=[4, 4])
    for name, result in {"first": first, "second": second, "third": third}.items():
        with refused(rf"\n    {name} = .*\(backward pass\)\n    tape.gradient"), preview():
            tape.gradient(result, variable)


class Grow(keras.layers.Layer):
    def call(self, x):
        return tf.image.resize(x, [7, 9], "nearest")


@pytest.mark.parametrize("eagerly", [False, True])
def test_in_fit_it_names_the_layer_too(eagerly):
    with refused(rf"{line_of(Grow.call)} \(module `net/block/grow`\)"), preview():
        fit(keras.layers.Dense(1), keras.Sequential([Grow(name="grow")], name="block"), run_eagerly=eagerly)


def pool(x):
    return tf.nn.max_pool2d(x, [2, 1], 1, "SAME")


def test_tensorflows_own_refusal_gets_the_forward_line():
    with refused(rf"^`max_pool.*{line_of(pool)}.*allow=") as caught, d9m.guard(substitute=False):
        traced(lambda x: slope(pool, x), jit_compile=True)(IMAGES)
    assert isinstance(caught.value.__cause__, tf.errors.UnimplementedError)


# --- Ops that vary with no error ---


def noise(x):
    return x + tf.random.normal(tf.shape(x), seed=1)


def regions(x):
    return tf.nn.fractional_avg_pool(tf.tile(x, [1, 9, 9, 1]), RATIO)[0]


def count(_):
    return tf.math.bincount(COUNTED, WEIGHTS)


@pytest.mark.parametrize(
    ("function", "how", "name"),
    [
        (noise, lambda f: tf.function(f, jit_compile=True), "RandomStandardNormal"),
        (regions, lambda f: f, "fractional_avg_pool"),
        (regions, traced, "fractional_avg_pool"),
        (regions, lambda f: lambda x: next(iter(tf.data.Dataset.from_tensors(x).map(f))), "fractional_avg_pool"),
    ],
    ids=["XLA draw", "eager", "traced", "pipeline"],
)
def test_a_silent_op_varies_if_it_is_allowed_and_otherwise_raises(function, how, name):
    def result(**options):
        with d9m.guard(0, **options):
            return how(lambda x: function(x))(IMAGES).numpy().tobytes()

    assert result(allow=[name]) != result(allow=[name])
    with refused(rf'^`{name}`.*{line_of(function)}.*allow=\["{name}"\]'):
        result()


@either_way
def test_a_long_weighted_count_on_the_cpu_raises_and_a_short_one_repeats(how):
    def short():
        return tf.math.bincount(COUNTED[: hazards._ONE_THREAD], WEIGHTS[: hazards._ONE_THREAD]).numpy().tobytes()

    with d9m.guard(substitute=False), tf.device("/CPU:0"):
        assert len({short() for _ in range(20)}) == 1
        with refused(f"^`bincount` may give another result.*{line_of(count)}"):
            how(count)(IMAGES)


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: tf.nn.dropout(x, 0.5),
        lambda x: tf.random.uniform([2], 0, 9, tf.int32),
        lambda x: tf.random.truncated_normal([2]),
        lambda x: tf.random.categorical(x[0, 0], 1),
        tf.random.shuffle,
    ],
)
def test_a_draw_under_xla_is_found_in_a_nested_function_that_was_traced_earlier(draw):
    outer = traced(lambda x: traced(lambda x: traced(draw)(x), jit_compile=True)(x)).get_concrete_function(IMAGES)
    with refused("draws other numbers on each run under XLA"), d9m.guard(0):
        outer(IMAGES)


def test_stateless_draws_under_xla_repeat():
    def draw():
        return tf.random.stateless_normal([], [1, 2]) + tf.random.get_global_generator().normal([])

    assert len({float(d9m.guard(0)(traced(lambda: draw(), jit_compile=True))()) for _ in range(2)}) == 1


def test_a_draw_in_a_compiled_fit_names_the_layer():
    class Noise(keras.layers.Layer):
        def call(self, x):
            return noise(x)

    model = keras.Sequential([keras.layers.Dense(1), Noise(name="noise")], name="net")
    model.compile("sgd", "mse", jit_compile=True)  # Before the guard, inside which Keras 3 turns XLA off.
    with refused(rf"{line_of(noise)} \(module `net\w*/noise"), d9m.guard(0):
        model.fit(np.ones((2, 1)), np.ones(2), verbose=0)


# --- `allow` and `mode="warn"` ---


@either_way
@pytest.mark.parametrize("name", ["nearest resize", "tf.image.resize", "UpSampling2D", "ResizeNearestNeighborGrad"])
def test_allow_exempts_the_named_op_and_no_other(name, how):
    expected = slope(enlarge, IMAGES)
    with preview(allow=[name]):
        assert_close([how(lambda x: slope(enlarge, x))(IMAGES)], [expected])
        assert is_op_determinism_enabled()
        with refused("adjust_contrast"):
            how(contrast)(IMAGES)


def jacobian(function):
    with tf.GradientTape() as tape:
        tape.watch(x := IMAGES[:1, :2, :2])
        y = function(x)
    return tape.jacobian(y, x)


@pytest.mark.parametrize(
    ("vectorised", "name"),
    [
        (lambda: jacobian(enlarge), "nearest resize"),
        (lambda: tf.vectorized_map(lambda x: tf.raw_ops.Svd(input=x[..., :1]).s, IMAGES), "svd"),
    ],
    ids=["in a loop", "in one call"],
)
def test_an_op_that_is_vectorised_can_be_allowed(vectorised, name):
    with refused(f'allow=\\["{name}"'), preview():
        vectorised()
    with preview(allow=[name]):
        actual = vectorised()
    assert_close([actual], [vectorised()])


def test_a_misspelt_op_is_an_error():
    with pytest.raises(ValueError, match="Did you mean 'DenseBincount'"):
        d9m.guard(allow=["DenseBincont"])


def test_only_the_excused_op_moves_to_the_cpu_and_it_stays_there():
    function = traced(lambda x: slope(enlarge, x))
    with preview(allow=["resize"]):
        graph = function.get_concrete_function(IMAGES).graph
    assert {op.type: op.device for op in graph.get_operations() if op.device} == {
        "ResizeNearestNeighborGrad": "/device:CPU:0"
    }
    with preview():
        assert_close([function(IMAGES)], [on_cpu(lambda x: slope(enlarge, x))(IMAGES)])


def test_an_op_that_was_moved_is_still_judged_for_what_it_does_on_the_cpu():
    function = traced(count)
    with preview(allow=["bincount"]):
        function(IMAGES)
    with refused("^`bincount` may give another result"), preview():
        function(IMAGES)


@either_way
def test_warning_mode_lists_each_offender_once_and_goes_on(how, capsys):
    def step(x):
        x = contrast(x)
        return slope(enlarge, x), regions(x)

    step = how(step)
    with pytest.warns(d9m.NondeterminismWarning) as caught, preview(mode="warn"):
        results = [step(IMAGES)[0] for _ in range(3)]
    lines = [each.lineno for each in caught if each.category is d9m.NondeterminismWarning]
    assert lines == [function.__code__.co_firstlineno + 1 for function in (contrast, enlarge, regions)]
    assert re.search(r"3 nondeterministic ops ran\n(.*, 3 calls\n){3}", capsys.readouterr().err)
    assert_close(results[:1], [slope(enlarge, contrast(IMAGES))])


@either_way
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda: tf.timestamp() * 1e6, "timestamp"),
        (lambda: tf.nn.fractional_max_pool(tf.ones([1, 99, 99, 1]), RATIO)[1], "fractional_max_pool"),
        (lambda: tf.compat.v1.nn.fractional_max_pool(tf.ones([1, 99, 99, 1]), RATIO)[1], "fractional_max_pool"),
        (
            lambda: tf.image.sample_distorted_bounding_box([999] * 3, [[[0, 0, 1, 1]]])[2],
            "sample_distorted_bounding_box",
        ),
        (lambda: tf.random.uniform([4]), None),
    ],
)
def test_what_the_cpu_refuses_too_runs_once_it_is_excused(function, name, how):
    tf.random.set_seed(None)
    with pytest.warns(d9m.NondeterminismWarning, match="test_checks.py"), d9m.guard(mode="warn"):
        first = how(function)()
    assert np.any(first != function())
    if name:
        with d9m.guard(allow=[name]):
            assert np.any(first != how(function)())
    with pytest.raises(d9m.NondeterminismError), d9m.guard(allow=["svd"]):
        how(function)()


@pytest.mark.parametrize("tape_inside", [True, False])
def test_an_allowed_max_pool_has_a_gradient_under_xla(tape_inside):
    expected = slope(pool, IMAGES)
    with d9m.guard(substitute=False, allow=["max_pool under XLA"]):
        if tape_inside:
            actual = traced(lambda x: slope(pool, x), jit_compile=True)(IMAGES)
        else:
            actual = slope(traced(pool, jit_compile=True), IMAGES)
    assert_close([actual], [expected])


def test_each_thread_follows_its_own_guard():
    def run(**options):
        with preview(**options):
            both_open.wait(60)
            try:
                return contrast(IMAGES)
            finally:
                both_open.wait(60)

    both_open = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        lenient, strict = pool.submit(run, allow=["adjust_contrast"]), pool.submit(run)
        assert tf.is_tensor(lenient.result())
        assert isinstance(strict.exception(), d9m.NondeterminismError)
        with preview():
            assert isinstance(pool.submit(contrast, IMAGES).exception(), d9m.NondeterminismError)


# --- The switch, and what is left behind ---


def test_turning_the_switch_off_gets_one_warning_and_does_nothing():
    with d9m.guard(), pytest.warns(d9m.NondeterminismWarning, match=r"\n    disable_op_determinism\(\)") as caught:
        for _ in range(2):
            disable_op_determinism()
        assert is_op_determinism_enabled()
    assert len(caught) == 1
    assert not is_op_determinism_enabled()


def test_every_function_is_put_back_whatever_the_order_of_leaving():
    def functions():
        modules = [module for name, module in list(sys.modules.items()) if name.startswith("tensorflow")]
        classes = {value for module in modules for value in vars(module).values() if issubclass(type(value), type)}
        return {owner: dict(vars(owner)) for owner in [*modules, *classes]}

    def changed():
        now = functions()
        pairs = ((owner, name, value) for owner in before for name, value in before[owner].items() if callable(value))
        return {name for owner, name, value in pairs if now[owner][name] is not value}

    guards = [d9m.guard(), d9m.guard(mode="warn", substitute=False)]
    before = functions()
    for guard in guards:
        guard.__enter__()
    kept = tf.compat.v1.raw_ops.FractionalAvgPool
    assert changed() > {"FractionalAvgPool", "_call_flat", "enable", "get_seed"}
    for guard in guards:
        guard.__exit__(None, None, None)
    assert not changed()
    assert kept is not tf.compat.v1.raw_ops.FractionalAvgPool
    assert kept(value=IMAGES, pooling_ratio=RATIO)


def test_a_watched_function_keeps_the_arguments_that_keras_2_reads():
    before = inspect.getfullargspec(tf.quantization.fake_quant_with_min_max_vars)
    with d9m.guard(substitute=False):
        assert inspect.getfullargspec(tf.quantization.fake_quant_with_min_max_vars) == before


def test_a_private_name_that_fails_in_use_gets_a_warning_and_still_runs(monkeypatch):
    function = traced(lambda x: tf.cond(x[0, 0, 0, 0] > 0, lambda: x, lambda: x)).get_concrete_function(IMAGES)
    monkeypatch.setattr(tf.Graph, "_get_function", property())
    with pytest.warns(d9m.NondeterminismWarning, match="does not check") as caught, d9m.guard():
        assert_close([function(IMAGES)], [IMAGES])
    assert [str(each.message).partition(":")[0] for each in caught] == [
        "d9m does not check the ops in TensorFlow's graphs"
    ]


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@either_way
@pytest.mark.parametrize("row", [row for row in ROWS if row.substituted], ids=lambda row: row.path)
def test_on_a_gpu_a_refusal_names_its_line_and_warning_mode_runs_the_op(row, how):
    case = row.draw(Draw(1))
    with refused("op_table.py") as caught, d9m.guard(0, substitute=False):
        how(lambda *x: evaluate(case, row.original, *x))(*case.tensors)
    assert isinstance(caught.value.__cause__, tf.errors.UnimplementedError)
    with pytest.warns(d9m.NondeterminismWarning), d9m.guard(0, substitute=False, mode="warn"):
        actual = how(lambda *x: evaluate(case, row.original, *x))(*case.tensors)
    assert_close(actual, evaluate(case, row.original), 1e-4)
