"""Run a function of any kind inside a context."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
R = TypeVar("R")


def run_inside(context: Callable[[], AbstractContextManager[None]], function: Callable[P, R]) -> Callable[P, R]:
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
