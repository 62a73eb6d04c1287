"""Reseed each epoch of Keras's `fit`.

Keras's checkpoints hold no random state and nothing of a callback's. So all that an epoch draws is made to follow from
its number, which `initial_epoch` and `BackupAndRestore` do bring back.
"""

import functools
import importlib
import sys
import traceback
import weakref
from collections import Counter
from typing import Any

from d9m._adapters.keras.streams import KERAS
from d9m._core.keys import Key, number

_iterated: weakref.WeakSet[Any] = weakref.WeakSet()  # The `tf.data` datasets that have been trained on.


class _Hooks:
    model: Any

    def __init__(self, seeder: Any) -> None:
        super().__init__()
        self._seeder = seeder

    def set_model(self, model: Any) -> None:
        if not hasattr(model, "_seed_generators"):
            raise TypeError(
                "`Seeder.keras_callback()` needs a model of Keras 3. Those of Keras 2 draw from TensorFlow's stateful "
                "ops, which cannot be reseeded once they are traced."
            )
        super().set_model(model)  # type: ignore[misc]

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        seeder = self._seeder
        seeder.reseed("train", epoch)
        _seed_layers(self.model, (seeder._key(seeder._scope(), False), "layers"))
        if (iterator := _epoch_iterator()) is not None:
            # Shared, since ranks take their shards from one order.
            _seed_order(iterator, (seeder._key(seeder._scope(), True), "order"))
            _catch_up(iterator, epoch)


def _seed_layers(model: Any, key: Key) -> None:
    """Layers are counted by class, so that more dropout in a larger model leaves its augmentation as it was."""
    counts: Counter[str] = Counter()
    for layer in model._flatten_layers():
        name = type(layer).__name__
        for generator in layer._seed_generators:
            # Layers with one `seed=` must stay in step: that is how an image and its mask get the same flip.
            given = generator._initial_seed
            KERAS.seed(generator, (key, name, counts[name]) if given is None else (key, int(given)))
            counts[name] += 1


def _epoch_iterator() -> Any:
    """`fit` shows its data to no callback, and keeps it only in a local variable."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "fit" and "epoch_iterator" in frame.f_code.co_varnames:
            return frame.f_locals.get("epoch_iterator")
    return None


def _seed_order(iterator: Any, key: Key) -> None:
    """Keras shuffles arrays and a `PyDataset` by the number of passes since `fit` began, which a resume sets back."""
    adapter = iterator.data_adapter
    if hasattr(adapter, "_epoch"):
        adapter._epoch = number(key, 30)
    if iterator._steps_seen == 0 or iterator.steps_per_epoch is None:  # Otherwise the last epoch's pass goes on.
        iterator._current_iterator = None
        if hasattr(iterator, "_distributed_dataset") and type(adapter).__name__ == "ArrayDataAdapter":
            # On TensorFlow, that number is a constant in the traced dataset.
            dataset = adapter.get_tf_dataset()
            iterator._distributed_dataset = iterator._distribute_strategy.experimental_distribute_dataset(dataset)


def _catch_up(iterator: Any, epoch: int) -> None:
    """`Dataset.shuffle` moves on by one order for each iterator that is made, so make those of the earlier epochs."""
    adapter = iterator.data_adapter
    if type(adapter).__name__ != "TFDatasetAdapter" or adapter._dataset in _iterated:
        return
    _iterated.add(adapter._dataset)
    if iterator.steps_per_epoch is None:
        # On TensorFlow, Keras makes a second iterator at the end of each pass whose length it knows.
        per_epoch = 2 if hasattr(iterator, "_distributed_dataset") and adapter.num_batches else 1
        for _ in range(per_epoch * epoch):
            iter(adapter._dataset)


def make(seeder: Any) -> Any:
    return _callback_class()(seeder)


@functools.cache
def _callback_class() -> type:
    base = importlib.import_module("keras").callbacks.Callback
    return type("SeederCallback", (_Hooks, base), {"__module__": __name__})
