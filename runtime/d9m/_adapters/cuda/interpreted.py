"""Preview the audit under `TRITON_INTERPRET=1`. Nothing is compiled then, so this looks at the atomics as they run."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from d9m._adapters.cuda import verdicts
from d9m._core import patches, report, scopes
from d9m._core.errors import NondeterminismError, NondeterminismWarning
from d9m._core.messages import Place


class _Thread(threading.local):
    launch: tuple[str, Place] | None = None  # The kernel's name and place, until it has been reported.


_thread = _Thread()


def watch(interpreter: ModuleType, undo: ExitStack) -> None:
    float_add = interpreter._ir.ATOMIC_OP.FADD

    def around(atomic: Callable[..., Any]) -> Callable[..., Any]:
        def audited(self: Any, operation: Any, *args: Any, **kwargs: Any) -> Any:
            if _thread.launch is not None and operation == float_add:
                (name, place), _thread.launch = _thread.launch, None
                verdicts.launched(name, "`atomic_add`", place)
            return atomic(self, operation, *args, **kwargs)

        return audited

    patches.wrap(interpreter.GridExecutor, "__call__", _naming, undo)
    patches.wrap(interpreter.InterpreterBuilder, "create_atomic_rmw", around, undo)


def _naming(launch: Callable[..., Any]) -> Callable[..., Any]:
    def named(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        place = report.locate()
        scope = scopes.current(place.thread)
        if scope is None or not scope.policy.preview:
            return launch(self, *args, **kwargs)
        _thread.launch = self.fn.__name__, place
        try:
            return launch(self, *args, **kwargs)
        except Exception as error:
            ours: BaseException | None = error  # The interpreter wraps an error once for each device function.
            while ours is not None and not isinstance(ours, NondeterminismError | NondeterminismWarning):
                ours = ours.__cause__
            if ours is None:
                raise
        finally:
            _thread.launch = None
        raise ours

    return named
