"""Put our code in torch's dispatcher: kernels that take the place of torch's, and watchers that call them.

The watchers check the hazardous operators, and note where their backward nodes are made.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from d9m._adapters.torch import checks, hazards, origins
from d9m._adapters.torch.hazards import HAZARDS, NEED_STRICT, Hazard
from d9m._core import report
from d9m._core.patches import wrap
from d9m._core.uncompiled import uncompiled
from d9m._ops.torch import routes
from d9m._ops.torch.dropin import TYPED_BY_OUT, Op, write

Watcher = Callable[[Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]  # Takes the call, and its arguments.

_CUDNN_TARGET_LIMIT = 256

_state = threading.local()
_awaited: dict[str, ExitStack] = {}  # The operators that `allow` names and that are not defined yet.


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


def _watch(name: str, key: str, watcher: Watcher, undo: ExitStack) -> None:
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


def check(library: str, preview: bool, _: ModuleType, undo: ExitStack) -> None:
    """Check a library's hazards on the GPU, or with `preview` on the CPU."""
    gpus = routes.built_devices()
    for hazard in _of(library):
        for device in {"CPU"} if preview else gpus | {"CPU"} if hazard.cpu_too else gpus:
            _check(hazard, device, device in gpus, undo)


def check_named(op: str, _: ModuleType, undo: ExitStack) -> None:
    """Check an operator that no table knows, so that it can be allowed."""
    namespace, name = op.split("::", 1)
    packet = getattr(getattr(torch.ops, namespace), name, None)
    if packet is None:
        # Under `d9mlint run` and in a spawned child the guard comes first, so no library can have defined it yet.
        if namespace == "aten" or not getattr(torch.__spec__, "_initializing", False):
            raise ValueError(f"`allow` names {op!r}, and PyTorch has no such operator. Is its library imported yet?")
        _awaited[op] = undo
        undo.callback(_awaited.pop, op, None)
        for kind in torch._ops.OpOverload, torch._ops.OpOverloadPacket:
            wrap(kind, "__call__", _checking_awaited, undo)
        return
    hazard = Hazard(" ".join(f"{op}.{overload}" for overload in packet.overloads()))
    judge = functools.partial(checks.check, hazard, True)
    if namespace != "aten":  # Torch's own run strictly first: they may have a deterministic kernel for some arguments.
        judge = functools.partial(
            checks.check_custom, hazard, any(each.is_mutable for each in packet._schemas.values())
        )
    for device in routes.built_devices() | {"CPU"}:
        for overload in hazard.ops.split():
            _watch(overload, device, judge, undo)


def keep_strict(_: ModuleType, undo: ExitStack) -> None:
    """Keep the ops that vary under `warn_only` out of the moments in which an allowed op runs."""
    for device in routes.built_devices():
        for op, prefix in NEED_STRICT.items():
            _watch(op, prefix + device, checks.strictly, undo)


def _checking_awaited(call: Callable[..., Any]) -> Callable[..., Any]:
    """An operator has its kernels by its first call, and not when it is defined."""

    @uncompiled
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _awaited:
            op = (self._overloadpacket if isinstance(self, torch._ops.OpOverload) else self)._qualified_op_name
            if undo := _awaited.pop(op, None):
                check_named(op, torch, undo)
        return call(self, *args, **kwargs)

    return __call__


def check_alerts(_: ModuleType, undo: ExitStack) -> None:
    """Check the refusals that are made in Python: by the compiler's shape functions, and by torchvision from 0.29."""
    # A build without CUDA may be one for MPS, where we replace none of torchvision's kernels.
    replaced = {each.refusal for each in _of("torchvision") if routes.built_devices()}
    replaced |= {each.refusal for each in HAZARDS if each.refusal.startswith("max_unpooling")}

    def around(alert: Callable[[str], None]) -> Callable[[str], None]:
        def judge(caller: str) -> None:
            policy = checks.policy()
            if caller.startswith(("median", "_histc")):  # The compiled code calls their kernels.
                return
            if policy is None:
                alert(caller)
            elif not (policy.substitute and caller in replaced):
                hazard = next((each for each in HAZARDS if each.refusal == caller), Hazard(""))
                checks.offend(hazard, (), hazards.foretold(caller))

        return judge

    wrap(torch._prims_common, "alert_not_deterministic", around, undo)


def trace_forward_ops(library: str, _: ModuleType, undo: ExitStack) -> None:
    for device in routes.built_devices() | {"CPU"}:
        for hazard in _of(library):
            if hazard.forward:
                _watch(hazard.forward, f"Autograd{device}", functools.partial(_note, hazard.forward), undo)
    if library == "aten":
        for overload in "IntList", "Tensor":
            _watch(f"ctc_loss.{overload}", "AutogradCPU", _note_cudnn_ctc, undo)


def _of(library: str) -> Iterator[Hazard]:
    return (each for each in HAZARDS if (each.ops.partition("::")[0] if "::" in each.ops else "aten") == library)


def _check(hazard: Hazard, device: str, on_gpu: bool, undo: ExitStack) -> None:
    for op in hazard.ops.split():
        for layout in hazard.layouts:
            _watch(op, layout + device, functools.partial(checks.check, hazard, on_gpu), undo)


def _note(op: str, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = run()
    first = result if isinstance(result, Tensor) else result[0]
    if first.grad_fn is not None and not origins.note_traced(op, first):
        origin = origins.now()
        called = origin.site.called if origin.site else ()
        # Since 2.13 `max_pool3d` has a deterministic detour, which it takes only when it returns indices.
        detoured = "max_pool3d_with_indices" in called and hasattr(torch._decomp.decompositions, op)
        origins.attach(first.grad_fn, origin._replace(detoured=detoured or getattr(_state, "cudnn", False)))
    return result


def _note_cudnn_ctc(run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The inner operator gets its targets as int64, so only this one can tell whether cuDNN would take the call."""
    _state.cudnn = _suits_cudnn(*args)
    try:
        return run()
    finally:
        _state.cudnn = False


def _suits_cudnn(scores: Tensor, targets: Tensor, frames: Any, lengths: Any, blank: int = 0, *more: Any) -> bool:
    if not torch.backends.cudnn.enabled or blank or scores.dtype != torch.float32 or scores.dim() != 3:
        return False
    if targets.dim() != 1 or targets.dtype != torch.int32 or not targets.is_contiguous():
        return False
    if any(type(each) not in (Tensor, list) for each in (scores, frames, lengths)):  # It is being traced.
        return False
    longest = min(len(scores), _CUDNN_TARGET_LIMIT - 1)
    return all(each == len(scores) for each in frames) and all(each <= longest for each in lengths)
