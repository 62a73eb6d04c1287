"""The guards that are open, and which of them a thread follows."""

import threading
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from d9m._core.options import Policy


@dataclass(eq=False)
class Scope:
    """One entry into a guard."""

    policy: Policy
    imposing: bool = False  # Its options hold in the guards that open while it is open.
    thread: int = field(default_factory=threading.get_ident)
    told: set[Hashable] = field(default_factory=set)  # What it has warned of.
    offences: Counter[tuple[str, str]] = field(default_factory=Counter)  # Calls, by op and place, in warning mode.


OPEN: list[Scope] = []


def current(thread: int | None = None) -> Scope | None:
    """The innermost guard that the thread opened. A thread that opened none follows the guard that opened last."""
    scopes = OPEN[::-1]
    if len(scopes) > 1:
        thread = thread or threading.get_ident()
        for scope in scopes:
            if scope.thread == thread:
                return scope
    return scopes[0] if scopes else None


def policies() -> list[Policy]:
    """The options that some thread follows."""
    return list({scope.thread: scope.policy for scope in OPEN}.values())
