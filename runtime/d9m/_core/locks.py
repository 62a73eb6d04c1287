"""A lock that a fork cannot leave held."""

import os
import threading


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
