"""The public calls."""

import operator
import threading
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Literal, ParamSpec, SupportsIndex, TypeVar

from d9m._core import options as _policy
from d9m._core.scopes import Scope
from d9m._guard import process
from d9m._guard.decorator import run_inside
from d9m._guard.refusals import translate

P = ParamSpec("P")
R = TypeVar("R")

_SEED_LIMIT = 2**32  # NumPy's global stream takes the narrowest range.


class guard:
    """Run a block or a function in the frameworks' deterministic mode, then put every setting back.

    With a `seed`, every global random stream is seeded on entry and put back on exit. The mode is process-wide, and
    lasts until the last open guard ends.

    Kernels that vary or are refused are replaced with deterministic ones for all callers, unless `substitute` is false.
    One that remains raises `NondeterminismError`, or with `mode="warn"` gives a `NondeterminismWarning` once per line,
    unless `allow` names it. With `preview`, ops on the CPU are judged as if they ran on a GPU.
    """

    def __init__(
        self,
        seed: SupportsIndex | None = None,
        *,
        mode: Literal["raise", "warn"] = "raise",
        allow: Iterable[str] = (),
        substitute: bool = True,
        preview: bool = False,
    ) -> None:
        if callable(seed):
            raise TypeError("`d9m.guard` takes a seed, not a function: write `@d9m.guard()`, with parentheses")
        self._seed = None if seed is None else _checked(seed)
        self._policy = _policy.checked(mode, allow, substitute, preview)
        self._entries: list[Scope] = []

    def __enter__(self) -> None:
        self._entries.append(process.open_scope(self._seed, self._policy))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # Threads may share this object, and a generator may be finished by another thread than started it.
        entries = self._entries.copy()
        entry = ([each for each in entries if each.thread == threading.get_ident()] or entries)[-1]
        self._entries.remove(entry)
        process.close_scope(entry)
        if error is not None and (translated := translate(error)) is not error:
            raise translated from error

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        # Not `self`: cloudpickle copies the closure to workers, and `self` may be open.
        seed, options = self._seed, self._policy._asdict()
        return run_inside(lambda: guard(seed, **options), function)


def enable(
    seed: SupportsIndex | None = None,
    *,
    mode: Literal["raise", "warn"] = "raise",
    allow: Iterable[str] = (),
    substitute: bool = True,
    preview: bool = False,
) -> None:
    """Open a guard for the rest of the process. It is safe to call again.

    With a `seed`, this also does what `d9m.seed` does.
    """
    value = None if seed is None else _checked(seed)
    process.open_for_good(_policy.checked(mode, allow, substitute, preview))
    if value is not None:
        process.reseed(value)


def seed(n: SupportsIndex, /) -> None:
    """Seed every global random stream, including those of libraries that are imported later."""
    process.reseed(_checked(n))


def _checked(seed: SupportsIndex) -> int:
    try:
        value = operator.index(seed)
    except TypeError:
        value = None
    if value is None or isinstance(seed, bool):
        raise TypeError(f"the seed must be an integer, not {seed!r}")
    if not 0 <= value < _SEED_LIMIT:
        raise ValueError(f"the seed must be from 0 to 2**32 - 1, not {value}")
    return value
