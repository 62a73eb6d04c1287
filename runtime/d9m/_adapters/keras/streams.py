"""The streams that Keras adds to its backend's. Keras keeps them per thread.

`keras.utils.set_random_seed` would import TensorFlow whatever the backend, and would restart the other streams when
Keras is imported after the seed was given.
"""

import random
from contextlib import ExitStack
from types import ModuleType

from d9m._core.patches import set_item


def seed_keras3(global_state: ModuleType, seed: int, undo: ExitStack) -> None:
    state = vars(global_state.GLOBAL_STATE_TRACKER)
    set_item(state, "global_random_seed", seed, undo)
    set_item(state, "global_seed_generator", None, undo)  # Keras makes the next one from Python's `random`.


def seed_keras2(backend: ModuleType, seed: int, undo: ExitStack) -> None:
    if hasattr(backend, "_SEED_GENERATOR"):  # Keras 3 has modules of the same names.
        set_item(vars(backend._SEED_GENERATOR), "generator", random.Random(seed), undo)
