"""Make `triton.autotune` take the first config that fits the device, instead of the fastest."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from d9m._core.patches import Patch, wrap

# The errors for which Triton's own tuner passes over a config. Each comes before the launch.
_MISFITS = {
    "triton.runtime.autotuner": ("OutOfResources", "PTXASError"),
    "triton.compiler.errors": ("CompileTimeAssertionFailure",),
}


class _Untuned(Exception):
    """No config has been chosen for these arguments. It carries those that the kernel's own pruning leaves."""


def _pin_configs(module: ModuleType, undo: ExitStack) -> None:
    wrap(module.Autotuner, "run", _pinning, undo)


def _pinning(run: Callable[..., Any]) -> Callable[..., Any]:
    choices: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()

    def pinned(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(tuner.configs) < 2:
            return run(tuner, *args, **kwargs)
        chosen = choices.setdefault(tuner, {})

        def launch(cache: dict[Any, Any], prune: Callable[[Any, Any], list[Any]]) -> Any:
            # A copy does the work, so the kernel keeps what it has tuned, and no choice of ours outlives the guard.
            twin = object.__new__(type(tuner))
            vars(twin).update(vars(tuner), cache=cache, cache_results=False, _bench=_no_time)
            twin.prune_configs = lambda arguments: prune(twin, arguments)
            try:
                result = run(twin, *args, **kwargs)
            finally:
                del twin.prune_configs  # The cycle would keep the arguments alive after an error.
            tuner.best_config = twin.best_config  # Callers read it to learn the shape of partial results.
            return result

        try:
            return launch(chosen, _interrupt)
        except _Untuned as untuned:
            candidates = sorted(untuned.args[0], key=lambda config: _position(config, tuner.configs))

        for config in candidates:
            cache = dict(chosen)
            try:
                result = launch(cache, lambda twin, arguments, only=config: [only])  # type: ignore[misc]
            except _misfits():
                if config is candidates[-1]:
                    raise
            else:
                if not kwargs.get("warmup"):  # Compiling alone does not show that a config fits.
                    chosen.update(cache)
                return result
        raise ValueError("`prune_configs_by` left the kernel no config")

    return pinned


def _interrupt(twin: Any, arguments: Any) -> list[Any]:
    raise _Untuned(type(twin).prune_configs(twin, arguments))


def _no_time(*args: Any, **kwargs: Any) -> list[float]:
    return [0.0, 0.0, 0.0]


def _position(config: Any, configs: list[Any]) -> tuple[int, str]:
    """Pruning may reorder the configs, by way of a set for one, or make new ones."""
    return (configs.index(config) if config in configs else len(configs)), str(config)


def _misfits() -> tuple[type[Exception], ...]:
    found = (getattr(sys.modules.get(module), name, None) for module, names in _MISFITS.items() for name in names)
    return tuple(filter(None, found))


_NEEDS = ".Autotuner.prune_configs .Autotuner._bench"
PATCHES = [Patch("triton.runtime.autotuner", _pin_configs, "`triton.autotune`", _NEEDS, tried="Triton 3.7")]
