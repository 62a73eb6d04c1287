"""Gather what happens between two optimizer steps into one record."""

import contextlib
import math
import os
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from d9m._record import machine, streams
from d9m._record.digests import Digest
from d9m._record.log import Log, Place

_LONGEST_WAIT = 900  # Seconds.
_MOST_LOSSES = 1024


class _Track(threading.local):
    """One thread's training. Its digests are running ones, so an evaluation of any length takes no memory."""

    def __init__(self) -> None:
        self.begin(1)

    def begin(self, step: int) -> None:
        self.step = step
        self.digests: dict[str, Digest] = {}
        self.sites: dict[str, Place | None] = {}
        self.parameters: list[dict[str, Any]] = []
        self.losses: deque[Any] = deque(maxlen=_MOST_LOSSES)


class Recorder:
    def __init__(self, log: Log, limit: int | None, replay: int | None) -> None:
        self.log = log
        self.replay = replay
        self.step = 1  # The step that is under way.
        self.after_step: list[Callable[[], None]] = []
        self.before_stop: list[Callable[[], None]] = []
        self._limit = limit
        self._track = _Track()
        self._births: dict[int, tuple[weakref.ref[Any], str, Place | None]] = {}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: self._track.begin(1))

    @property
    def is_replaying(self) -> bool:
        return self.replay is not None and self.step >= self.replay

    def note(self, **stages: Any) -> None:
        """Add a value to each of these stages of the step under way. A stage's line is that of its first value."""
        digests, sites = self._track.digests, self._track.sites
        place = None
        for stage, value in stages.items():
            if stage not in digests:
                digests[stage] = Digest()
                sites[stage] = place = place or self.log.place()
            digests[stage].add(value)

    def loss(self, value: Any) -> None:
        self.note(loss=value)
        self._track.losses.append(value)

    def born(self, parameter: Any, name: str) -> None:
        key = id(parameter)
        if key not in self._births:
            self._births[key] = weakref.ref(parameter, lambda _: self._births.pop(key, None)), name, self.log.place()

    def initial(self, parameters: Sequence[Any]) -> None:
        """Record the weights that an optimizer starts from, each by itself too."""
        self.note(initial=parameters)
        track = self._track
        for parameter, digest in [(parameter, Digest(parameter)) for parameter in parameters]:
            _, name, site = self._births.get(id(parameter), (None, f"parameter {len(track.parameters) + 1}", None))
            track.parameters.append({"name": name, "digest": digest.hex(), "site": site})

    def end_step(self, weights: Sequence[Any], gradients: Sequence[Any] | None) -> None:
        if gradients is None:
            self.note(weights=weights)
        else:
            self.note(gradients=gradients, weights=weights)
        step, record = self._track.step, self._record()
        self._track.begin(step + 1)
        if step == 1:
            machine.describe(self.log)
        self.log.write("step", step=step, **record)
        self.step = step + 1
        if step == self._limit:
            self._stop()
        for listener in self.after_step:
            listener()

    def _record(self) -> dict[str, Any]:
        track = self._track
        record: dict[str, Any] = {stage: digest.hex() for stage, digest in track.digests.items()}
        if track.parameters:
            record["parameters"] = track.parameters
        if track.losses:  # Accumulated gradients are those of the sum.
            loss = sum(map(float, track.losses))
            record["loss_value"] = loss if math.isfinite(loss) else repr(loss)
        if (thread := threading.current_thread()) is not threading.main_thread():
            record["thread"] = thread.name
        return record | {"generators": streams.states(), "sites": track.sites}

    def _stop(self) -> None:
        """Wait to be ended. To exit would break the ranks that are behind, and to raise would run the program's
        handlers, which may save a half-trained model."""
        for listener in self.before_stop:
            listener()
        with contextlib.suppress(ValueError):  # Only the main thread may.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.log.write("stopped")
        try:
            time.sleep(_LONGEST_WAIT)
        finally:
            os._exit(1)
