"""All that is known of each library."""

import importlib
from collections.abc import Callable


class LazyModule:
    """Stands for a module that imports its framework, so that a table of patches can name its functions before that.

    A call of one imports it. Type checkers are shown the module itself, under `TYPE_CHECKING`.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, function: str) -> Callable[..., object]:
        if function.startswith("_"):
            raise AttributeError(function)
        return lambda *args: getattr(importlib.import_module(self._name), function)(*args)
