"""Judge a call of a hazardous operator: raise, warn, or let it run. This does not import torch."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any

from d9m._adapters.torch import hazards, mode, origins
from d9m._adapters.torch.hazards import Hazard
from d9m._core import frames, report, scopes, tables
from d9m._core.errors import NondeterminismError, Place, Refusal
from d9m._core.scopes import Policy

_state = threading.local()
_refusing: set[str] = set()  # The allowed operators that have refused to run in strict mode.


def is_excused() -> bool:
    """Whether this thread is inside an op that has been allowed or warned of, so that its kernels need no report."""
    return getattr(_state, "excused", False)


def policy() -> Policy | None:
    """The options for the running op. Autograd's thread follows the thread that ran the forward pass."""
    origin = origins.of_running_node() if len(scopes.OPEN) > 1 else None
    scope = scopes.current(origin.thread if origin else None)
    return scope.policy if scope else None


def check(hazard: Hazard, on_gpu: bool, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    options = policy()
    if options is None:
        return run()
    if not is_excused() and _is_foretold(hazard, on_gpu, options) and hazard.when(*args, **kwargs):
        if hazard.refusal:
            offend(hazard, args, hazards.foretold(hazard.refusal))
            return _excused(run)
        result = _excused(run)  # First, since our kernels leave bad arguments to torch's, whose error says more.
        offend(hazard, args, None)
        return result
    try:
        with mode.lock:
            return run()
    except RuntimeError as error:
        if isinstance(error, NondeterminismError) or (refusal := hazards.recognise(error)) is None:
            raise
        if not is_excused():
            offend(hazard, args, refusal, error)
    return _excused(run)


def check_custom(
    hazard: Hazard, mutates: bool, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """An extension's operator is made of other ops and kernels, and allowing it allows those.

    Other threads wait while the mode is relaxed, so that is kept for an operator that refuses to run without it, and
    for one that changes its arguments and so cannot be tried twice.
    """
    options = policy()
    if options is None or set(options.allow).isdisjoint(hazards.names(hazard)):
        return check(hazard, True, run, args, kwargs)
    if not mutates and hazard.ops not in _refusing:
        try:
            with _excusing():
                return run()
        except RuntimeError as error:
            if hazards.recognise(error) is None:
                raise
        _refusing.add(hazard.ops)
    return _excused(run)


def strictly(run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Wait until no other thread has the mode relaxed."""
    with mode.lock:
        return run()


def is_previewed(options: Policy) -> bool:
    """A dataset's code runs on the CPU on any machine."""
    if not options.preview:
        return False
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe(1)))
    return "torch.utils.data._utils.fetch" not in modules


def _is_foretold(hazard: Hazard, on_gpu: bool, options: Policy) -> bool:
    if on_gpu:
        # From 0.29 torchvision refuses in Python, which compiled code passes by.
        return bool(hazard.silent or (hazard.refusal and hazard.ops.startswith("torchvision::")))
    if (options.substitute and hazard.substituted) or not (hazard.refusal or hazard.silent):
        return False
    origin = origins.of_running_node() if hazard.forward else None
    return is_previewed(options) and not (origin and origin.detoured)


def offend(hazard: Hazard, args: tuple[Any, ...], refusal: Refusal | None, cause: Exception | None = None) -> None:
    place = origins.complete(Place(frames.here()), hazard.forward, args[0] if args else None)
    if refusal is None:
        what = "gradient" if "backward" in hazard.ops else "result"
        offence = tables.silent("torch", hazard.silent, f"may give another {what} on each run on CUDA")
    elif hazard.ops == "put_":  # It is an op of its own, and the backward pass of `take`.
        node = sys.modules["torch"]._C._current_autograd_node()
        offence = tables.explain(refusal, None, backward=type(node).__name__.startswith("TakeBackward"))
    else:
        offence = tables.explain(refusal, place.cause, backward=bool(hazard.forward))
    names = tuple(dict.fromkeys([*offence.names, *hazards.names(hazard)]))
    report.offend(offence._replace(names=names), place, cause)


def _excused(run: Callable[[], Any]) -> Any:
    """Run a kernel that torch may refuse, with `warn_only` for just that long."""
    results = []

    def call(element: float) -> float:
        results.append(run())
        return element

    with mode.relaxed(), _excusing():
        # Torch holds its warning back until one of its own functions returns. This one calls ours and returns.
        sys.modules["torch"].zeros(1, device="cpu").apply_(call)
    return results[0]


@contextmanager
def _excusing() -> Iterator[None]:
    """A backward pass in here stays in this thread. Autograd's own would lack the excuse, and wait for our lock."""
    before, _state.excused = is_excused(), True
    try:
        with sys.modules["torch"].autograd.set_multithreading_enabled(False):
            yield
    finally:
        _state.excused = before
