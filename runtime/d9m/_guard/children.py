"""Pass the guard on to child processes. A forked child has it already; a spawned one gets it with its first message."""

import hashlib
import importlib
import os
import random  # It reseeds itself after a fork, and must do that before we seed it.
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from d9m._core import scopes
from d9m._core.options import Policy
from d9m._core.patches import wrap
from d9m._core.scopes import Hook, Scope

_forking_seed: int | None = None


class _Call:
    """Is made when it is unpickled."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _Inheritance:
    """Takes its seed when it is pickled, since starting a fork server makes one that is never sent."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __reduce__(self) -> tuple[Any, ...]:
        imposed = [each.policy for each in scopes.OPEN if each.imposing]
        return adopt, (imposed, self._scope.policy, _next_seed())


def adopt(imposed: list[Policy], policy: Policy, seed: int | None) -> None:
    """Runs in a spawned child, before the program's main module is imported there."""
    from d9m._guard import process

    for each in imposed:
        process.open_scope(None, each, imposing=True)
    process.open_for_good(policy)
    if seed is not None:
        process.reseed(seed)


def _reach_spawned(spawn: ModuleType, undo: ExitStack) -> None:
    def around(prepare: Callable[[str], dict[str, Any]]) -> Callable[[str], dict[str, Any]]:
        def get_preparation_data(name: str) -> dict[str, Any]:
            data = prepare(name)
            if scope := scopes.current():
                # The child would set its path only after it has unpickled all this, and may need it to find us.
                path = _Call(setattr, _Call(importlib.import_module, "sys"), "path", list(data["sys_path"]))
                data["d9m"] = path, _Inheritance(scope)
            return data

        return get_preparation_data

    wrap(spawn, "get_preparation_data", around, undo)


def _next_seed() -> int | None:
    """Children that had their parent's seed would all draw the same numbers."""
    from d9m._guard import process  # It imports this module.

    key = process.number_child()
    return None if key is None else int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:4], "little")


def _before_fork() -> None:
    global _forking_seed
    _forking_seed = _next_seed() if scopes.OPEN else None


def _after_fork() -> None:
    for scope in scopes.OPEN:
        scope.offences.clear()  # The parent sums up its own.
    if _forking_seed is not None:
        random.seed(_forking_seed)


HOOKS = [Hook("multiprocessing.spawn", _reach_spawned)]

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
