"""Report a refusal that nothing catches as a `NondeterminismError`. `enable()` has no block in which to catch it."""

from collections.abc import Callable
from contextlib import ExitStack
from threading import ExceptHookArgs
from types import ModuleType, TracebackType

from d9m._core.patches import wrap
from d9m._guard.refusals import translate


def hook_main_thread(sys: ModuleType, undo: ExitStack) -> None:
    def around(report: Callable[..., object]) -> Callable[..., None]:
        def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
            translated = translate(error)
            if translated is error:
                report(kind, error, traceback)
            else:
                report(type(translated), translated, traceback)

        return hook

    wrap(sys, "excepthook", around, undo)


def hook_other_threads(threading: ModuleType, undo: ExitStack) -> None:
    def around(report: Callable[[ExceptHookArgs], object]) -> Callable[..., None]:
        def hook(args: ExceptHookArgs) -> None:
            if args.exc_value is not None and (translated := translate(args.exc_value)) is not args.exc_value:
                args = ExceptHookArgs((type(translated), translated, args.exc_traceback, args.thread))
            report(args)

        return hook

    wrap(threading, "excepthook", around, undo)
