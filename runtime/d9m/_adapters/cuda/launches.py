"""Judge the launches of the libraries that may hold a suspect kernel.

CUPTI calls Python for every launch in the process, or for none. So while all those libraries are idle, only the loading
of GPU code is watched, which is rare.

A callback from C cannot raise an error, so it is held:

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
from contextlib import ExitStack
from typing import Any

from d9m._adapters.cuda import EXTENSIONS, cupti, verdicts
from d9m._adapters.cuda.verdicts import Library
from d9m._adapters.torch import origins
from d9m._core.errors import NondeterminismWarning
from d9m._core.scopes import ForkSafeLock
from d9m._core.uncompiled import uncompiled
from d9m._kernels import images, known, sass

_tuning = ForkSafeLock()

# The first error for each thread, for each backward pass, and under `None` for whoever can take it.
_waiting: dict[Hashable, BaseException] = {}

_interrupted: set[int] = set()
_interrupt = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


class _Watch:
    def __init__(self) -> None:
        self.libraries: list[Library] = []
        self.generations: list[int] = []
        self.owners: dict[bytes, list[Library]] = {}  # For each kernel that has been launched.
        self.hears_modules = False  # A load has been reported, so this driver and this CUPTI do report them.
        self.muted = False
        known.spellings("_Z")  # Its first call loads a library, which a callback must not do.
        self.subscription = cupti.Subscription(_on_event)

    def tune(self) -> None:
        with _tuning:
            self.libraries = [each for each in self.libraries if each.worries_any]
            idle = [each.idle for each in self.libraries]
            launches = bool(idle) and not (all(idle) and self.hears_modules)
            self.subscription.listen(launches and not self.muted, modules=any(idle) and not self.muted)

    def on_module(self, address: int) -> None:
        """The driver may hold its locks here, so this reads no library."""
        try:
            if kernels := sass.Cubin(cupti.loaded_cubin(address)).kernels:
                for library in self.libraries:
                    library.idle = library.idle and not images.holds(library.path, kernels)
                self.hears_modules = True
        except Exception:  # It may have been anyone's.
            for library in self.libraries:
                library.idle = False
        self.tune()

    def on_launch(self, symbol: bytes) -> None:
        name = symbol.decode()
        if symbol not in self.owners:
            self.owners[symbol] = [each for each in self.libraries if self._claims(each, name)]
        for library in self.owners[symbol]:
            if evidence := library.verdict.suspects.get(name):
                return verdicts.launched(name, evidence, library=library.name)
            origins.note_launch()

    def _claims(self, library: Library, name: str) -> bool:
        if name not in library.verdict.suspects and not images.holds(library.path, [name]):
            return False
        library.idle = False
        if library.verdict == images.UNREAD:
            library.read(self.generations)
            verdicts.enforce(library.verdict._replace(suspects={}), f"the kernels of `{library.name}`")
            self.tune()
        return True


_watch: _Watch | None = None
_undo = ExitStack()


def watch(libraries: list[Library], generations: list[int]) -> bool:
    """Return whether this call began the watch."""
    global _watch
    if begins := _watch is None:
        _watch = _Watch()
        _undo.callback(_watch.subscription.close)
        previous, sys.unraisablehook = sys.unraisablehook, (hook := _rescuing(sys.unraisablehook))

        @_undo.callback
        def restore() -> None:
            if sys.unraisablehook is hook:
                sys.unraisablehook = previous

    assert _watch is not None
    with _tuning:
        _watch.libraries, _watch.generations, _watch.owners = libraries, generations, {}
        _watch.tune()
    return begins


def stop() -> None:
    global _watch
    _watch = None
    _undo.close()


@uncompiled
def _on_event(_: None, domain: int, function: int, address: int) -> object:
    if (watch := _watch) is None:
        return None
    if domain == cupti.RESOURCE:
        watch.on_module(address)
    elif (call := cupti.Call.from_address(address)).callbackSite == cupti.ENTER:
        if (symbol := call.symbolName) and watch.owners.get(symbol, True):
            try:
                with verdicts.fail_safe(EXTENSIONS):
                    watch.on_launch(symbol)
            except Exception as error:
                _hold(error, under_python=sys._getframe().f_back is not None)
    elif _waiting and sys._getframe().f_back is not None:
        return _trigger()
    return None


def _rescuing(previous: Callable[[Any], object]) -> Callable[[Any], object]:
    """A signal's handler runs in the next Python code, which is often the callback. Ctrl-C must not be lost there."""

    def hook(unraisable: Any) -> object:
        traceback = unraisable.exc_traceback
        if traceback is None or traceback.tb_frame.f_code is not _on_event.__code__ or not sys._getframe().f_back:
            return previous(unraisable)
        _hold(unraisable.exc_value, under_python=True)
        return _trigger()

    return hook


def _listen(on: bool) -> None:
    if (watch := _watch) is not None:
        watch.muted = not on
        for library in watch.libraries:
            library.idle = False  # Its code may be loaded while nothing is heard.
        watch.tune()


def _hold(error: BaseException, under_python: bool) -> None:
    if under_python:
        _waiting.setdefault(threading.get_ident(), error)
    elif not _raise_after_backward(error) and _waiting.setdefault(None, error) is error:
        with contextlib.suppress(NondeterminismWarning):  # If warnings are errors, nobody could catch this one.
            warnings.warn_explicit(str(error), NondeterminismWarning, "d9m", 0)


def _trigger() -> object:
    """Return this from the callback, and a waiting error is raised by the next Python code that the thread runs.

    That must not be the callback. So `_listen` silences it until then, and the interrupt is set only when `ctypes`
    drops the result, by a finaliser that runs no Python code.
    """
    thread = threading.get_ident()
    if thread not in _waiting:
        if (stray := _waiting.pop(None, None)) is None:
            return None
        _waiting[thread] = stray
    error = _waiting[thread].with_traceback(None)

    def deliver(*_: object) -> BaseException:
        if _waiting.get(thread) is error:
            del _waiting[thread]
            _interrupted.discard(thread)
            if not _interrupted:
                _listen(True)
        return error

    _interrupted.add(thread)
    _listen(False)
    # An interrupt is a class, which Python calls to get the exception.
    kind = type(type(error).__name__, (type(error),), {"__new__": deliver, "__module__": type(error).__module__})
    finaliser = staticmethod(functools.partial(_interrupt, thread, kind))
    return type("Trigger", (), {"__del__": finaliser})()


def raise_waiting() -> None:
    errors = list(_waiting.values())
    _waiting.clear()
    _interrupted.clear()
    if errors:
        raise errors[0].with_traceback(None)


def _raise_after_backward(error: BaseException) -> bool:
    def finish() -> None:
        if (held := _waiting.pop(key, None)) is not None:
            raise held.with_traceback(None)

    try:
        torch = sys.modules["torch"]
        key = "backward", torch._C._current_graph_task_id()
        if key not in _waiting:
            torch.autograd.Variable._execution_engine.queue_callback(finish)
            _waiting[key] = error
    except (KeyError, AttributeError, RuntimeError):  # The last means that this thread is in no backward pass.
        return False
    return True
