"""Keep `datasets` from reading back what the user's functions gave in an earlier run. Downloads are still shared."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from d9m._core.patches import intercept
from d9m._core.recorder import Recorder


def attach(datasets: ModuleType, recorder: Recorder) -> None:
    if recorder.caches is not None and hasattr(datasets, "IterableDatasetDict"):  # Or it is the user's own package.
        needs = ".Dataset._get_cache_file_path .io.generator.GeneratorDatasetInputStream"
        recorder.watch("datasets", _move_caches, "what `datasets` computes and caches", needs, decides=True)


def _move_caches(recorder: Recorder, undo: ExitStack) -> None:
    datasets, folder = sys.modules["datasets"], os.path.join(recorder.caches or "", "datasets")

    def cache_file(original: Callable[..., str], *args: Any) -> str:
        os.makedirs(folder, exist_ok=True)
        return os.path.join(folder, os.path.basename(original(*args)))

    def generate(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs | {"cache_dir": folder})

    intercept(datasets.Dataset, "_get_cache_file_path", cache_file, undo)
    intercept(datasets.io.generator.GeneratorDatasetInputStream, "__init__", generate, undo)
