"""Warn of draws that will differ on the next run: those from entropy, and those of threads that share a stream.

A stream is listened to only until its first draw that matters. Wherever it cannot be known to hold entropy, it counts
as seeded.
"""

import re
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType, ModuleType
from typing import NamedTuple

from d9m._core import report, scopes, streams
from d9m._core.errors import Place
from d9m._core.frames import Owner, Site, module_of, owner, stack
from d9m._core.keys import Key, Lineage, number
from d9m._core.streams import Kind, Stream
from d9m._core.uncompiled import uncompiled


def _modules(names: str) -> tuple[str, ...]:
    return tuple(f"{name}." for name in names.split())


# These pass a call on, and have no purpose of their own for the numbers.
_CONDUITS = _modules("d9m numpy random torch._dynamo.output_graph")

# These draw for their results. Others draw for names and retries, or take a seed whether or not they will use it, as
# scikit-learn's `SVC` and `Lasso` do.
_MODELLING = _modules("""
    albumentations gym gymnasium imblearn keras optuna.samplers pandas scipy.cluster scipy.optimize
    scipy.sparse._construct scipy.sparse.linalg._eigen scipy.stats sklearn.cluster sklearn.datasets
    sklearn.decomposition sklearn.ensemble._bagging sklearn.ensemble._base sklearn.ensemble._forest
    sklearn.linear_model._stochastic_gradient sklearn.manifold sklearn.mixture sklearn.model_selection
    sklearn.neural_network sklearn.utils tf_keras timm.data torchvision transformers.data
""")

# What is drawn anywhere under these is thrown away or overwritten.
_DISCARDING_MODULES = _modules("""
    keras.src.legacy.saving keras.src.saving tf_keras.src.saving torch._dynamo.convert_frame torch._inductor.compile_fx
    torch._inductor.runtime.benchmarking torch.autograd.gradcheck torchinfo torchsummary
""")
_DISCARDING_FUNCTIONS = frozenset({"from_pretrained", "load_from_checkpoint"})
_LOADER = "torch.utils.data.dataloader"  # It draws a seed for its workers, even if it has none.

_EXCUSED = re.compile(
    r"\bsleep\(|back_?off|retry|\bstring\.(ascii_|digits|hexdigits)|#\s*d9mlint:\s*ignore\[[^]]*(seed|rng)",
    re.IGNORECASE,
)
_REMEDIES = {
    None: "Pass it a seed, or give the guard one",
    "gymnasium": "Seed the first `env.reset(seed=n)`, and call `env.action_space.seed(n)` before you sample actions",
    "optuna": "Give the study a sampler with a seed, such as `optuna.samplers.TPESampler(seed=n)`",
}
_SEED_CALLS = {"Python": "random.seed(n)", "NumPy": "np.random.seed(n)", "PyTorch": "torch.manual_seed(n)"}
_PATIENCE = 1000  # Uses that deserve no warning, after which a watch stops taxing them.


class Verdict(NamedTuple):
    heading: str
    why: str
    remedy: str
    site: Site


couriers: list[Callable[[Verdict], bool]] = []  # Each may take a verdict to another process, and says if it did.
taken: deque[Key] = deque(maxlen=8)  # The latest keys that stood in for entropy.
_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()


class Watch:
    """Passes draws to `judge`, which ends the watch when it has heard enough."""

    def __init__(self, judge: Callable[["Watch", Callable[[], bool]], None]) -> None:
        self.undo = ExitStack()
        self.patience = _PATIENCE
        self._judge = judge
        _watches.add(self)

    @uncompiled
    def hear(self, is_entropy: Callable[[], bool] | None) -> None:
        self.patience -= 1
        if self.patience <= 0:
            self.end()
        elif is_entropy is not None:
            self._judge(self, is_entropy)

    def end(self) -> None:
        self.patience = 0
        self.undo.close()


def is_unseeded(policy: object) -> bool:
    return streams.root() is None


def end_watches() -> None:
    for watch in list(_watches):
        watch.end()


def watch_unseeded(stream: Stream, module: ModuleType, undo: ExitStack) -> None:
    """Warn of the first draw from a global stream, if that holds entropy."""

    def judge(watch: Watch, is_entropy: Callable[[], bool]) -> None:
        if found := cause(any_library=stream.title == "PyTorch"):  # No library draws from that for its own ends.
            watch.end()
            call = "keras.utils.set_random_seed(n)" if "keras" in (found.library or "") else _SEED_CALLS[stream.title]
            heading = f"this line draws from {stream.title}'s global stream{found.through}, and nothing has seeded that"
            why = "The stream starts from the operating system's entropy, so each run gets other numbers"
            if is_entropy():
                give(Verdict(heading, why, f"Call `{call}` before this line, or give the guard a seed", found.site))

    if stream.kind.listen and stream.holds_entropy(module):
        watch = Watch(judge)
        undo.callback(watch.end)
        stream.kind.listen(module, watch.hear, watch.undo)


class Sharing:
    """Warns of threads that draw from one stream or generator in an order that nothing fixes."""

    def __init__(self, name: str, generator: object, kind: Kind, undo: ExitStack) -> None:
        self._name, self._generator, self._listen = name, generator, kind.listen
        self._last: Lineage | None = None  # The thread or task that drew last.
        self._watch: Watch | None = None
        self._tries = 8
        undo.callback(lambda: self._watch.end() if self._watch else None)

    def thread_begins(self, parent: Lineage) -> None:
        if self._last and (self._last is parent or _is_over(self._last)):
            self._last = None
        if self._listen and self._tries and not (self._watch and self._watch.patience > 0):
            self._watch, self._tries = Watch(self._judge), self._tries - 1
            self._listen(self._generator, self._watch.hear, self._watch.undo)

    def _judge(self, watch: Watch, is_entropy: object) -> None:
        own = streams.lineage()
        if own is None or own is self._last or not (found := cause(any_library=self._name.startswith("PyTorch"))):
            return
        last, self._last = self._last, own
        if last is None or last.root is not own.root or last.thread is threading.current_thread():
            return
        if not (_is_over(last) and own in (last.parent, last.root)):  # Or it may have waited for the other.
            self._tries = 0
            watch.end()
            heading = f"this line draws from {self._name}{found.through}, as another thread does"
            why = "Which thread gets which numbers depends on timing, whatever the seed"
            give(Verdict(heading, why, "Give each thread or task a generator of its own", found.site))


def _is_over(lineage: Lineage) -> bool:
    return lineage.has_ended or not lineage.thread.is_alive()


def take(bits: int) -> int | None:
    """Under a seed, what to use instead of entropy."""
    if (lineage := streams.lineage()) is None:
        return None
    taken.append(key := lineage.next("entropy"))
    return number(key, bits)


@uncompiled
def seeded_from_entropy(title: str, remedy: str = "Pass it a fixed seed, or give the guard one") -> None:
    if found := cause():
        why = "With no seed, or with `None`, the call takes one from the operating system, whatever was seeded before"
        give(Verdict(f"this line takes a seed for {title} from entropy", why, remedy, found.site))


@uncompiled
def made_from_entropy(title: str) -> Watch | None:
    """A watch for the first draw of a new generator, since that may yet be seeded, restored or replaced."""
    scope, found = scopes.current(), cause()
    if scope is None or found is None:
        return None
    heading = f"this line makes a {title} generator from entropy{found.through}"
    why = "With no seed it takes one from the operating system. Seeding the global streams does not reach it"
    remedy = _REMEDIES.get(found.library, "Pass a seed, which is often named `seed`, `rng` or `random_state`")

    def judge(watch: Watch, is_entropy: Callable[[], bool]) -> None:
        if cause(any_library=True):
            watch.end()
            if is_entropy():
                give(Verdict(heading, why, remedy, found.site))

    return None if (heading, found.site[:2]) in scope.told else Watch(judge)


def give(verdict: Verdict) -> None:
    if not any(take_away(verdict) for take_away in couriers):
        report.caution(verdict.heading, verdict.why, verdict.remedy, Place(verdict.site))


class Cause(NamedTuple):
    site: Site
    library: str | None  # The package that acted for the line, if the line did not act itself.

    @property
    def through(self) -> str:
        return f" through `{self.library}`" if self.library not in (None, "torch") else ""


def cause(any_library: bool = False) -> Cause | None:
    """Follow the running call out to the user's line. None if there is no such line, or no reason to trouble it."""
    library = None
    for frame in stack():
        code, module = frame.f_code, module_of(frame)
        if _is_users(frame):
            site = _unless_excused(frame)
            return Cause(site, library) if site and not _is_discarded() else None
        if code.co_name == "<module>":  # A library is being imported.
            return None
        if library is None and not f"{module}.".startswith(_CONDUITS) and not code.co_filename.startswith("<"):
            if module == _LOADER or not (any_library or f"{module}.".startswith(_MODELLING)):
                return None
            library = module.partition(".")[0]
    return None


def users_line() -> Site | None:
    return next((_unless_excused(frame) for frame in stack() if _is_users(frame)), None)


def _unless_excused(frame: FrameType) -> Site | None:
    site = Site(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
    return None if _EXCUSED.search(site.text) else site


def _is_users(frame: FrameType) -> bool:
    code, module = frame.f_code, module_of(frame)
    if code.co_filename == "<string>" and (module != "__main__" or code.co_name == "__init__"):
        return False  # Generated, as a dataclass's constructor is.
    kind = owner(code.co_filename)
    return kind is Owner.USER or (kind is Owner.LIBRARY and module == "__main__")


def _is_discarded() -> bool:
    return any(
        frame.f_code.co_name in _DISCARDING_FUNCTIONS or f"{module_of(frame)}.".startswith(_DISCARDING_MODULES)
        for frame in stack()
    )
