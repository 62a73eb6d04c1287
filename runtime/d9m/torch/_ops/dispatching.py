"""Override kernels in torch's dispatcher."""

import threading
import warnings
from typing import Any

import torch

from d9m.torch._ops.dropin import TYPED_BY_OUT, Op, write
from d9m.torch._ops.registry import uncompiled

Slot = tuple[str, str]  # An op and a dispatch key.

_kernels: dict[Slot, Op] = {}
_registered: dict[Slot, Any] = {}  # A registered slot with no kernel passes its calls on to torch's.


def override(name: str, key: str, kernel: Op) -> None:
    """Send an op's calls to `kernel`, if this build of torch has the op for `key`."""
    slot = name, key
    _kernels[slot] = kernel
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
    if slot in _registered or op is None or not torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), key):
        return
    replacement = _adapt(op, slot, torch.library.get_kernel(op, key))
    _registered[slot] = library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(op, replacement, key, with_keyset=True, allow_override=True)


def withdraw() -> None:
    """End all overrides. Torch frees a kernel even if it is running, so with other threads about, ours stay idle."""
    _kernels.clear()
    if threading.active_count() == 1:
        while _registered:
            _registered.popitem()[1]._destroy()


def _adapt(op: Any, slot: Slot, original: Any) -> Op:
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
        if (kernel := _kernels.get(slot)) is not None:
            with torch.no_grad(), torch._C._DisableAutocast():  # Both have had their turn.
                if (result := serve(kernel, args, dict(kwargs))) is not NotImplemented:
                    return result
        return original.call_boxed(keys, *args, **kwargs)

    return replacement
