"""A guard's options, the guards that are open, and which of them a thread follows."""

import os
import threading
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from d9m._core.errors import Offence

MODES = ("raise", "warn")


class ForkSafeLock:
    """A re-entrant lock for a module's lifetime. A forked child gets a new one, as the holder may not exist there."""

    def __init__(self) -> None:
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def _renew(self) -> None:
        self._lock = threading.RLock()


class Policy(NamedTuple):
    mode: str = "raise"
    allow: tuple[str, ...] = ()
    substitute: bool = True
    preview: bool = False

    @property
    def lenient(self) -> bool:
        """Whether an op that the framework refuses may have to run."""
        return self.mode == "warn" or bool(self.allow)

    def allows(self, offence: Offence) -> bool:
        return any(name == each or fnmatchcase(name, each) for each in self.allow for name in offence.names)

    def under(self, imposed: "Policy") -> "Policy":
        """Take on each option that `imposed` does not leave at its default."""
        return Policy(
            "warn" if imposed.mode == "warn" else self.mode,
            tuple(dict.fromkeys([*self.allow, *imposed.allow])),
            self.substitute and imposed.substitute,
            self.preview or imposed.preview,
        )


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
