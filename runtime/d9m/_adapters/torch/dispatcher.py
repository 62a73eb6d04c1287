"""Put our code in torch's dispatcher: kernels that take the place of torch's, and watchers that call them."""

import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from d9m._adapters.torch import checks
from d9m._core import report
from d9m._core.uncompiled import uncompiled
from d9m._ops.torch import routes
from d9m._ops.torch.dropin import TYPED_BY_OUT, Op, write

Watcher = Callable[[Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]  # Takes the call, and its arguments.


@dataclass
class _Slot:
    """An op at one dispatch key. The last of each list serves, and with neither, calls go on to torch's kernel."""

    op: Any
    library: Any
    taken_for: ExitStack
    kernels: list[Op] = field(default_factory=list)
    watchers: list[Watcher] = field(default_factory=list)


_slots: dict[tuple[str, str], _Slot] = {}


def override(name: str, key: str, kernel: Op, undo: ExitStack) -> None:
    """Send an op's calls to `kernel` wherever the guard substitutes, if this build of torch has the op for `key`."""
    if slot := _take(name, key, undo):
        slot.kernels.append(kernel)
        undo.callback(slot.kernels.remove, kernel)


def watch(name: str, key: str, watcher: Watcher, undo: ExitStack) -> None:
    """Have `watcher` make the calls that go to torch's kernel."""
    if slot := _take(name, key, undo):
        slot.watchers.append(watcher)
        undo.callback(slot.watchers.remove, watcher)


def _take(name: str, key: str, undo: ExitStack) -> _Slot | None:
    if (name, key) not in _slots:
        namespace, _, rest = name.rpartition("::")
        packet, _, overload = rest.partition(".")
        op = getattr(getattr(getattr(torch.ops, namespace or "aten"), packet, None), overload or "default", None)
        if op is None or not torch._C._dispatch_has_kernel(op.name()):
            return None
        if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), key):
            return None
        _slots[name, key] = slot = _Slot(op, _library(op.namespace, undo), undo)
        replacement = _adapt(op, slot, torch.library.get_kernel(op, key))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            slot.library.impl(op, replacement, key, with_keyset=True, allow_override=True)
        op._dispatch_cache.clear()  # The compiler keeps the key that it found for an op, and would pass ours by.
    undo.callback(_give_back)
    return _slots[name, key]


def _library(namespace: str, undo: ExitStack) -> Any:
    """Slots that are taken together share one. Each is slow to make, and torch never frees the name of its file."""
    shared = (slot.library for slot in _slots.values() if slot.taken_for is undo and slot.library.ns == namespace)
    return next(shared, None) or torch.library.Library(namespace, "IMPL")


def _give_back() -> None:
    """Torch frees a kernel even if it is running, so with other threads about, ours stay there, idle."""
    if threading.active_count() == 1:
        busy = {slot.library for slot in _slots.values() if slot.kernels or slot.watchers}
        idle = [_slots.pop(name) for name, slot in list(_slots.items()) if slot.library not in busy]
        for library in {slot.library for slot in idle}:
            library._destroy()
        for slot in idle:
            slot.op._dispatch_cache.clear()


def _adapt(op: Any, slot: _Slot, original: Any) -> Op:
    """Give a kernel the op's way of returning its results, and torch's kernel to fall back on."""
    outs = [argument.name for argument in op._schema.arguments if argument.is_out]
    name = op._schema.name.removeprefix("aten::")

    def serve(kernel: Op, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        targets = [options.pop(each) for each in outs] or ([args[0]] if name.endswith("_") else [])
        if any(target.layout != torch.strided for target in targets):
            return NotImplemented
        if outs and name in TYPED_BY_OUT and options.get("dtype") is None:
            options["dtype"] = targets[0].dtype
        result = kernel(*args, **options)
        if result is NotImplemented or not targets or result is targets[0]:
            return result
        if len(targets) > 1:
            return tuple(map(write, targets, result))
        return write(targets[0], result) if outs or targets[0].shape == result.shape else NotImplemented

    @uncompiled
    def replacement(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if routes.trial.name:  # A proof asks for the original.
            return original.call_boxed(keys, *args, **kwargs)
        # Slices, as another thread may close its guard at any time.
        for kernel in slot.kernels[-1:]:
            if (policy := checks.policy()) and policy.substitute:
                with torch.no_grad(), torch._C._DisableAutocast():  # Both have had their turn.
                    try:
                        if (result := serve(kernel, args, dict(kwargs))) is not NotImplemented:
                            return result
                    except (AttributeError, ImportError) as error:  # Torch's kernel is then judged as any other.
                        report.unchecked(f"its replacement of `{name}`", f"this release of `torch` gave {error!r}")
        for watcher in slot.watchers[-1:]:
            return watcher(lambda: original.call_boxed(keys, *args, **kwargs), args, kwargs)
        return original.call_boxed(keys, *args, **kwargs)

    return replacement
