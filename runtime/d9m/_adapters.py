"""What to do for each module, once the program has imported it.

Each function changes what it must and records on `undo` how to put it back.
"""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType

from d9m import _audit, _children, _dynamo, _jax, _streams, _tuning, _uncaught, _unseeded
from d9m._policy import Policy
from d9m._scopes import Hook
from d9m.tf import _hooks as tf_hooks
from d9m.tf import _keras
from d9m.tf import _streams as tf_streams
from d9m.tf import _switches as tf_switches
from d9m.torch import _hooks as torch_hooks
from d9m.torch import _streams as torch_streams
from d9m.torch import _switches as torch_switches

SWITCHES: dict[str, Callable[[ModuleType, ExitStack], None]] = {
    "sys": _uncaught.hook_main_thread,
    "threading": _uncaught.hook_other_threads,
    "torch": torch_switches.switch_on,
    "tensorflow": tf_switches.switch_on,
}

HOOKS: list[Hook] = [
    *_children.HOOKS,
    *_dynamo.HOOKS,
    *torch_hooks.HOOKS,
    *tf_hooks.HOOKS,
    *_jax.HOOKS,
    *_audit.HOOKS,
    *_tuning.HOOKS,
    *_unseeded.HOOKS,
]

STREAMS: dict[str, Callable[[ModuleType, int, ExitStack], None]] = {
    "random": _streams.seed_random,
    "numpy.random": _streams.seed_numpy,
    "torch": torch_streams.seed,
    "tensorflow": tf_streams.seed,
    "keras.src.backend.common.global_state": _keras.seed_keras3,
    "keras.backend": _keras.seed_keras2,  # Up to 2.12.
    "keras.src.backend": _keras.seed_keras2,  # 2.13 to 2.15.
    "tf_keras.src.backend": _keras.seed_keras2,
}

# Importing these draws from these streams, by way of dependencies such as rich.
DRAWS_ON_IMPORT = dict.fromkeys(["keras", "tensorflow", "tf_keras"], ("random", "numpy.random"))


def hooks_for(policy: Policy) -> list[Hook]:
    return [hook for hook in [*HOOKS, *torch_hooks.hooks_for(policy)] if hook.wanted(policy)]
