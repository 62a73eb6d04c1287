"""Open and close guards. A patch belongs to none of them: it is in place while some thread's guard wants it."""

import atexit
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack

from d9m._adapters import registry
from d9m._adapters.torch import patches as torch_patches
from d9m._core import draws, report, scopes, streams
from d9m._core.frames import callers
from d9m._core.keys import Key
from d9m._core.patches import Patch, Patcher, lock
from d9m._core.scopes import Policy, Scope

spawned_with: Key = ()  # The key that a spawned child got from its parent.

_enabled: Scope | None = None


def open_scope(seed: int | None, policy: Policy, imposing: bool = False) -> Scope:
    for outer in list(scopes.OPEN):
        if outer.imposing:
            policy = policy.under(outer.policy)
    scope = Scope(policy, imposing)
    patcher.start()
    scopes.OPEN.append(scope)
    try:
        if seed is not None:
            streams.push(scope, seed)
        patcher.settle()
    except BaseException:
        close_scope(scope)
        raise
    return scope


def close_scope(scope: Scope) -> None:
    with lock, ExitStack() as steps:
        scopes.OPEN.remove(scope)
        steps.callback(patcher.stop)
        steps.callback(patcher.settle)
        steps.callback(streams.pop, scope)
        if not scopes.OPEN:
            draws.end_watches()
    report.summarise(scope)


def open_for_good(policy: Policy, seed: int | None = None) -> None:
    """Open a scope that outlasts all others. It replaces the last such scope, so repeated calls pile nothing up."""
    global _enabled
    scope = open_scope(None, policy)
    with lock:
        previous, _enabled = _enabled, scope
        if previous:
            scope.told, scope.offences, previous.offences = previous.told, previous.offences, scope.offences
            close_scope(previous)
    if seed is not None:
        reseed(seed)


def reseed(seed: int) -> None:
    """Each spawned child runs the top level of the main module again. A seed there must not make them all alike."""
    streams.reseed(seed, spawned_with if "runpy" in callers() else ())
    patcher.settle()


def inherit(key: Key, spared: Collection[str] = ()) -> None:
    """Give a child process, or its next task, streams of its own."""
    was_seeded = streams.is_seeded()
    streams.assign(key, {}, spared=spared, child=True)
    if not was_seeded:
        patcher.settle()


def _wanted(is_due: Callable[[Patch], bool]) -> Iterator[Patch]:
    for policy in scopes.policies():
        yield from (
            each for each in [*patcher.patches, *torch_patches.named(policy)] if is_due(each) and each.wanted(policy)
        )


@atexit.register
def _summarise_open_scopes() -> None:
    for scope in scopes.OPEN:
        report.summarise(scope)


patcher = Patcher(registry.PATCHES, _wanted)
