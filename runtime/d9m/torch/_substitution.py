"""What the guard replaces in PyTorch, unless it is given `substitute=False`."""

import importlib
from contextlib import ExitStack
from types import ModuleType

from d9m.torch import _fill
from d9m.torch._versions import is_recent


def substitute(torch: ModuleType, undo: ExitStack) -> None:
    if is_recent(torch):
        importlib.import_module("d9m.torch._ops.overrides").install(undo)
        _fill.limit_to_building(torch, undo)


def substitute_in_inductor(lowering: ModuleType, undo: ExitStack) -> None:
    if is_recent(lowering.torch):
        importlib.import_module("d9m.torch._ops.overrides").install_in_inductor(lowering, undo)
