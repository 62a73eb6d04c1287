"""Turn a framework's refusal into a `NondeterminismError`."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType, TracebackType
from typing import Any

from d9m._adapters.tf import hazards as tf_hazards
from d9m._adapters.torch import hazards as torch_hazards
from d9m._core import errors, tables
from d9m._core import frames as _frames
from d9m._core.errors import NondeterminismError
from d9m._core.patches import Function, Patch, intercept


def translate(error: BaseException) -> BaseException:
    """Return a `NondeterminismError` caused by `error` if that is a refusal, and otherwise `error` itself."""
    if isinstance(error, NondeterminismError):
        if error.__cause__ is None and error.__suppress_context__:
            error.__cause__ = error.__context__  # Keras re-raises whatever passes through it `from None`.
        return error
    if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")) and (ours := _ours_behind(error)):
        translated = NondeterminismError(*ours.args)  # The compiler wraps what is raised while it works.
        translated.__cause__ = error
        return translated
    refusal = torch_hazards.recognise(error) or tf_hazards.recognise(error)
    if refusal is None:
        return error
    frames = _frames.leading_to(error)
    site = _frames.site_among(frames)
    backward = any(frame.name in ("backward", "_engine_run_backward") for frame in frames)
    offence = tables.explain(refusal, site, backward)._replace(names=())  # Nothing of ours could have let it run.
    translated = NondeterminismError(errors.describe(offence, errors.Place(site)))
    translated.__cause__ = error
    return translated


def translating(function: Callable[..., Any], when: Callable[[], bool] = lambda: True) -> Callable[..., Any]:
    """Wrap a framework's function so that its callers can catch a refusal as a `NondeterminismError`."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            if when() and (translated := translate(error)) is not error:
                raise translated from error
            raise

    return wrapper


def _ours_behind(error: BaseException | None) -> NondeterminismError | None:
    for _ in range(10):  # A chain of errors can be a loop.
        if error is None or isinstance(error, NondeterminismError):
            return error
        error = error.__cause__ or error.__context__
    return None


def _hook_main_thread(sys: ModuleType, undo: ExitStack) -> None:
    """`enable()` has no block in which to catch a refusal."""

    def hook(report: Function, kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
        translated = translate(error)
        report(kind if translated is error else type(translated), translated, stack)

    intercept(sys, "excepthook", hook, undo)


def _hook_other_threads(sys: ModuleType, undo: ExitStack) -> None:
    def hook(report: Function, args: threading.ExceptHookArgs) -> None:
        if args.exc_value is not None and (translated := translate(args.exc_value)) is not args.exc_value:
            args = threading.ExceptHookArgs((type(translated), translated, args.exc_traceback, args.thread))
        report(args)

    intercept(threading, "excepthook", hook, undo)


PATCHES = [Patch("sys", each, "the refusals that nothing catches") for each in (_hook_main_thread, _hook_other_threads)]
