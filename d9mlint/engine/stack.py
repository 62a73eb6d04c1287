"""Room for the interpreter, which nests as deeply as the program's imports and calls do."""

import gc
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_STACK_BYTES, _RECURSION_LIMIT = 255 * 2**20, 30_000


def with_deep_stack(action: Callable[[], T]) -> T:
    """The collector is paused meanwhile: syntax trees hold no garbage, and scanning them is slow."""
    results: list[T] = []
    errors: list[BaseException] = []

    def work() -> None:
        try:
            results.append(action())
        except BaseException as error:
            errors.append(error)

    limit, size, was_collecting = sys.getrecursionlimit(), threading.stack_size(_STACK_BYTES), gc.isenabled()
    sys.setrecursionlimit(_RECURSION_LIMIT)
    gc.disable()
    try:
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        threading.stack_size(size)
        while thread.is_alive():
            thread.join(0.5)  # On Windows, a wait without an end is deaf to Ctrl-C.
    finally:
        threading.stack_size(size)
        sys.setrecursionlimit(limit)
        if was_collecting:
            gc.freeze()  # Or the first collection scans all that the run has made.
            gc.enable()
    if errors:
        raise errors[0]
    return results[0]
