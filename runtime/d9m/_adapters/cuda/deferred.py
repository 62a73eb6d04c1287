"""Raise an error that arose in a callback from C, which cannot raise it.

* Under a Python frame, the error is raised there as soon as the C call returns, in the way of `KeyboardInterrupt`.
* In a backward pass with no such frame, it is raised by `backward()`.
* Otherwise it is shown as a warning, and raised at the next chance: a launch from Python, or the guard's end.
"""

import contextlib
import ctypes
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Hashable

from d9m._core.errors import NondeterminismWarning

# The first error for each thread, for each backward pass, and under `None` for whoever can take it.
waiting: dict[Hashable, BaseException] = {}

_interrupted: set[int] = set()
_interrupt = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


def hold(error: BaseException, under_python: bool) -> None:
    if under_python:
        waiting.setdefault(threading.get_ident(), error)
    elif not _raise_after_backward(error) and waiting.setdefault(None, error) is error:
        with contextlib.suppress(NondeterminismWarning):  # If warnings are errors, nobody could catch this one.
            warnings.warn_explicit(str(error), NondeterminismWarning, "d9m", 0)


def trigger(listen: Callable[[bool], object]) -> object:
    """Return this from the callback, and a waiting error is raised by the next Python code that the thread runs.

    That must not be the callback. So `listen` silences it until then, and the interrupt is set only when `ctypes` drops
    the result, by a finaliser that runs no Python code.
    """
    thread = threading.get_ident()
    if thread not in waiting:
        if (stray := waiting.pop(None, None)) is None:
            return None
        waiting[thread] = stray
    error = waiting[thread].with_traceback(None)

    def deliver(*_: object) -> BaseException:
        if waiting.get(thread) is error:
            del waiting[thread]
            _interrupted.discard(thread)
            if not _interrupted:
                listen(True)
        return error

    _interrupted.add(thread)
    listen(False)
    # An interrupt is a class, which Python calls to get the exception.
    kind = type(type(error).__name__, (type(error),), {"__new__": deliver, "__module__": type(error).__module__})
    finaliser = staticmethod(functools.partial(_interrupt, thread, kind))
    return type("Trigger", (), {"__del__": finaliser})()


def raise_any() -> None:
    errors = list(waiting.values())
    waiting.clear()
    _interrupted.clear()
    if errors:
        raise errors[0].with_traceback(None)


def _raise_after_backward(error: BaseException) -> bool:
    def finish() -> None:
        if (held := waiting.pop(key, None)) is not None:
            raise held.with_traceback(None)

    try:
        torch = sys.modules["torch"]
        key = "backward", torch._C._current_graph_task_id()
        if key not in waiting:
            torch.autograd.Variable._execution_engine.queue_callback(finish)
            waiting[key] = error
    except (KeyError, AttributeError, RuntimeError):  # The last means that this thread is in no backward pass.
        return False
    return True
