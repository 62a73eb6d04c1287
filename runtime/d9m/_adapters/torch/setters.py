"""Keep PyTorch's switches on while a guard is open."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from d9m._core import report
from d9m._core.patches import set_attribute, wrap

_REMEDY = (
    "Remove this setting, or make it ask for determinism, as `Trainer(deterministic=True)` does in Lightning. "
    "To accept one op that varies, use `guard(allow=[...])`."
)


def hold(torch: ModuleType, undo: ExitStack) -> None:
    def around(set_mode: Callable[..., None]) -> Callable[..., None]:
        def keep(mode: Any, *, warn_only: Any = False) -> None:
            if not isinstance(mode, bool) or not isinstance(warn_only, bool) or (mode and not warn_only):
                set_mode(mode, warn_only=warn_only)  # Torch has its own error for other types.
            elif mode:
                _tell("weakens deterministic mode", "With `warn_only`, ops that vary go on, and attention varies.")
            else:
                _tell("turns deterministic mode off", "Without it, many GPU kernels add in no fixed order.")

        return keep

    wrap(torch._C, "_set_deterministic_algorithms", around, undo)
    for name, held, change, why in (
        ("benchmark", False, "turns `cudnn.benchmark` on", "cuDNN would then choose its algorithms by timing them."),
        ("deterministic", True, "turns `cudnn.deterministic` off", "cuDNN could then choose algorithms that vary."),
    ):
        keeping = functools.partial(_keeping, held, functools.partial(_tell, change, why))
        wrap(vars(type(torch.backends.cudnn))[name], "setter", keeping, undo)
        # `cudnn.flags()` calls these. Its default turns `deterministic` off, which few of its callers mean.
        wrap(torch._C, f"_set_cudnn_{name}", functools.partial(_keeping, held, lambda: None) if held else keeping, undo)


def hold_inductor(config: ModuleType, undo: ExitStack) -> None:
    """Inductor keeps its settings per thread, but a forced value holds in all."""
    if hasattr(config, "deterministic"):
        can_force = hasattr(entry := config._config["deterministic"], "env_value_force")
        # Another thread may close the last guard, and could not put this thread's value back.
        set_attribute(config, "deterministic", config.deterministic if can_force else True, undo)
        if can_force:
            set_attribute(entry, "env_value_force", True, undo)


def _keeping(held: bool, tell: Callable[[], None], set_flag: Callable[[Any], None]) -> Callable[[Any], None]:
    def keep(value: Any) -> None:
        if value is (not held):
            tell()
        else:
            set_flag(value)

    return keep


def _tell(change: str, why: str) -> None:
    report.caution(f"this line {change}, and the guard has kept the switch as it was", why, _REMEDY, topic="switch")
