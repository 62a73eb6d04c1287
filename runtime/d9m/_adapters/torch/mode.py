"""Set and hold PyTorch's deterministic mode, of which there is one for all threads. This does not import torch.

A part of that mode fills `torch.empty` with NaN, which in a training step doubles the writes of most kernels. So the
fill is on only while a model is being built, and a parameter that keeps it is named.
"""

import functools
import inspect
import os
import re
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from d9m._core import report
from d9m._core.errors import NondeterminismError
from d9m._core.patches import set_attribute, set_variable, wrap
from d9m._core.scopes import ForkSafeLock

_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"
_FIXED_WORKSPACES = (":4096:8", ":16:8")
_REMEDY = (
    "Remove this setting, or make it ask for determinism, as `Trainer(deterministic=True)` does in Lightning. "
    "To accept one op that varies, use `guard(allow=[...])`."
)
_QUIET = ("ignore", re.compile(".* does not have a deterministic implementation"), UserWarning, None, 0)

lock = ForkSafeLock()  # Whoever holds it finds the mode as the guards have set it.
_relaxation = ExitStack()

_fills: list["_Fill"] = []


def switch_on(torch: ModuleType, undo: ExitStack) -> None:
    workspace = os.environ.get(_CUBLAS, "")
    set_variable(_CUBLAS, workspace if workspace in _FIXED_WORKSPACES else _FIXED_WORKSPACES[0], undo)
    try:
        with lock:
            undo.callback(_set, *_get())
            _set(True, False)
        for name, value in ("deterministic", True), ("benchmark", False):
            # The attribute cannot be assigned after `torch.backends.disable_global_flags()`.
            public = functools.partial(setattr, torch.backends.cudnn, name)
            assign = getattr(torch._C, f"_set_cudnn_{name}", public)
            undo.callback(assign, getattr(torch.backends.cudnn, name))
            assign(value)
    except Exception as error:
        raise NondeterminismError(f"the guard cannot turn PyTorch's deterministic mode on: {error!r}") from error


@contextmanager
def relaxed() -> Iterator[None]:
    """Turn refusals into warnings, and hide those."""
    with lock, ExitStack() if _get()[1] else _relaxation as undo:  # An inner one must not end the outer.
        filters: Any = warnings.filters  # `catch_warnings` would make every other warning repeat.
        filters.insert(0, _QUIET)
        undo.callback(filters.remove, _QUIET)
        is_on, warn_only = _get()
        undo.callback(_set, is_on, warn_only)
        _set(is_on, True)
        yield


def _get() -> tuple[bool, bool]:
    torch = sys.modules["torch"]
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set(is_on: bool, warn_only: bool) -> None:
    # `torch.use_deterministic_algorithms` is this call and a setting of Inductor's, for which it spends seconds
    # importing the compiler. `hold_inductor` waits until the program imports that.
    torch = sys.modules["torch"]
    assign = getattr(torch._C, "_set_deterministic_algorithms", torch.use_deterministic_algorithms)
    with lock:
        inspect.unwrap(assign)(is_on, warn_only=warn_only)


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


class _Fill:
    """The fill is on from the guard's start, or the making of a program's own module, until the next backward pass."""

    def __init__(self, torch: ModuleType) -> None:
        self._torch = torch
        self._filling = True
        self._new: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def fill(self, on: bool) -> None:
        self._filling = self._torch.utils.deterministic.fill_uninitialized_memory = on

    def built(self, module: Any) -> None:
        self._new[id(module)] = module
        # Torch's own layers set their parameters, and a forward pass often makes one: a loss, or a slice of a list.
        if not type(module).__module__.startswith("torch.") or type(module) is self._torch.nn.Module:
            self.fill(True)

    def backward_begins(self, outputs: Any) -> None:
        if not self._filling:
            return
        losses = [output for output in outputs if self._is_readable(output)]
        if not losses or (losses[0].is_cuda and self._torch.cuda.is_current_stream_capturing()):
            return
        self.fill(False)
        parameters = [
            (f"{type(module).__name__}.{name}", parameter)
            for module in list(self._new.values())
            for name, parameter in vars(module).get("_parameters", {}).items()
            if self._is_readable(parameter)
        ]
        self._new.clear()
        # A parameter that nothing reads may stay as it is.
        if parameters and any(loss.isnan().any() for loss in losses):
            names = dict.fromkeys(f"`{name}`" for name, parameter in parameters if parameter.isnan().any())
            if names:
                raise NondeterminismError(_unfilled(list(names)))

    def _is_readable(self, tensor: Any) -> bool:
        torch = self._torch
        return (
            type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and tensor.layout == torch.strided
            and tensor.is_floating_point()
            and not (tensor.is_meta or tensor.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(tensor))
        )


def _unfilled(names: list[str]) -> str:
    return (
        f"the first loss is NaN, and {', '.join(names)} may never have been initialised\n\n"
        "  why:  `torch.empty` and `torch.Tensor(size)` return whatever the memory held. The guard puts NaN\n"
        "        there, and some is left.\n"
        "  help: Give the parameter its values with `torch.nn.init`, or make it with `torch.zeros`."
    )


def limit_fill(torch: ModuleType, undo: ExitStack) -> None:
    if not torch.utils.deterministic.fill_uninitialized_memory:
        return
    state = _Fill(torch)
    undo.callback(state.fill, True)
    _fills.append(state)
    undo.callback(_fills.remove, state)

    def around(initialise: Callable[..., None]) -> Callable[..., None]:
        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            initialise(self, *args, **kwargs)
            if not torch.compiler.is_dynamo_compiling():
                for each in _fills:
                    each.built(self)

        return __init__

    wrap(torch.nn.Module, "__init__", around, undo)


def announcing(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the function under `backward` and `grad`."""

    def wrapper(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        for state in _fills:
            state.backward_begins(outputs)
        return run_backward(outputs, *args, **kwargs)

    return wrapper


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_relaxation.close)  # The thread that would end it does not exist there.
