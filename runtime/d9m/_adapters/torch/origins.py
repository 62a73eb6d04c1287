"""The forward line and the module behind a node of the autograd graph. This does not import torch."""

import re
import sys
import threading
import weakref
from collections import OrderedDict
from contextlib import ExitStack
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from d9m._core import frames as _frames
from d9m._core.errors import Place
from d9m._core.frames import Site
from d9m._core.uncompiled import uncompiled

_KEY = "_d9m_origin"
_KEPT = 4096


class Origin(NamedTuple):
    site: Site | None
    modules: tuple["weakref.ref[Any]", ...] | str  # The innermost and the outermost that were running, or a path.
    thread: int
    detoured: bool = False  # On a GPU the call would have gone to another operator, which is deterministic.


# A compiled graph is one node, so the ops in it are told apart by their operator and the shape of their result.
_traced: dict[str, dict[str, Origin]] = {}
_launched: OrderedDict[int, Origin] = OrderedDict()  # By the node's sequence number.


def now() -> Origin:
    """Weak references keep a module that holds on to its output from making a cycle through the graph."""
    return Origin(_frames.here(), tuple(map(weakref.ref, _running_modules())), threading.get_ident())


def attach(node: Any, origin: Origin) -> None:
    _notes(node)[_KEY] = origin


def trace_custom_functions(torch: ModuleType, undo: ExitStack) -> None:
    """Torch makes the node of a custom function by calling its class. `apply` is left alone: the compiler knows it."""

    @uncompiled
    def __init__(node: Any, *args: Any, **kwargs: Any) -> None:
        if torch.is_grad_enabled():
            attach(node, now())

    base = torch.autograd.function.BackwardCFunction
    if "__init__" not in vars(base):
        base.__init__ = __init__
        undo.callback(delattr, base, "__init__")


def note_launch() -> None:
    """Keep the line of an extension's launch, if it may be the forward pass of a node that C++ has just made."""
    torch = sys.modules.get("torch")
    if torch is not None and not torch.is_grad_enabled() and running_node() is None:
        _launched.setdefault(torch.autograd._get_sequence_nr() - 1, now())
        if len(_launched) > _KEPT:
            _launched.popitem(last=False)


def note_traced(op: str, result: Any) -> bool:
    """If the compiler is tracing `op`, keep its line."""
    if origin := _being_traced():
        _traced.setdefault(op, {})[str(result.shape)] = origin
    return origin is not None


def running_node() -> Any:
    current = getattr(getattr(sys.modules.get("torch"), "_C", None), "_current_autograd_node", None)
    return current and current()


def of_running_node(forward: str = "", grad: Any = None) -> Origin | None:
    """In a backward pass, where the running node was made. `forward` and `grad` pick an op in a compiled graph."""
    if (node := running_node()) is None:
        return None
    origin: Origin | None = _notes(node).get(_KEY)
    if origin is None and _launched and "CppNode<" in node.name():
        return _launched.get(node._sequence_nr())
    if type(node).__name__ == "CompiledFunctionBackward" and (lines := _traced.get(forward)):
        traced = lines.get(str(getattr(grad, "shape", None))) or next(reversed(lines.values()))
        return traced._replace(thread=(origin or traced).thread)
    return origin


def complete(place: Place, forward: str = "", grad: Any = None) -> Place:
    if "torch.nn.modules.module" not in sys.modules:
        return place
    if traced := _being_traced():
        return Place(traced.site or place.site, module=_path(traced))
    origin = of_running_node(forward, grad)
    if running_node() is not None and (not place.site or _frames.owner(place.site.file) is not _frames.Owner.USER):
        place = _of_waiting_thread(origin) or place
    if origin is None or _is_recomputing(place.site):
        return place._replace(module=_path(now()))
    return Place(place.site, origin.site, _path(origin), origin.thread)


def _of_waiting_thread(origin: Origin | None) -> Place | None:
    """Autograd's thread for a GPU has no line of the user's, but the thread that waits for it has."""
    stacks = sys._current_frames().items()
    waiting = {thread: frame for thread, frame in stacks if frame.f_code.co_name == "_engine_run_backward"}
    thread = origin.thread if origin and origin.thread in waiting else next(iter(waiting), None)
    return None if thread is None else Place(_frames.here(waiting[thread]), thread=thread)


def _is_recomputing(site: Site | None) -> bool:
    """Whether a checkpoint is running the user's forward code again, inside the backward pass."""
    return site is not None and "_engine_run_backward" not in site.called and sys.modules["torch"].is_grad_enabled()


def _notes(node: Any) -> dict[str, Any]:
    # The node of a custom function has no metadata until its forward pass has begun.
    notes: dict[str, Any] = vars(node) if hasattr(node, "_forward_cls") else node.metadata
    return notes


def _running_modules() -> list[Any]:
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "_call_impl":
            frames.append(frame)
        frame = frame.f_back
    found = (each.f_locals.get("self") for each in frames[:1] + frames[-1:])
    return [each for each in found if hasattr(each, "named_modules")]


def _being_traced() -> Origin | None:
    current = getattr(sys.modules.get("torch._dynamo.utils"), "get_current_node", None)
    node = current and current()
    if node is None:
        return None
    path, _ = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
    path = ".".join(re.findall(r"\w+", re.sub(r"^[LG]\[|\b_modules\b|\bgetattr\b|\bL\[", "", path)))
    site = _frames.site_among(_frames.quoted_in(node.meta.get("stack_trace") or ""))
    called = getattr(node.target, "__name__", str(node.target))
    return Origin(site and site._replace(called=(called, *site.called)), path, threading.get_ident())


def _path(origin: Origin) -> str | None:
    if isinstance(origin.modules, str):
        return origin.modules or None
    modules = [module for each in origin.modules if (module := each()) is not None]
    if not modules:
        return None
    inner, outer = modules[0], getattr(modules[-1], "_orig_mod", modules[-1])
    for name, module in outer.named_modules(prefix=type(outer).__name__):
        if module is inner:
            return str(name)
    return type(inner).__name__
