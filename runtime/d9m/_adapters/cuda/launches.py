"""Judge the launches of the libraries that may hold a suspect kernel.

CUPTI calls Python for every launch in the process, or for none. So while all those libraries are idle, only the loading
of GPU code is watched, which is rare.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from d9m._adapters.cuda import EXTENSIONS, cupti, deferred, verdicts
from d9m._adapters.cuda.libraries import Library
from d9m._adapters.torch import origins
from d9m._core.scopes import ForkSafeLock
from d9m._core.uncompiled import uncompiled
from d9m._kernels import images, known, sass

_tuning = ForkSafeLock()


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
                deferred.hold(error, under_python=sys._getframe().f_back is not None)
    elif deferred.waiting and sys._getframe().f_back is not None:
        return deferred.trigger(_listen)
    return None


def _rescuing(previous: Callable[[Any], object]) -> Callable[[Any], object]:
    """A signal's handler runs in the next Python code, which is often the callback. Ctrl-C must not be lost there."""

    def hook(unraisable: Any) -> object:
        traceback = unraisable.exc_traceback
        if traceback is None or traceback.tb_frame.f_code is not _on_event.__code__ or not sys._getframe().f_back:
            return previous(unraisable)
        deferred.hold(unraisable.exc_value, under_python=True)
        return deferred.trigger(_listen)

    return hook


def _listen(on: bool) -> None:
    if (watch := _watch) is not None:
        watch.muted = not on
        for library in watch.libraries:
            library.idle = False  # Its code may be loaded while nothing is heard.
        watch.tune()
