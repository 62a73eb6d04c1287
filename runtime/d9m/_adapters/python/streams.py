"""The global streams of Python and NumPy."""

from contextlib import ExitStack
from types import ModuleType


def seed_random(random: ModuleType, seed: int, undo: ExitStack) -> None:
    undo.callback(random.setstate, random.getstate())
    random.seed(seed)


def seed_numpy(random: ModuleType, seed: int, undo: ExitStack) -> None:
    undo.callback(random.set_state, random.get_state(legacy=False))
    random.seed(seed)
