"""What the guard changes in PyTorch, beyond its switches."""

import functools
import importlib
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType

from d9m._adapters.torch import fill, setters
from d9m._adapters.torch.hazards import NAMES
from d9m._adapters.torch.versions import FLOOR, is_recent
from d9m._core import report
from d9m._core.options import Policy
from d9m._core.scopes import Hook

Install = Callable[[ModuleType, ExitStack], None]


def _ops(module: str, call: Callable[[ModuleType, ModuleType, ExitStack], None]) -> Install:
    """Give `call` a module of this package that imports torch, if this torch lets us into its dispatcher."""

    def install(imported: ModuleType, undo: ExitStack) -> None:
        if is_recent(sys.modules["torch"]):
            call(importlib.import_module(f"d9m._adapters.torch.{module}"), imported, undo)

    return install


def _substitute(overrides: ModuleType, torch: ModuleType, undo: ExitStack) -> None:
    overrides.install(undo)
    fill.limit_to_building(torch, undo)


def _checking(library: str, preview: bool) -> Install:
    return _ops("watchers", lambda watchers, _, undo: watchers.check(library, preview, undo))


def _tracing(library: str) -> Install:
    return _ops("watchers", lambda watchers, _, undo: watchers.trace_forward_ops(library, undo))


def _admit_age(needs_gpu: bool, what: str) -> Install:
    def install(torch: ModuleType, undo: ExitStack) -> None:
        if not is_recent(torch) and (not needs_gpu or torch.cuda.device_count()):
            report.unchecked(what, f"that needs PyTorch {FLOOR} or later, and this is {torch.__version__}")

    return install


HOOKS = [
    Hook("torch", setters.hold),
    Hook("torch._inductor.config", setters.hold_inductor),
    Hook("torch", _ops("overrides", _substitute), lambda policy: policy.substitute),
    Hook("torch", _checking("aten", preview=False)),
    Hook("torch", _checking("aten", preview=True), lambda policy: policy.preview and not policy.substitute),
    Hook("torch", _tracing("aten"), lambda policy: not policy.substitute),
    Hook("torchvision", _checking("torchvision", preview=False)),
    Hook(
        "torchvision", _checking("torchvision", preview=True), lambda policy: policy.preview and not policy.substitute
    ),
    Hook("torchvision", _tracing("torchvision"), lambda policy: not policy.substitute),
    Hook(
        "torchvision",
        _ops("overrides", lambda ops, _, undo: ops.install_torchvision(undo)),
        lambda policy: policy.substitute,
    ),
    Hook("torch", _ops("watchers", lambda watchers, _, undo: watchers.trace_custom_functions(undo))),
    Hook("torch", _ops("watchers", lambda watchers, _, undo: watchers.check_alerts(undo))),
    Hook(
        "torch", _ops("watchers", lambda watchers, _, undo: watchers.keep_strict(undo)), lambda policy: policy.lenient
    ),
    Hook("torch._inductor.codecache", _ops("compiler", lambda ops, module, undo: ops.key_cache(module, undo))),
    Hook("torch._inductor.lowering", _ops("compiler", lambda ops, module, undo: ops.lower_scans(module, undo))),
    Hook("torch", _admit_age(True, "the ops that vary in PyTorch's deterministic mode with no error")),
    Hook("torch", _admit_age(False, "PyTorch's ops for `preview`"), lambda policy: policy.preview),
    Hook(
        "torch",
        _admit_age(False, 'PyTorch\'s refusals against `allow` and `mode="warn"`, so they still raise'),
        lambda policy: policy.lenient,
    ),
]


def hooks_for(policy: Policy) -> list[Hook]:
    """Hooks on the operators that `allow` names and no table knows."""
    operators = (name for name in policy.allow if "::" in name and not name.startswith("kernel:"))
    return [_named(name) for name in operators if name not in NAMES]


@functools.cache
def _named(op: str) -> Hook:
    return Hook("torch", _ops("watchers", lambda watchers, _, undo: watchers.check_named(op, undo)))
