"""Room for the interpreter, which nests as deeply as the program's imports and calls do."""

import gc
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_STACK_BYTES, _RECURSION_LIMIT = 255 * 2**20, 30_000
_FRAME_WORDS = 2**17


def with_deep_stack(action: Callable[[], T]) -> T:
    """The collector is paused meanwhile: syntax trees hold no garbage, and scanning them is slow."""
    results: list[T] = []
    errors: list[BaseException] = []

    def work() -> None:
        try:
            results.append(action())
        except BaseException as error:
            errors.append(error)

    # CPython keeps frames in chunks of 16 KiB, and maps and unmaps one each time the calls cross an end. A large frame
    # gets a chunk of twice its size, and the frames above it have the other half.
    work.__code__ = work.__code__.replace(co_stacksize=_FRAME_WORDS)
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
