"""PyTorch's deterministic mode."""

import os
from contextlib import ExitStack
from types import ModuleType

from d9m._adapters.torch import mode
from d9m._adapters.torch.fill import announcing
from d9m._core.patches import set_attribute, set_variable, wrap
from d9m._guard.refusals import translating

_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"
_FIXED_WORKSPACES = (":4096:8", ":16:8")


def switch_on(torch: ModuleType, undo: ExitStack) -> None:
    workspace = os.environ.get(_CUBLAS, "")
    set_variable(_CUBLAS, workspace if workspace in _FIXED_WORKSPACES else _FIXED_WORKSPACES[0], undo)
    mode.make_strict(undo)
    set_attribute(torch.backends.cudnn, "deterministic", True, undo)
    set_attribute(torch.backends.cudnn, "benchmark", False, undo)

    # Where it exists, wrap the one function under `backward` and `grad`: `torch.compile` knows those two by identity.
    if hasattr(torch.autograd, "_engine_run_backward"):
        wrap(torch.autograd, "_engine_run_backward", lambda run: translating(announcing(run)), undo)
    else:
        wrap(torch.autograd, "backward", translating, undo)
        wrap(torch.autograd, "grad", translating, undo)
