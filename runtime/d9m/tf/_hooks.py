"""What the guard changes in TensorFlow, beyond its switch."""

import importlib
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType

from d9m import _report
from d9m._scopes import Hook
from d9m.tf._versions import FLOOR, release


def _call(module: str, function: str) -> Callable[[ModuleType, ExitStack], None]:
    """The modules import TensorFlow, which `import d9m` must not."""

    def install(tf: ModuleType, undo: ExitStack) -> None:
        if release(tf) >= FLOOR:
            getattr(importlib.import_module(f"d9m.tf.{module}"), function)(undo)

    return install


def _admit_age(tf: ModuleType, undo: ExitStack) -> None:
    if release(tf) < FLOOR:
        why = f"that needs TensorFlow {FLOOR[0]}.{FLOOR[1]} or later, and this is {tf.__version__}"
        _report.unchecked("TensorFlow's ops", why)


HOOKS = [
    Hook("tensorflow", _call("_holding", "hold")),
    Hook("tensorflow", _call("_substitution", "substitute"), lambda policy: policy.substitute),
    Hook("tensorflow", _call("_watching", "check_ops")),
    Hook("tensorflow", _call("_watching", "note_forward_ops"), lambda policy: not policy.substitute),
    Hook("tensorflow", _call("_running", "check_graphs")),
    Hook("tensorflow", _call("_excusing", "excuse"), lambda policy: policy.lenient),
    Hook("tensorflow", _admit_age),
]
