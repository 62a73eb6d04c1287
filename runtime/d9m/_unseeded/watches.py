"""What the watchers of all libraries' streams share."""

import abc
import weakref

from d9m._core import scopes
from d9m._unseeded import blame, verdicts
from d9m._unseeded.verdicts import Verdict

_PATIENCE = 1000  # Draws that deserve no warning, after which a watcher stops taxing them.

_live: "weakref.WeakValueDictionary[int, Watch]" = weakref.WeakValueDictionary()


class Watch(abc.ABC):
    """Watches a stream that holds entropy. A generator has its verdict from the line that made it."""

    def __init__(self, stream: str, verdict: Verdict | None = None) -> None:
        self._stream = stream
        self._verdict = verdict
        self._patience = _PATIENCE
        _live[id(self)] = self

    def concern(self) -> Verdict | None:
        """What to say of the running draw, if it is from entropy."""
        # No library draws from PyTorch's stream, or from the user's generator, for purposes of its own.
        if cause := blame.cause(any_library=self._verdict is not None or self._stream == "PyTorch"):
            return self._verdict or verdicts.unseeded_draw(self._stream, cause)
        self.overlook()
        return None

    def overlook(self) -> None:
        self._patience -= 1
        if self._patience <= 0:
            self.release()

    def release(self) -> None:
        if _live.pop(id(self), None):
            self._remove()

    @abc.abstractmethod
    def _remove(self) -> None: ...


def release_all(stream: str) -> None:
    for reference in _live.valuerefs():
        if (watch := reference()) and watch._stream == stream:
            watch.release()


def guard_has_seed() -> bool:
    return any(scope.seed is not None for scope in scopes.OPEN)
