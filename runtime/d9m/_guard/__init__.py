"""The public calls, and the checks of their arguments."""

import functools
import inspect
import re
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Literal, ParamSpec, SupportsIndex, TypeVar, cast

from d9m._adapters.refusals import translate
from d9m._adapters.tf import hazards as tf_hazards
from d9m._adapters.torch import hazards as torch_hazards
from d9m._core import keys, tables
from d9m._core.scopes import MODES, Policy, Scope
from d9m._guard import children, process, tasks

P = ParamSpec("P")
R = TypeVar("R")

_SEED_LIMIT = 2**32  # NumPy's global stream takes the narrowest range.
_LIBRARY_PATH = re.compile(r"(?:torch|torchvision|nn|F|Tensor|aten|tensorflow|tf|keras)(?:\.\w+)*\.(\w+)")
_OPERATOR = re.compile(r"(\w+)::(\w+)(\.\w+)?")

process.patcher.add([*children.PATCHES, *tasks.PATCHES])


class guard:
    """Run a block or a function in the frameworks' deterministic mode, then put every setting back.

    With a `seed`, every global random stream is seeded on entry and put back on exit. Generators that would take
    entropy, child processes and the tasks of pools get seeds derived from it. The mode is process-wide, and lasts until
    the last open guard ends.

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
        self._seed = None if seed is None else checked_seed(seed)
        self._policy = checked_policy(mode, allow, substitute, preview)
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
        return _run_inside(lambda: guard(seed, **options), function)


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
    value = None if seed is None else checked_seed(seed)
    process.open_for_good(checked_policy(mode, allow, substitute, preview), value)


def seed(n: SupportsIndex, /) -> None:
    """Seed every global random stream, including those of libraries that are imported later."""
    process.reseed(checked_seed(n))


def checked_seed(seed: SupportsIndex) -> int:
    value = keys.integer(seed, "the seed must be an integer")
    if not 0 <= value < _SEED_LIMIT:
        raise ValueError(f"the seed must be from 0 to 2**32 - 1, not {value}")
    return value


def checked_policy(
    mode: str = "raise", allow: Iterable[str] = (), substitute: bool = True, preview: bool = False
) -> Policy:
    if mode not in MODES:
        raise ValueError(f'`mode` must be "raise" or "warn", not {mode!r}')
    for name, flag in ("substitute", substitute), ("preview", preview):
        if not isinstance(flag, bool):
            raise TypeError(f"`{name}` must be True or False, not {flag!r}")
    return Policy(mode, checked_allow(allow), substitute, preview)


def checked_allow(allow: Iterable[str]) -> tuple[str, ...]:
    """Spell each name as offences do, and raise for one that is neither an op's nor a kernel's."""
    if isinstance(allow, str):
        raise TypeError(f"`allow` takes a list of names: write `allow=[{allow!r}]`")
    if not isinstance(allow, Iterable):
        raise TypeError(f"`allow` takes a list of names, not {allow!r}")
    return tuple(dict.fromkeys(map(_spelled, allow)))


def _spelled(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"`allow` takes the names of ops and kernels as strings, not {name!r}")
    if name.startswith("kernel:") and name != "kernel:":
        return name
    known = _known()
    if name in known:
        return name
    if (match := _LIBRARY_PATH.fullmatch(name)) and match[1] in known:
        return match[1]
    if match := _OPERATOR.fullmatch(name):
        if match[3]:
            raise ValueError(f"`allow` takes an operator with all its overloads: write {name.partition('.')[0]!r}")
        # Whether torch has any other operator is checked once it is imported.
        return match[2] if match[1] == "aten" and match[2] in {"put_", *torch_hazards.NAMES} else name
    if "kernel" in name.lower() and name != "kernel:":
        return f"kernel:{name}"

    import difflib

    close = difflib.get_close_matches(re.split(r"\.|::", name)[-1], sorted(known), n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    raise ValueError(f"`allow` names {name!r}, which is no op that the guard knows. {hint}A kernel is `kernel:NAME`.")


@functools.cache
def _known() -> frozenset[str]:
    return frozenset([*tables.op_names(), *torch_hazards.NAMES, *tf_hazards.NAMES])


def _run_inside(context: Callable[[], AbstractContextManager[None]], function: Callable[P, R]) -> Callable[P, R]:
    """Wrap `function` so that each call opens a new `context()` for as long as its body runs.

    The body of a coroutine or generator runs after the call has returned, so each kind needs a wrapper of that kind.
    """
    if inspect.isclass(function) or not callable(function):
        raise TypeError(f"`d9m.guard()` decorates functions and methods, not {function!r}")
    call: Callable[..., Any] = function

    def plain(*args: Any, **kwargs: Any) -> Any:
        with context():
            return call(*args, **kwargs)

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with context():
            return await call(*args, **kwargs)

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with context():
            return (yield from call(*args, **kwargs))

    async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with context():
            items = call(*args, **kwargs)
            step = items.asend(None)
            while True:
                try:
                    item = await step
                except StopAsyncIteration:
                    return
                try:
                    step = items.asend((yield item))
                except GeneratorExit:
                    await items.aclose()
                    raise
                except BaseException as error:
                    step = items.athrow(error)

    wrapper: Callable[..., Any] = plain
    if inspect.iscoroutinefunction(call):
        wrapper = coroutine
    elif inspect.isgeneratorfunction(call):
        wrapper = generator
    elif inspect.isasyncgenfunction(call):
        wrapper = async_generator
    return cast(Callable[P, R], functools.wraps(function)(wrapper))
