"""Gather what happens between two optimizer steps into one record."""

import atexit
import contextlib
import math
import os
import signal
import sys
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from traceback import walk_stack
from typing import Any

from d9m._core.digests import Digest, stream_states
from d9m._core.log import Log, Place
from d9m._core.patches import Function, Patch, Patcher, intercept

_LONGEST_WAIT = 900  # Seconds.
_MOST_LOSSES = 1024
_MOST_ALIKE = 2000  # Ops. Or a loop that prepares the data would leave no room for the model.
_MOST_OPS = 500_000
_INTERVAL = 16  # Steps. To read the buffers and the optimizer's state at each would double the cost.

Rest = Callable[[], dict[str, Any]]  # Reads the stages that are not read at every step.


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
        self.extras: dict[str, Any] = {}


class Ending:
    """Records what one optimizer's training has come to, when it is called. `after` names its last step."""

    def __init__(self, log: Log, read: Rest) -> None:
        self.read = read
        self.after: str | None = None
        self._log = log
        self._process = os.getpid()

    def __call__(self) -> None:
        if self.after is not None and os.getpid() == self._process:
            self._log.careful(self._write)()

    def _write(self) -> None:
        digests = {name: Digest(value).hex() for name, value in self.read().items()}
        self._log.write("ending", after=self.after, **digests)
        self.after = None


class Recorder:
    def __init__(self, log: Log, limit: int | None, replay: int | None, is_resuming: bool) -> None:
        self.log = log
        self.replay = replay
        self.is_resuming = is_resuming
        self.caches: str | None = None
        self.wrote: Callable[[Any], None] = lambda path: None  # For a file that is written past Python's `open`.
        self.step = 1  # The step that is under way.
        self.describers: list[Callable[[dict[str, Any]], None]] = []  # Each adds what it knows of the machine.
        self.jobs: list[Sequence[str]] = []  # The arguments of each that this process has swept over.
        self.after_step: list[Callable[[], None]] = []
        self.before_stop: list[Callable[[], None]] = []
        self._limit = limit
        self._track = _Track()
        self._endings: weakref.WeakSet[Ending] = weakref.WeakSet()
        self._births: dict[int, tuple[weakref.ref[Any], str, Place | None]] = {}
        self.patcher = Patcher((), self._wanted, self.lose)
        self._decisive: set[str] = set()
        atexit.register(self._end_all)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: self._track.begin(1))

    @property
    def is_replaying(self) -> bool:
        return self.replay is not None and self.step >= self.replay

    def watch(
        self,
        module: str,
        install: Callable[["Recorder", ExitStack], None],
        covers: str,
        needs: str = "",
        *,
        decides: bool = False,
    ) -> None:
        """Keep a `Patch` for the life of the process. Without one that `decides`, runs could differ unseen."""
        self._decisive.update([covers] * decides)
        self.patcher.add([Patch(module, lambda _, undo: install(self, undo), covers, needs)])
        self.patcher.settle()

    def after(self, owner: type, method: str, note: Callable[[Any, Any], object], undo: ExitStack) -> None:
        """Follow each call of a method with `note(instance, result)`."""
        note = self.log.careful(note)

        def call(original: Function, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(instance, *args, **kwargs)
            note(instance, result)
            return result

        intercept(owner, method, call, undo)

    def at_replay(self, begin: Callable[[], object]) -> None:
        """Call `begin` as the first step that is followed op by op begins, which may be now."""

        def look() -> None:
            if self.step == self.replay:
                begin()

        look()
        self.after_step.append(look)

    def _wanted(self, is_due: Callable[[Patch], bool]) -> Iterator[Patch]:
        """A package with no version is a namesake of the user's."""
        for patch in filter(is_due, self.patcher.patches):
            package = patch.module.partition(".")[0]
            if package in sys.stdlib_module_names or "__version__" in getattr(sys.modules.get(package), "__dict__", ()):
                yield patch

    def lose(self, what: str, why: str) -> None:
        self.log.write("uncovered", what=what, why=why, decides=what in self._decisive)

    def describe(self) -> None:
        """Record the versions, hardware and threads that equal bits depend on."""
        facts: dict[str, Any] = {}
        for describer in self.describers:
            with contextlib.suppress(AttributeError):  # Older releases lack some of what they ask for.
                describer(facts)
        self.log.write("machine", facts={name: str(value) for name, value in facts.items() if value is not None})

    def note(self, **stages: Any) -> None:
        """Add a value to each of these stages of the step under way. A stage's line is that of its first value."""
        digests, sites = self._track.digests, self._track.sites
        place = None
        for stage, value in stages.items():
            if stage not in digests:
                digests[stage] = Digest()
                sites[stage] = place = place or self.log.place()
            digests[stage].add(value)

    def batch(self, batch: Any, order: str | None = None, place: int | None = None) -> None:
        """`order` stands for the batch's indices, and `place` counts the batches of its pass."""
        self.note(**({} if order is None else {"order": order}), batch=batch)
        if self.is_resuming:  # An evaluation's batches come before it in one run and not in the other.
            self._track.extras["last"] = {"order": order, "place": place, "batch": Digest(batch).hex()}

    def before_backward(self, *, has_gradients: bool) -> None:
        """Count a step's passes, and note whether the first adds to gradients that are there already."""
        extras = self._track.extras
        extras.setdefault("has_gradients", has_gradients)
        extras["passes"] = extras.get("passes", 0) + 1

    def loss_scale(self, scale: float) -> None:
        """The step's first, since an overflow changes it."""
        self._track.extras.setdefault("scale", scale)

    def before_update(self, state: Any, rates: list[float], seeds: Any = ()) -> None:
        """What a checkpoint must have given back to the optimizer, and to the generators of the model's layers."""
        callers = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in walk_stack(None))
        self._track.extras["callers"] = list(dict.fromkeys(callers))
        self._track.extras |= {"state_before": Digest(state).hex(), "rates": rates, "seeds": Digest(seeds).hex()}

    def ending(self, read: Rest) -> "Ending":
        self._endings.add(ending := Ending(self.log, read))
        return ending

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

    def end_step(self, weights: Sequence[Any], gradients: Sequence[Any] | None, ending: "Ending") -> None:
        step = self._track.step
        stages = {"weights": weights} if gradients is None else {"gradients": gradients, "weights": weights}
        if self.is_resuming or not step & (step - 1) or not step % _INTERVAL:
            stages |= {name: value for name, value in ending.read().items() if name != "weights" and len(value)}
        self.note(**stages)
        record = self._record()
        ending.after = record["weights"]
        self._track.begin(step + 1)
        if step == 1:
            self.describe()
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
        return record | track.extras | {"generators": stream_states(), "sites": track.sites}

    def _end_all(self) -> None:
        for ending in list(self._endings):
            ending()

    def _stop(self) -> None:
        """Wait to be ended. To exit would break the ranks that are behind, and to raise would run the program's
        handlers, which may save a half-trained model."""
        for listener in self.before_stop:
            listener()
        self._end_all()
        with contextlib.suppress(ValueError):  # Only the main thread may.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.log.write("stopped")
        try:
            time.sleep(_LONGEST_WAIT)
        finally:
            os._exit(1)


class Passes:
    """Numbers the ops of a replay, so that each is set beside its twin even if others come or go between them."""

    def __init__(self) -> None:
        self._counts: Counter[object] = Counter()
        self._total = 0

    def count(self, *key: object) -> int | None:
        """How many ops with this key there have now been, or None if this one is to be left out."""
        if self._counts[key] >= _MOST_ALIKE or self._total >= _MOST_OPS:
            return None
        self._total += 1
        self._counts[key] += 1
        return self._counts[key]
