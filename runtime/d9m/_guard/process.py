"""Open and close guards, and keep what each must put back.

Switches and seeds are two stacks of layers. A layer changes each module that the program has imported, now or later,
and keeps the means to undo that. Hooks belong to no layer: each is in place while some thread's guard wants it.
"""

import atexit
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import ModuleType

from d9m import _unseeded
from d9m._adapters.registry import DRAWS_ON_IMPORT, HOOKS, STREAMS, SWITCHES, hooks_for
from d9m._core import report, scopes
from d9m._core.imports import ImportWatcher
from d9m._core.locks import ForkSafeLock
from d9m._core.options import Policy
from d9m._core.scopes import Hook, Scope


@dataclass(eq=False)
class _Layer:
    scope: Scope | None = None
    seed: int | None = None
    children: int = 0  # The processes that have been given a seed derived from this one.
    undo: dict[str, ExitStack] = field(default_factory=dict)


_lock = ForkSafeLock()
_modules: dict[str, ModuleType] = {}
_switch_layers: list[_Layer] = []
_seed_layers = [_Layer()]  # The bottom layer is never closed. It holds a seed given outside any seeded guard.
_hooked: dict[Hook, ExitStack] = {}
_enabled: Scope | None = None


def open_scope(seed: int | None, policy: Policy, imposing: bool = False) -> Scope:
    _watcher.start(last_word=seed is not None)
    with _lock:
        for outer in scopes.OPEN:
            if outer.imposing:
                policy = policy.under(outer.policy)
        scope = Scope(policy, seed, imposing)
        scopes.OPEN.append(scope)
        _switch_layers.append(_Layer(scope))
        if seed is not None:
            if seed_in_force() is None:
                _unseeded.remember()
            _seed_layers.append(_Layer(scope, seed))
        try:
            _cover()
        except BaseException:
            close_scope(scope)
            raise
    return scope


def close_scope(scope: Scope) -> None:
    with _lock, ExitStack() as steps:
        scopes.OPEN.remove(scope)
        steps.callback(_watcher.stop)
        steps.callback(_remove, _switch_layers, scope)
        steps.callback(_settle_hooks)  # Before the switches, which some hooks hold.
        if scope.seed is not None:
            steps.callback(_remove, _seed_layers, scope)
    report.summarise(scope)


def open_for_good(policy: Policy) -> None:
    """Open a scope that outlasts all others. It replaces the last such scope, so repeated calls pile nothing up."""
    global _enabled
    scope = open_scope(None, policy)
    with _lock:
        previous, _enabled = _enabled, scope
        if previous:
            scope.told, scope.offences, previous.offences = previous.told, previous.offences, scope.offences
            close_scope(previous)


def seed_in_force() -> int | None:
    return _seed_layers[-1].seed


def number_child() -> tuple[int, int] | None:
    """The seed in force, and how many processes have started under it, this one included."""
    layer = _seed_layers[-1]
    if layer.seed is None:
        return None
    layer.children += 1
    return layer.seed, layer.children


def reseed(seed: int) -> None:
    """Seed every stream, until the innermost seeded guard ends if there is one."""
    _watcher.start(last_word=True)
    with _lock:
        layer = _seed_layers[-1]
        if layer.seed is not None:  # Otherwise this is the bottom layer's first seed, and it keeps the watch.
            _watcher.stop()
        layer.seed, layer.children = seed, 0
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
    _settle_hooks()


def _settle_hooks() -> None:
    wanted = [hook for policy in scopes.policies() for hook in hooks_for(policy) if hook.module in _modules]
    with ExitStack() as steps:
        for hook in [each for each in _hooked if each not in wanted]:
            steps.push(_hooked.pop(hook))
    for hook in wanted:
        if hook not in _hooked:  # Installing one may import a module, and so install the others.
            _install(hook, _hooked.setdefault(hook, ExitStack()))


def _install(hook: Hook, undo: ExitStack) -> None:
    """Hooks use private names, which a new release may have changed. The rest of the guard then still works."""
    try:
        hook.install(_modules[hook.module], undo)
    except (AttributeError, ImportError, LookupError, TypeError) as error:
        report.unchecked(f"all of this release of `{hook.module}`", f"one of its hooks failed with {error!r}")


def _remove(layers: list[_Layer], scope: Scope) -> None:
    index = [each.scope for each in layers].index(scope)
    layer = layers[index]
    del layers[index]
    if index < len(layers):
        # A later guard is still open. It keeps its settings, and inherits the older ones to put back.
        layers[index].undo.update(layer.undo)
        return
    with ExitStack() as steps:
        for undo in layer.undo.values():
            steps.push(undo)


@atexit.register
def _summarise_open_scopes() -> None:
    for scope in scopes.OPEN:
        report.summarise(scope)


_watcher = ImportWatcher(
    [*SWITCHES, *STREAMS, *DRAWS_ON_IMPORT, *(hook.module for hook in HOOKS)], _on_import, _undoing_draws
)
