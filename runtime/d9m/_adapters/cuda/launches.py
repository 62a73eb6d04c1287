"""Judge each launch that CUPTI reports."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from d9m._adapters.cuda import EXTENSIONS, cupti, deferred, verdicts
from d9m._core.uncompiled import uncompiled

suspects: dict[bytes, tuple[str, str]] = {}  # By symbol as CUPTI gives it, the symbol and the evidence.

_subscription: cupti.Subscription | None = None
_undo = ExitStack()


def start() -> bool:
    """Return whether this call began the watch."""
    global _subscription
    if _subscription is not None:
        return False
    _subscription = cupti.Subscription(_on_launch)
    _undo.callback(_subscription.close)
    previous, sys.unraisablehook = sys.unraisablehook, (hook := _rescuing(sys.unraisablehook))

    @_undo.callback
    def restore() -> None:
        if sys.unraisablehook is hook:
            sys.unraisablehook = previous

    return True


def stop() -> None:
    global _subscription
    _subscription = None
    _undo.close()


@uncompiled
def _on_launch(_: None, domain: int, function: int, address: int) -> object:
    call = cupti.Call.from_address(address)
    if call.callbackSite == cupti.ENTER:
        if call.symbolName in suspects:
            try:
                with verdicts.fail_safe(EXTENSIONS):
                    verdicts.launched(*suspects[call.symbolName])
            except Exception as error:
                deferred.hold(error, under_python=sys._getframe().f_back is not None)
    elif deferred.waiting and sys._getframe().f_back is not None:
        return deferred.trigger(_listen)
    return None


def _rescuing(previous: Callable[[Any], object]) -> Callable[[Any], object]:
    """A signal's handler runs in the next Python code, which is often the callback. Ctrl-C must not be lost there."""

    def hook(unraisable: Any) -> object:
        traceback = unraisable.exc_traceback
        if traceback is None or traceback.tb_frame.f_code is not _on_launch.__code__ or not sys._getframe().f_back:
            return previous(unraisable)
        deferred.hold(unraisable.exc_value, under_python=True)
        return deferred.trigger(_listen)

    return hook


def _listen(on: bool) -> None:
    if (subscription := _subscription) is not None:
        subscription.listen(on)
