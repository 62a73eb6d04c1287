"""Which guards are open in this process, and what each must put back.

Switches and seeds are two stacks of layers. A layer changes each module that the program has imported, now or later,
and keeps the means to undo that. Kernels are substituted while the top layer of switches asks for it.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import ModuleType

from d9m._adapters import DRAWS_ON_IMPORT, STREAMS, SUBSTITUTES, SWITCHES
from d9m._imports import ImportWatcher


@dataclass(eq=False)
class _Layer:
    seed: int | None = None
    substitute: bool = False
    undo: dict[str, ExitStack] = field(default_factory=dict)


@dataclass(eq=False)
class Scope:
    """One entry into a guard."""

    switches: _Layer
    streams: _Layer | None


_lock = threading.RLock()
_modules: dict[str, ModuleType] = {}
_switch_layers: list[_Layer] = []
_seed_layers = [_Layer()]  # The bottom layer is never closed. It holds a seed given outside any seeded guard.
_substituted: dict[str, ExitStack] = {}
_enabled: Scope | None = None


def open_scope(seed: int | None, substitute: bool) -> Scope:
    scope = Scope(_Layer(substitute=substitute), None if seed is None else _Layer(seed))
    _watcher.start()
    with _lock:
        _switch_layers.append(scope.switches)
        if scope.streams:
            _seed_layers.append(scope.streams)
        try:
            _cover()
        except BaseException:
            close_scope(scope)
            raise
    return scope


def close_scope(scope: Scope) -> None:
    with _lock, ExitStack() as steps:
        steps.callback(_watcher.stop)
        steps.callback(_settle_substitutes)
        steps.callback(_remove, _switch_layers, scope.switches)
        if scope.streams:
            steps.callback(_remove, _seed_layers, scope.streams)


def open_for_good(substitute: bool) -> None:
    """Open a scope that outlasts all others. It replaces the last such scope, so repeated calls pile nothing up."""
    global _enabled
    scope = open_scope(None, substitute)
    with _lock:
        previous, _enabled = _enabled, scope
        if previous:
            close_scope(previous)


def reseed(seed: int) -> None:
    """Seed every stream, until the innermost seeded guard ends if there is one."""
    _watcher.start()
    with _lock:
        layer = _seed_layers[-1]
        if layer.seed is not None:  # Otherwise this is the bottom layer's first seed, and it keeps the watch.
            _watcher.stop()
        layer.seed = seed
        for name in list(layer.undo):
            STREAMS[name](_modules[name], seed, ExitStack())
        _cover()


def _on_import(name: str, module: ModuleType) -> None:
    with _lock:
        _modules[name] = module
        _cover()


@contextmanager
def _undoing_draws(module: str) -> Iterator[None]:
    """Take back what an import draws, so that a seed gives the same numbers whether or not it was the first import."""
    streams = DRAWS_ON_IMPORT.get(module, ())
    with _lock:
        layer = _seed_layers[-1]
        seed = layer.seed
        saved = {name: ExitStack() for name in streams if name in layer.undo}
        if seed is not None:
            for name, undo in saved.items():
                STREAMS[name](_modules[name], seed, undo)
    try:
        yield
    finally:
        with _lock:
            if seed is not None and layer is _seed_layers[-1] and layer.seed == seed:
                for name in streams:
                    if name in saved:
                        saved[name].close()
                    elif name in _modules:  # It came with this import.
                        STREAMS[name](_modules[name], seed, ExitStack())


def _cover() -> None:
    """Apply each layer, from the bottom up, to the modules that it has not met."""
    for name, module in list(_modules.items()):
        for layer in _switch_layers:
            if name in SWITCHES and name not in layer.undo:
                SWITCHES[name](module, layer.undo.setdefault(name, ExitStack()))
        for layer in _seed_layers:
            if name in STREAMS and name not in layer.undo and layer.seed is not None:
                STREAMS[name](module, layer.seed, layer.undo.setdefault(name, ExitStack()))
    _settle_substitutes()


def _settle_substitutes() -> None:
    if _switch_layers and _switch_layers[-1].substitute:
        for name, module in list(_modules.items()):
            if name in SUBSTITUTES and name not in _substituted:
                SUBSTITUTES[name](module, _substituted.setdefault(name, ExitStack()))
        return
    with ExitStack() as steps:
        for name in list(_substituted):
            steps.push(_substituted.pop(name))


def _remove(layers: list[_Layer], layer: _Layer) -> None:
    index = layers.index(layer)
    del layers[index]
    if index < len(layers):
        # A later guard is still open. It keeps its settings, and inherits the older ones to put back.
        layers[index].undo.update(layer.undo)
        return
    with ExitStack() as steps:
        for undo in layer.undo.values():
            steps.push(undo)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


_watcher = ImportWatcher([*SWITCHES, *SUBSTITUTES, *STREAMS, *DRAWS_ON_IMPORT], _on_import, _undoing_draws)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)  # The thread that held it may not exist in the child.
