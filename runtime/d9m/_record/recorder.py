"""Gather what happens between two optimizer steps into one record."""

import contextlib
import math
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from d9m._record import machine, streams
from d9m._record.digests import Digest
from d9m._record.log import Log, Place

_LONGEST_WAIT = 900  # Seconds.


@dataclass
class _Track:
    """One thread's training. Its digests are running ones, so an evaluation of any length takes no memory."""

    steps: int = 0
    digests: dict[str, Digest] = field(default_factory=dict)
    sites: dict[str, Place | None] = field(default_factory=dict)
    parameters: list[dict[str, Any]] = field(default_factory=list)
    loss: Any = None


class Recorder:
    def __init__(self, log: Log, limit: int | None, replay: int | None) -> None:
        self.log = log
        self.replay = replay
        self.step = 1  # The step that is under way.
        self.after_step: list[Callable[[], None]] = []
        self.before_stop: list[Callable[[], None]] = []
        self._limit = limit
        self._tracks: weakref.WeakKeyDictionary[threading.Thread, _Track] = weakref.WeakKeyDictionary()
        self._births: dict[int, tuple[weakref.ref[Any], str, Place | None]] = {}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._tracks.clear)

    @property
    def is_replaying(self) -> bool:
        return self.replay is not None and self.step >= self.replay

    def digest(self, stage: str) -> Digest:
        """The digest of one stage of the step under way. The stage's line is the one that first asks."""
        track = self._track()
        if stage not in track.digests:
            track.digests[stage] = Digest()
            track.sites[stage] = self.log.place()
        return track.digests[stage]

    def loss(self, value: Any) -> None:
        self.digest("loss").add(value)
        self._track().loss = value

    def born(self, parameter: Any, name: str) -> None:
        key = id(parameter)
        if key not in self._births:
            self._births[key] = weakref.ref(parameter, lambda _: self._births.pop(key, None)), name, self.log.place()

    def initial(self, parameters: Sequence[Any]) -> None:
        """Record the weights that an optimizer starts from, each by itself too."""
        self.digest("initial").add(parameters)
        track = self._track()
        for parameter, digest in [(parameter, Digest(parameter)) for parameter in parameters]:
            _, name, site = self._births.get(id(parameter), (None, f"parameter {len(track.parameters) + 1}", None))
            track.parameters.append({"name": name, "digest": digest.hex(), "site": site})

    def end_step(self, weights: Sequence[Any], gradients: Sequence[Any] | None) -> None:
        if gradients is not None:
            self.digest("gradients").add(gradients)
        self.digest("weights").add(weights)
        thread, track = threading.current_thread(), self._track()
        self._tracks[thread] = _Track(steps := track.steps + 1)
        record: dict[str, Any] = {stage: digest.hex() for stage, digest in track.digests.items()}
        if track.parameters:
            record["parameters"] = track.parameters
        if track.loss is not None:
            loss = float(track.loss)
            record["loss_value"] = loss if math.isfinite(loss) else repr(loss)
        if thread is not threading.main_thread():
            record["thread"] = thread.name
        if steps == 1:
            machine.describe(self.log)
        self.log.write("step", step=steps, **record, generators=streams.states(), sites=track.sites)
        self.step = steps + 1
        if steps == self._limit:
            self._stop()
        for listener in self.after_step:
            listener()

    def _track(self) -> _Track:
        thread = threading.current_thread()
        if (track := self._tracks.get(thread)) is None:
            track = self._tracks[thread] = _Track()
        return track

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
