"""Put the checks on hazardous operators, and note where their backward nodes are made."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from d9m._adapters.torch import checks, dispatcher, hazards, origins
from d9m._adapters.torch.hazards import HAZARDS, NEED_STRICT, Hazard
from d9m._core.patches import wrap
from d9m._core.uncompiled import uncompiled
from d9m._ops.torch import routes

_CUDNN_TARGET_LIMIT = 256

_state = threading.local()
_awaited: dict[str, ExitStack] = {}  # The operators that `allow` names and that are not defined yet.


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
            dispatcher.watch(overload, device, judge, undo)


def keep_strict(_: ModuleType, undo: ExitStack) -> None:
    """Keep the ops that vary under `warn_only` out of the moments in which an allowed op runs."""
    for device in routes.built_devices():
        for op, prefix in NEED_STRICT.items():
            dispatcher.watch(op, prefix + device, checks.strictly, undo)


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
                dispatcher.watch(hazard.forward, f"Autograd{device}", functools.partial(_note, hazard.forward), undo)
    if library == "aten":
        for overload in "IntList", "Tensor":
            dispatcher.watch(f"ctc_loss.{overload}", "AutogradCPU", _note_cudnn_ctc, undo)


def _of(library: str) -> Iterator[Hazard]:
    return (each for each in HAZARDS if (each.ops.partition("::")[0] if "::" in each.ops else "aten") == library)


def _check(hazard: Hazard, device: str, on_gpu: bool, undo: ExitStack) -> None:
    for op in hazard.ops.split():
        for layout in hazard.layouts:
            dispatcher.watch(op, layout + device, functools.partial(checks.check, hazard, on_gpu), undo)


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
