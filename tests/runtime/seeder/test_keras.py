"""TensorFlow's and Keras's streams, and the callback for `fit`."""

import json
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from runtime.seeder import keras_training, training
from runtime.seeder.keras_training import DATA, X, Y, draws, fit

import d9m

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    if sys.platform == "win32":
        pytest.skip("Windows has no SIGKILL.")
    folder = tmp_path_factory.mktemp("keras")
    training.run_until_killed(keras_training.__file__, folder)
    return folder


def test_a_run_killed_after_epoch_2_resumes_on_the_same_bits(killed, tmp_path):
    assert fit(killed / "backup") == ([2, 3], fit(tmp_path)[1])


def test_without_the_callback_it_does_not(tmp_path):
    fit(tmp_path / "a", epochs=2, uses_callback=False)
    assert fit(tmp_path / "a", uses_callback=False)[1] != fit(tmp_path / "b", uses_callback=False)[1]


@pytest.mark.parametrize("data", list(DATA)[1:])
def test_resuming_with(tmp_path, data):
    fit(tmp_path / "a", data, epochs=2)
    assert fit(tmp_path / "a", data) == ([2, 3], fit(tmp_path / "b", data)[1])


def test_an_import_after_reseed_changes_no_number_and_starts_no_device(killed):
    d9m.Seeder(0).reseed("before the import")
    assert json.loads((killed / "draws.json").read_text()) == draws()


def test_reseed_and_a_loaded_state_fix_every_stream():
    seeder = d9m.Seeder(0)
    own = seeder.register([tf.random.Generator.from_seed(0), keras.random.SeedGenerator(0)])

    def numbers():
        return [*draws(), float(own[0].uniform(())), float(keras.random.uniform((), seed=own[1]))]

    seen = []
    for epoch in (0, 1, 0):
        seeder.reseed("train", epoch)
        seen.append(numbers())
    assert seen[0] == seen[2]
    assert len({*seen[0], *seen[1]}) == 14

    state, following = json.dumps(seeder.state_dict()), numbers()
    seeder.reseed("elsewhere")
    seeder.load_state_dict(json.loads(state))
    assert numbers() == following


def test_a_new_epoch_does_not_rewind_a_traced_function():
    def first_draws(reseed):
        draw = tf.function(lambda: tf.random.uniform(()))
        return {(reseed(epoch), float(draw())) for epoch in range(3)}

    assert len(first_draws(tf.random.set_seed)) == 1
    assert len(first_draws(lambda epoch: d9m.Seeder(0).reseed("traced", epoch))) == 3


def test_a_traced_function_follows_the_global_seed_generator_of_keras():
    keras.utils.clear_session()
    draw, seen = tf.function(lambda: keras.random.uniform(())), []
    for epoch in (0, 1, 0):
        d9m.Seeder(0).reseed("train", epoch)
        seen.append((float(draw()), float(draw())))
    assert seen[0] == seen[2]
    assert len({*seen[0], *seen[1]}) == 4


class Tap(keras.Layer):
    def __init__(self):
        super().__init__()
        self.seen = []

    def call(self, batch, training=False):
        if training and tf.executing_eagerly():
            self.seen.append(batch.numpy().tolist())
        return batch


def test_models_of_different_size_get_the_same_order_and_augmentation():
    def batches(depth, uses_callback):
        seeder = d9m.Seeder(0)
        seeder.reseed("weights")
        body = [layer for _ in range(depth) for layer in (keras.layers.Dense(1), keras.layers.Dropout(0.1))]
        order, augmented = Tap(), Tap()
        model = keras.Sequential([keras.Input((4,)), order, keras.layers.GaussianNoise(1), augmented, *body])
        model.compile("sgd", "mse", run_eagerly=True)
        model.fit(X, Y, batch_size=16, epochs=2, verbose=0, callbacks=[seeder.keras_callback()] * uses_callback)
        return order.seen, augmented.seen

    assert batches(1, False) != batches(2, False)
    order, augmented = batches(1, True)
    assert (order, augmented) == batches(2, True)
    assert order[-1] != order[-2]


def test_layers_with_one_seed_stay_in_step():
    layers = [keras.layers.Dropout(0.5, seed=seed) for seed in (3, 3, None, None)]
    callback, masks = d9m.Seeder(0).keras_callback(), []
    callback.set_model(keras.Sequential(layers))
    for epoch in range(2):
        callback.on_epoch_begin(epoch)
        masks += [np.array(layer(X + 1, training=True)).tobytes() for layer in layers]
    assert (masks[0], masks[4]) == (masks[1], masks[5])
    assert len(set(masks)) == 6
