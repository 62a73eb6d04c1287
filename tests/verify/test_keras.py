"""Keras and TensorFlow programs."""

import pytest

WARM = ("tensorflow", "keras")
FIT = """
import os, random, sys
import keras
import numpy as np
import tensorflow as tf

{seed}
x = np.linspace(0, 1, 64, dtype="float32").reshape(16, 4)
data = tf.data.Dataset.from_tensor_slices((x, x.sum(1)))
{data}
{model}
model.compile("sgd", "mse", {options})
{fit}
{after}
"""
PARTS = {
    "seed": "keras.utils.set_random_seed(0)",
    "data": "data = data.shuffle(16)",
    "model": "model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.1), keras.layers.Dense(1)])",
    "options": "",
    "fit": "model.fit(data.batch(4), epochs=2)",
    "after": "",
}


def fit(**parts):
    return FIT.format(**PARTS | parts)


def kind(found):
    return found["step"], found["stage"], found["cause"], found["rule"]


def test_an_identical_fit_and_its_saved_model(warm):
    logs = "[keras.callbacks.CSVLogger('log.csv')]"
    logged = f"model.fit(data.batch(4), epochs=2, validation_data=data.batch(8), callbacks={logs})"
    source = fit(fit=logged, after="model.save(sys.argv[1] + '/model.keras')")
    verdict = warm.identical(source, "--output", "{run}", command=("main.py", "{run}"))
    assert verdict["steps"] == 8
    assert verdict["compared"] == ["initial", "batch", "loss", "gradients", "weights", "state", "stdout", "file"]


def test_tensorflows_seed_does_not_reach_the_weights_of_a_model_that_fit_builds(warm):
    model = "model = keras.Sequential([keras.layers.Dense(1)])  # here"
    found = warm.difference(fit(seed="tf.random.set_seed(0)", model=model), "--steps", "1")
    assert kind(found) == (1, "initial", "initial-weights", "unseeded-rng")
    assert found["parameter"] == "Dense.kernel"


def test_an_unseeded_shuffle(warm):
    found = warm.difference(fit(seed="random.seed(0)", data=PARTS["data"] + "  # here"), "--steps", "1")
    assert kind(found) == (1, "batch", "data-order", "unseeded-rng")


def test_a_callback_that_draws_later_on(warm):
    callback = """
class Schedule(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        rate = np.random.default_rng().random() / 100  # here
        self.model.optimizer.learning_rate = rate

model.fit(data.batch(4), epochs=2, callbacks=[Schedule()])"""
    found = warm.difference(fit(fit=callback), "--steps", "5")
    assert kind(found) == (5, "weights", "random-draw", "unseeded-generator")


def test_a_loop_of_the_users_in_a_graph(warm):
    loop = """
generator = tf.random.Generator.{}  # here
@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        noise = generator.normal([4])
        loss = tf.reduce_mean((model(x)[:, 0] + noise - y) ** 2)
    model.optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))

for x, y in data.batch(4):
    step(x, y)"""
    assert warm.identical(fit(fit=loop.format("from_seed(0)")))["steps"] == 4
    found = warm.difference(fit(fit=loop.format("from_non_deterministic_state()")))
    assert kind(found) == (1, "weights", "random-draw", "unseeded-generator")


def test_a_graphs_keywords_may_have_any_name(warm):
    loop = """
@tf.function
def step(original, function, instance):
    with tf.GradientTape() as tape:
        noise = generator.normal([4])
        loss = tf.reduce_mean((model(original)[:, 0] + noise - function) ** instance)
    model.optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))

generator = tf.random.Generator.{}  # here
for x, y in data.batch(4):
    step(original=x, function=y, instance=2)"""
    assert warm.identical(fit(fit=loop.format("from_seed(0)")))["steps"] == 4
    found = warm.difference(fit(fit=loop.format("from_non_deterministic_state()")))
    assert kind(found) == (1, "weights", "random-draw", "unseeded-generator")


def test_a_kernel_in_the_backward_pass_of_a_compiled_fit(warm):
    """No TensorFlow kernel varies reliably on a CPU, so the replay's record of one is made to."""
    model = """
class Twice(keras.layers.Layer):
    def call(self, x):
        y = tf.tanh(x)  # here
        return tf.tanh(y)

from d9m._core.log import Log
def write(log, kind, write=Log.write, **fields):
    if fields.get("op") == "TanhGrad" and seen.append(fields) is None and len(seen) == 2:
        fields["outputs"] = [os.urandom(8).hex()]
    write(log, kind, **fields)
Log.write, seen = write, []
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1), Twice()])
"""
    start = "model.optimizer.learning_rate = int.from_bytes(os.urandom(3), 'little') / 2**30\n" + PARTS["fit"]
    found = warm.difference(fit(model=model, options="jit_compile=True", fit=start), "--steps", "1")
    assert (found["cause"], found["op"], found["phase"]) == ("kernel", "TanhGrad", "backward")


NOISY_STEP = """
@tf.custom_gradient
def noisy(y):
    return y, lambda upstream: upstream + noise.normal([])

class Model(keras.Sequential):
    {decorator}
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((noisy(self(data[0])[:, 0]) - data[1]) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {{"loss": loss}}

noise = tf.random.Generator.from_non_deterministic_state()
model = Model([keras.Input((4,)), keras.layers.Dense(1)])
"""


@pytest.mark.parametrize(
    ("decorator", "options"),
    [("", ""), ("@tf.function", ""), ("", "run_eagerly=True")],
    ids=["graph", "inner", "eager"],
)
def test_gradients_that_alone_differ(warm, decorator, options):
    found = warm.difference(fit(model=NOISY_STEP.format(decorator=decorator), options=options), "--steps", "1")
    assert (found["step"], found["stage"]) == (1, "gradients")


def test_single_batches_after_a_fit_reuse_its_graph_and_are_steps_too(warm):
    both = """
y, importance = x.sum(1), np.ones(16, "float32")
model.fit(x, y, sample_weight=importance, epochs=2)
y += np.random.default_rng({}).random()  # here
assert list(model.train_on_batch(x, y, importance, return_dict=True)) == ["loss"]
model.predict(x)"""
    assert warm.identical(fit(fit=both.format(0)))["steps"] == 3
    assert warm.difference(fit(fit=both.format("")))["step"] == 3


def test_a_resume_from_keras_own_backup(warm):
    call = "import d9m\nbackup = keras.callbacks.BackupAndRestore(sys.argv[1])\n"
    call += "model.fit(x, x.sum(1), 4, 3, shuffle=False, callbacks=[backup, {}])  # here"
    command = "main.py", "{run}"
    found = warm.difference(fit(fit=call.format("")), "--resume-at", "4", command=command)
    assert (found["step"], found["lacks"]) == (5, ["generator"]) and "keras_callback()" in found["help"]
    warm.identical(fit(fit=call.format("d9m.Seeder(0).keras_callback()")), "--resume-at", "4", command=command)


def test_tensorflows_own_checkpoints_are_kept_from_the_next_run(warm):
    call = "model.optimizer.build(model.trainable_variables)\n"
    call += "saved = tf.train.Checkpoint(model=model, done=(done := tf.Variable(0)))\n"
    call += "saved.restore((manager := tf.train.CheckpointManager(saved, 'saved', 2)).latest_checkpoint)\n"
    call += "for _ in range(int(done), 3):\n    model.train_on_batch(x, x.sum(1)), done.assign_add(1), manager.save()"
    source = fit(model="model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])", fit=call)
    assert warm.identical(source, "--resume-at", "1")["resumed_from"] == 1
    assert not (warm.folder / "saved").exists()


def test_a_renamed_private_name_is_said_and_gives_no_false_pass(warm, monkeypatch):
    statuses = warm.survives_renames(fit(), monkeypatch)
    assert (statuses["OwnedIterator"], statuses["in_stateless_scope"]) == (0, 2)


def test_each_step_is_recorded_on_jax_which_keeps_the_weights_out_of_the_model(project, monkeypatch):
    pytest.importorskip("jax")
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    source = fit(data="", fit="model.fit(x, x.sum(1), 2, shuffle=False, verbose=0)")
    assert project.identical(source)["steps"] == 8


def test_a_folder_that_tensorboard_makes_through_tensorflow_is_not_left_for_the_next_run(project):
    source = """
        import os
        import tensorflow as tf

        os.makedirs("logs", exist_ok=True)
        folder = f"logs/try-{len(os.listdir('logs'))}"
        tf.io.gfile.makedirs(folder)
        with tf.io.gfile.GFile(f"{folder}/score.txt", "w") as file:
            file.write(folder)
    """
    (project.folder / "logs").mkdir()
    assert "file" in project.identical(source)["compared"]
    assert [each.name for each in (project.folder / "logs").iterdir()] == ["try-0"]
