"""Polars' global stream. It cannot be read, so it is seeded only on import, before the program can have done so."""

import sys
from contextlib import ExitStack
from types import ModuleType

from d9m._core import streams
from d9m._core.imports import ImportWatcher
from d9m._core.keys import number
from d9m._core.patches import Patch, fail_safe


def _seed_on_import(module: ModuleType, undo: ExitStack) -> None:
    def seed(name: str, polars: ModuleType) -> None:
        with fail_safe(undo):
            if root := streams.root():
                polars.set_random_seed(number((root.key, name), 64))

    if "polars" not in sys.modules:
        (watcher := ImportWatcher(["polars"], seed)).start()
        undo.callback(watcher.stop)


PATCHES = [Patch("sys", _seed_on_import, "Polars' global stream", wanted=lambda _: streams.root() is not None)]
