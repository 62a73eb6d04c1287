"""Keep `datasets` from reading back what the user's functions gave in an earlier run. Downloads are still shared."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from d9m._core.recorder import Recorder, patch


def attach(datasets: ModuleType, recorder: Recorder) -> None:
    if recorder.caches is None or not hasattr(datasets, "IterableDatasetDict"):
        return
    folder = os.path.join(recorder.caches, "datasets")

    def cache_file(original: Callable[..., str], *args: Any) -> str:
        os.makedirs(folder, exist_ok=True)
        return os.path.join(folder, os.path.basename(original(*args)))

    def generate(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs | {"cache_dir": folder})

    patch(datasets.Dataset, "_get_cache_file_path", cache_file)
    patch(__import__("datasets.io.generator").io.generator.GeneratorDatasetInputStream, "__init__", generate)
