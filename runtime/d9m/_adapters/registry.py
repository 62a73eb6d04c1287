"""What to do for each module, once the program has imported it.

Each function changes what it must and records on `undo` how to put it back.
"""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType

from d9m import _unseeded
from d9m._adapters import cuda as _audit
from d9m._adapters import tuners
from d9m._adapters.jax import switches
from d9m._adapters.keras import streams
from d9m._adapters.python import streams as _streams
from d9m._adapters.tf import hooks as tf_hooks
from d9m._adapters.tf import streams as tf_streams
from d9m._adapters.tf import switches as tf_switches
from d9m._adapters.torch import hooks as torch_hooks
from d9m._adapters.torch import streams as torch_streams
from d9m._adapters.torch import switches as torch_switches
from d9m._core import uncompiled
from d9m._core.options import Policy
from d9m._core.scopes import Hook
from d9m._guard import children, uncaught

SWITCHES: dict[str, Callable[[ModuleType, ExitStack], None]] = {
    "sys": uncaught.hook_main_thread,
    "threading": uncaught.hook_other_threads,
    "torch": torch_switches.switch_on,
    "tensorflow": tf_switches.switch_on,
}

HOOKS: list[Hook] = [
    *children.HOOKS,
    *uncompiled.HOOKS,
    *torch_hooks.HOOKS,
    *tf_hooks.HOOKS,
    *switches.HOOKS,
    *_audit.HOOKS,
    *tuners.HOOKS,
    *_unseeded.HOOKS,
]

STREAMS: dict[str, Callable[[ModuleType, int, ExitStack], None]] = {
    "random": _streams.seed_random,
    "numpy.random": _streams.seed_numpy,
    "torch": torch_streams.seed,
    "tensorflow": tf_streams.seed,
    "keras.src.backend.common.global_state": streams.seed_keras3,
    "keras.backend": streams.seed_keras2,  # Up to 2.12.
    "keras.src.backend": streams.seed_keras2,  # 2.13 to 2.15.
    "tf_keras.src.backend": streams.seed_keras2,
}

# Importing these draws from these streams, by way of dependencies such as rich.
DRAWS_ON_IMPORT = dict.fromkeys(["keras", "tensorflow", "tf_keras"], ("random", "numpy.random"))


def hooks_for(policy: Policy) -> list[Hook]:
    return [hook for hook in [*HOOKS, *torch_hooks.hooks_for(policy)] if hook.wanted(policy)]
