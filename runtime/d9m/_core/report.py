"""Raise or warn, as the guard in force asks. With no guard open, nothing is reported."""

import functools
import sys
import warnings
from collections.abc import Callable, Hashable

from d9m._core import errors, frames, scopes
from d9m._core.errors import NondeterminismError, NondeterminismWarning, Offence, Place
from d9m._core.scopes import Scope

locators: list[Callable[[Place], Place]] = []  # Each adds what its framework knows.
_told: set[Hashable] = set()  # With no guard open.


def locate() -> Place:
    """The running line and, under PyTorch, the forward line and the module that it belongs to."""
    return functools.reduce(lambda place, complete: complete(place), locators, Place(frames.here()))


def offend(offence: Offence, place: Place | None = None, cause: BaseException | None = None) -> None:
    """Raise for an op or a kernel, unless it is allowed or the guard only warns."""
    place = place or locate()
    scope = scopes.current(place.thread)
    if scope is None or scope.policy.allows(offence):
        return
    if scope.policy.mode == "raise":
        raise NondeterminismError(errors.describe(offence, place)) from cause
    key = offence.op, str(place.cause or "an unknown line")
    scope.offences[key] += 1
    if scope.offences[key] == 1:
        _warn(errors.describe(offence, place), place)


def caution(heading: str, why: str, remedy: str, place: Place | None = None, topic: str | None = None) -> None:
    """Warn in either mode, once for each guard, line and topic. The topic is the heading unless one is given."""
    place = place or Place(frames.here())
    scope = scopes.current(place.thread)
    key = topic or heading, place.cause and place.cause[:2]
    if scope is not None and key not in scope.told:
        scope.told.add(key)
        _warn(errors.explain(heading, place, why, remedy), place)


def unchecked(what: str, why: str, *, unguarded: bool = False) -> None:
    """Say what cannot be covered, once for as long as any of the open guards. With none, only if `unguarded`."""
    records = [scope.told for scope in scopes.OPEN] or ([_told] if unguarded else [])
    if records and not any(what in told for told in records):
        for told in records:
            told.add(what)
        _warn(f"d9m does not check {what}: {why.removesuffix('.')}.", Place(frames.here()))


def summarise(scope: Scope) -> None:
    if scope.offences and sys.stderr is not None:
        print(errors.summary(scope.offences), file=sys.stderr)
    scope.offences.clear()


def _warn(message: str, place: Place) -> None:
    # With no registry, Python does not hold back what an earlier guard has said.
    file, line = place.cause[:2] if place.cause else ("d9m", 0)
    warnings.warn_explicit(message, NondeterminismWarning, file, line)
