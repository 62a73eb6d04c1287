"""What the guard changes in TensorFlow, beyond its switch."""

import importlib
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType

from d9m._adapters.tf.versions import FLOOR, release
from d9m._core import report
from d9m._core.scopes import Hook


def _call(module: str, function: str) -> Callable[[ModuleType, ExitStack], None]:
    """The modules import TensorFlow, which `import d9m` must not."""

    def install(tf: ModuleType, undo: ExitStack) -> None:
        if release(tf) >= FLOOR:
            getattr(importlib.import_module(f"d9m._adapters.tf.{module}"), function)(undo)

    return install


def _admit_age(tf: ModuleType, undo: ExitStack) -> None:
    if release(tf) < FLOOR:
        why = f"that needs TensorFlow {FLOOR[0]}.{FLOOR[1]} or later, and this is {tf.__version__}"
        report.unchecked("TensorFlow's ops", why)


HOOKS = [
    Hook("tensorflow", _call("setters", "hold")),
    Hook("tensorflow", _call("substitution", "substitute"), lambda policy: policy.substitute),
    Hook("tensorflow", _call("watchers", "check_ops")),
    Hook("tensorflow", _call("watchers", "note_forward_ops"), lambda policy: not policy.substitute),
    Hook("tensorflow", _call("graph_calls", "check_graphs")),
    Hook("tensorflow", _call("fallbacks", "excuse"), lambda policy: policy.lenient),
    Hook("tensorflow", _admit_age),
]
