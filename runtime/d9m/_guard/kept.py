"""The generators that a pool's worker keeps between tasks. Through them, a task depends on which worker takes it.

One that took a derived seed is seeded again for each task. The program's own seed wins, and is reported if it matters.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from d9m._adapters import polars
from d9m._core import draws, report, streams
from d9m._core.generators import Held, kind_of, within_reach
from d9m._core.keys import Key
from d9m._core.scopes import Policy
from d9m._guard import process

_MOST_GENERATORS = 16

_spared: set[str] = set()  # The global streams that the initializer has seeded.
_searched: set[object] = set()  # The code of the tasks so far.
_known: dict[int, Held] = {}
_derived: list[Held] = []
_watched: list[tuple[Held, Any]] = []  # Each with its state, until that changes.


def initialise(initializer: Callable[..., object], policy: Policy, key: Key | None, /, *args: Any) -> None:
    if streams.root() is None:  # loky's workers start with no seed. Only a lone one has a `key`: others must differ.
        process.open_for_good(policy)
        process.inherit(key or (os.urandom(16).hex(),))
    before = streams.read()
    initializer(*args)
    after = streams.read()
    for stream, module in streams.imported():
        if (follows := stream.kind.follows) and stream.name in after:
            state = after[stream.name]
            start = before[stream.name] if stream.name in before else streams.first_state(stream)
            # A bare `seed()` gives a derived seed, which is not the program's own.
            if not follows(start, state) and not _is_derived(stream.generator(module), is_global=True):
                _spared.add(stream.module)
                _watched.append((Held(f"{stream.title}'s global stream", module, stream.kind), state))


@contextmanager
def task(function: object, key: Key, is_alone: bool) -> Iterator[None]:
    """Seed a worker for a task, and see what that draws from."""
    process.inherit(key, _spared)
    if not is_alone:
        polars.reseed()
    code = getattr(function, "__code__", type(function))
    is_new = code not in _searched
    _searched.add(code)
    if is_new:
        _search(function, may_seed=True)
    for held in _derived:
        held.kind.seed(held.generator, (key, held.path))
    yield
    for held, before in [] if is_alone else _watched.copy():
        if (after := held.kind.read(held.generator)) != before:
            _watched[:] = [each for each in _watched if each[0] is not held]
            if held.kind.follows and held.kind.follows(before, after):  # Or the task has seeded it.
                report.caution(
                    f"a pool's tasks draw from {held.path}, whose state each worker keeps between tasks",
                    "Tasks fall to workers by chance, and each goes on from where its worker's last task stopped",
                    "Make or seed it in each task, not in an initializer or once for each process",
                )
    if is_new:
        _search(function, may_seed=False)  # The task that made one has drawn from it as it was.


def _search(function: object, may_seed: bool) -> None:
    for held in within_reach(function):
        if id(held.generator) not in _known and len(_known) < _MOST_GENERATORS and held.kind.follows:
            _known[id(held.generator)] = held
            with suppress(Exception):  # A subclass may have no state.
                if may_seed and _is_derived(held.generator):
                    _derived.append(held)
                else:
                    _watched.append((held, held.kind.read(held.generator)))


def _is_derived(generator: object, is_global: bool = False) -> bool:
    """Whether it runs on a seed that lately stood in for entropy. A kind makes the same state of that seed's key.

    Following a twister's draws takes milliseconds, so of a worker's many generators it is done only for the last key.
    """
    kind = kind_of(generator)
    if kind is None or (follows := kind.follows) is None:
        return False
    state = kind.read(generator)
    try:
        for age, key in enumerate(reversed(draws.taken.copy())):
            kind.seed(generator, key)
            start = kind.read(generator)
            if start == state or ((is_global or not age) and follows(start, state)):
                return True
            if is_global and follows(state, start):  # `np.random.seed()` leaves the position as it was.
                return True
        return False
    finally:
        kind.write(generator, state)


def _forget() -> None:
    for each in _spared, _searched, _known, _derived, _watched:
        each.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
