"""The equivalents in Keras models."""

import abc
import inspect
import pickle
import zipfile

import numpy as np
import pytest
import tensorflow as tf
from runtime.tf.op_table import ROWS, Case, Draw, assert_close, evaluate, recorded_ops

import d9m
from d9m.tf.keras import layers

keras = tf.keras
REFUSED = {kernel for row in ROWS if row.substituted for kernel in row.kernels}
IMAGES, TOKENS, WORDS = Draw(0).floats(4, 4, 5, 3), tf.constant([[1, 2, 2], [0, 3, 1]]), tf.constant([["a"], ["b"]])

LAYERS = {
    "BatchNormalization": ({"trainable": False}, IMAGES),
    "CategoryEncoding": ({"num_tokens": 4, "output_mode": "count"}, TOKENS),
    "Hashing": ({"num_bins": 3, "output_mode": "count"}, TOKENS),
    "IntegerLookup": ({"vocabulary": [1, 2], "output_mode": "count"}, TOKENS),
    "RandomContrast": ({"factor": 0.5, "seed": 1}, IMAGES),
    "Resizing": ({"height": 7, "width": 3, "interpolation": "nearest"}, IMAGES),
    "StringLookup": ({"vocabulary": ["a"], "output_mode": "count"}, WORDS),
    "TextVectorization": ({"vocabulary": ["a"], "output_mode": "count"}, WORDS),
    "UpSampling2D": ({"size": (2, 3)}, IMAGES),
}

pytestmark = pytest.mark.usefixtures("plain_kernels")
keras3 = pytest.mark.skipif(not hasattr(keras, "ops"), reason="needs Keras 3")


@pytest.mark.parametrize("name", layers.__all__)
def test_a_layer_matches_its_original(name):
    (options, inputs), ours, theirs = LAYERS[name], getattr(layers, name), getattr(keras.layers, name)

    def call(layer, x):
        keras.utils.set_random_seed(0)
        return layer(name="layer", **options)(x, **({"training": True} if "Random" in name else {}))

    with recorded_ops() as seen:
        actual = evaluate(Case([inputs], call), ours)
    assert not seen & REFUSED
    assert_close(actual, evaluate(Case([inputs], call), theirs))
    assert issubclass(ours, theirs)
    assert inspect.signature(ours.call) == inspect.signature(theirs.call)
    assert ours(name="layer", **options).get_config() == theirs(name="layer", **options).get_config()


@keras3
@pytest.mark.parametrize(
    ("module", "name", "case"),
    [
        ("ops", "bincount", Case([TOKENS], lambda f, x: f(x, minlength=5))),
        ("quantizers", "fake_quant_with_min_max_vars", Case([IMAGES], lambda f, x: f(x, -1.0, 1.0))),
        (
            "quantizers",
            "fake_quant_with_min_max_vars",
            Case([IMAGES], lambda f, x: f(x, [-1.0] * 3, [1.0] * 3, axis=3)),
        ),
    ],
)
def test_a_function_matches_its_original(module, name, case):
    with recorded_ops() as our_ops:
        actual = evaluate(case, getattr(getattr(d9m.tf.keras, module), name))
    with recorded_ops() as native_ops:
        assert_close(actual, evaluate(case, getattr(getattr(keras, module), name)))
    assert native_ops & REFUSED
    assert not our_ops & REFUSED


class Enlarge(layers.UpSampling2D, abc.ABC):
    pass


def test_layers_and_their_classes_can_be_pickled():
    for cls in (layers.UpSampling2D, Enlarge):
        assert pickle.loads(pickle.dumps(cls)) is cls
    layer = layers.Resizing(5, 7, "nearest")
    assert_close([pickle.loads(pickle.dumps(layer))(IMAGES)], [layer(IMAGES)])


def trained(source, *extra):
    keras.utils.set_random_seed(0)
    stack = [
        keras.layers.Conv2D(2, 1),
        source.BatchNormalization(trainable=False),
        source.UpSampling2D(),
        source.Resizing(5, 7, "nearest"),
        *extra,
    ]
    model = keras.Sequential([keras.Input(IMAGES.shape[1:]), *stack])
    model.compile("sgd", "mse", jit_compile=False)
    with recorded_ops() as seen:
        model.fit(IMAGES.numpy(), np.ones((4, 5, 7, 2)), batch_size=2, shuffle=False, verbose=0)
    return model, seen & REFUSED


def test_fit_gives_the_same_weights_with_our_layers_or_under_a_guard():
    native, refused = trained(keras.layers)
    assert "ResizeNearestNeighborGrad" in refused
    for model, refused in (trained(layers), d9m.guard()(trained)(keras.layers)):
        assert not refused
        assert_close(*([tf.constant(x) for x in each.get_weights()] for each in (model, native)))


def test_functions_train_inside_a_layer():
    class Augment(keras.layers.Layer):
        def call(self, x):
            x = d9m.tf.image.adjust_contrast(x, 2.0)
            x = d9m.tf.nn.dilation2d(x, tf.zeros([2, 2, 2]), [1] * 4, "SAME", "NHWC", [1] * 4)
            return d9m.tf.math.unsorted_segment_sum(x, tf.range(tf.shape(x)[0]), tf.shape(x)[0])

    model, refused = trained(layers, Augment())
    assert not refused
    assert np.any(model.get_weights()[1])  # The bias has left zero.


@keras3
def test_a_saved_model_loads_again_without_d9m(tmp_path):
    model = keras.Sequential(
        [keras.Input(IMAGES.shape[1:]), keras.layers.Conv2D(2, 1), layers.Resizing(5, 7, "nearest")]
    )
    model.save(tmp_path / "model.keras")
    assert b"d9m" not in zipfile.ZipFile(tmp_path / "model.keras").read("config.json")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert type(loaded.layers[-1]) is keras.layers.Resizing
    assert_close([loaded(IMAGES)], [model(IMAGES)])

    model.export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(str(tmp_path / "exported"))
    assert_close([exported.serve(IMAGES)], [model(IMAGES)])
