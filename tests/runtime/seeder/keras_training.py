"""A Keras program. As a script it reseeds before it imports Keras, trains, and is killed after epoch 2."""

import json
import os
import random
import signal
import sys
from pathlib import Path

import d9m

if __name__ == "__main__":
    d9m.Seeder(0).reseed("before the import")

import keras
import numpy as np
import tensorflow as tf

X = np.linspace(0, 1, 64, dtype="float32").reshape(16, 4)
Y = X.sum(axis=1, keepdims=True)


def draws():
    tensors = (tf.random.uniform(()), tf.random.get_global_generator().uniform(()), keras.random.uniform(()))
    return [random.random(), np.random.rand(), *map(float, tensors)]


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[index::4] + np.random.rand(4, 4).astype("float32"), Y[index::4]


def samples():
    return tf.data.Dataset.from_tensor_slices((X, Y))


DATA = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 4},
    "PyDataset": lambda: {"x": Batches()},
    "tf.data": lambda: {"x": samples().shuffle(16).batch(4), "shuffle": False},
    "tf.data of unknown length": lambda: {
        "x": samples().filter(lambda *_: True).shuffle(16).batch(4),
        "shuffle": False,
    },
}


def fit(folder, data="arrays", *, epochs=4, uses_callback=True, others=()):
    seeder = d9m.Seeder(0)
    seeder.reseed("weights")
    layers = keras.layers
    model = keras.Sequential([keras.Input((4,)), layers.Dense(8), layers.Dropout(0.5), layers.Dense(1)])
    model.compile("sgd", "mse")
    callbacks = [keras.callbacks.BackupAndRestore(str(folder), delete_checkpoint=False), *others]
    callbacks += [seeder.keras_callback()] if uses_callback else []
    history = model.fit(**DATA[data](), epochs=epochs, verbose=0, callbacks=callbacks)
    return history.epoch, [weight.tobytes() for weight in model.get_weights()]


if __name__ == "__main__":
    root = Path(sys.argv[1])
    seeder = d9m.Seeder(0)
    seeder.load_state_dict(seeder.state_dict())
    seeder.keras_callback()
    tf.config.threading.set_inter_op_parallelism_threads(1)  # It raises once the devices have started.
    (root / "draws.json").write_text(json.dumps(draws()))

    def die(epoch, logs):
        if epoch == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    fit(root / "backup", others=[keras.callbacks.LambdaCallback(on_epoch_begin=die)])
