"""NumPy's generators, and Numba's copy of its global stream.

NumPy's classes are compiled and cannot be wrapped, and replacing them or its functions would break `isinstance`,
pickling and Numba. But they get two things from Python: all entropy comes from `randbits`, and each draw holds a lock.
So a generator is listened to through a lock of our class.
"""

import functools
import gc
import importlib
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

from d9m._core import digests, draws
from d9m._core.frames import module_of, stack
from d9m._core.generators import occurs
from d9m._core.keys import Key, material, number
from d9m._core.patches import Function, Patch, intercepting, set_attribute
from d9m._core.streams import Kind, Listener, Stream
from d9m._core.uncompiled import uncompiled

_RLock: Any = type(threading.RLock())
_LEAST_ENTROPY = 2**100  # NumPy takes 128 bits.
_RESTORING = frozenset({"get_state", "set_state", "__setstate__"})

_entropy: Any = None  # What the global stream started from, or the last state in which it was known to be unseeded.
_making = threading.local()  # A bit generator makes its lock and then takes entropy, unless a `SeedSequence` took it.


def load() -> None:
    """NumPy imports its global stream on first use."""
    getattr(sys.modules.get("numpy"), "random", None)


def make(key: Key) -> Any:
    module = importlib.import_module("numpy.random")
    return module.Generator(module.PCG64(number(key, 128)))  # By name: the algorithm behind `default_rng` may change.


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _plain(value) for name, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def _seed_bits(bits: Any, key: Key) -> None:
    bits.state = type(bits)(number(key, 128)).state


def _write_bits(bits: Any, state: dict[str, Any]) -> None:
    bits.state = state


def _seed_random_state(generator: Any, key: Key) -> None:
    # Its `seed` method refuses any bit generator but MT19937.
    algorithm = getattr(sys.modules["numpy.random"], generator.get_state(legacy=False)["bit_generator"])
    generator.set_state(algorithm(number(key, 128)).state)


def _follows(before: dict[str, Any], after: dict[str, Any], reach: int = 2**18) -> bool:
    def outputs(state: dict[str, Any]) -> Callable[[int], bytes]:
        (bits := algorithm(0)).state = state
        return lambda count: bits.random_raw(count).tobytes()

    name = before["bit_generator"]
    algorithm: Any = vars(sys.modules["numpy.random"]).get(name)
    if after["bit_generator"] != name or algorithm is None:
        return False
    if name.startswith("PCG64"):  # Each seed has its own increment, which draws leave alone.
        return bool(before["state"]["inc"] == after["state"]["inc"])
    return occurs(outputs(after)(3), outputs(before), reach)


def _global(module: ModuleType) -> Any:
    return module.get_state.__self__


def _words(key: Key) -> list[int]:
    return list(struct.unpack("<8I", material(key, 32)))  # A single number may have only 32 bits.


def _own_seed(module: ModuleType, given: int | Key) -> str | None:
    """The stream does not keep its seed, so its state stands for that."""
    (ours := module.RandomState(module.MT19937(0))).seed(given if isinstance(given, int) else _words(given))
    state = RANDOM_STATE.read(module)
    return None if _follows(RANDOM_STATE.read(ours), state) else material((repr(state),), 16).hex()


def _start(module: ModuleType, seed: int, undo: ExitStack) -> None:
    _remember(module)
    undo.callback(module.set_state, module.get_state(legacy=False))
    _global(module).seed(seed)  # The program may have assigned a number to `np.random.seed`.


def _remember(module: ModuleType) -> None:
    """Seeding drops the sequence that tells where the stream began."""
    global _entropy
    bits = getattr(_global(module), "_bit_generator", None)
    entropy = getattr(getattr(bits, "_seed_seq", None), "entropy", None)
    if type(bits) is module.MT19937 and type(entropy) is int and entropy >= _LEAST_ENTROPY:
        _entropy = entropy


def _holds_entropy(module: ModuleType) -> bool:
    global _entropy
    _remember(module)
    start, state = module.MT19937(_entropy).state if type(_entropy) is int else _entropy, module.get_state(legacy=False)
    _entropy = state if start and _follows(start, state, 2**22) else None
    return _entropy is not None


class _Lock(_RLock):  # type: ignore[misc]
    """As fast as any, until it is made a `_TellingLock`."""

    made_at: tuple[int, int] | None = None
    tell: Callable[[], None] | None = None

    def listen(self, tell: Callable[[], None], undo: ExitStack) -> None:
        self.tell, self.__class__ = tell, _TellingLock
        undo.callback(setattr, self, "tell", None)
        undo.callback(setattr, self, "__class__", _Lock)


class _TellingLock(_Lock):
    @uncompiled
    def __exit__(self, *error: object) -> None:
        tell, self.tell = self.tell, None  # Reading the state takes the lock too.
        try:
            if tell is not None:
                tell()
        finally:
            self.tell = tell if type(self) is _TellingLock else None
            self.release()


def _listen(generator: Any, listener: Listener, undo: ExitStack) -> None:
    module = sys.modules["numpy.random"]
    if type(generator) not in (module.Generator, module.RandomState):  # A subclass's `__init__` may do anything.
        return
    bits = generator._bit_generator

    def position() -> tuple[Any, ...]:
        state = bits.state["state"]
        return (state["pos"], state["key"][0]) if "key" in state and "pos" in state else (repr(state),)

    last = position()

    def tell() -> None:
        nonlocal last
        before, last = last, position()
        listener((lambda: _holds_entropy(module)) if last != before else None)

    lock = next((each for each in gc.get_referents(generator) if type(each) is _Lock), None)  # No attribute shows it.
    if lock is None or lock is bits.lock:
        del lock  # Or this name would count as a reference.
        alone = module.Generator(module.PCG64(0))
        if generator is not _global(module) and sys.getrefcount(bits.lock) > sys.getrefcount(alone.bit_generator.lock):
            return  # Another generator has this lock too, and only that keeps their draws apart.
        # A generator takes its lock from its bit generator in `__init__`, which also drops a spare normal number.
        # No thread may draw until that is back. The lock stays, since one may hold it when the watch ends.
        with bits.lock, (lock := _Lock()):
            state = generator.get_state(legacy=False) if type(generator) is module.RandomState else {}
            generator.__init__(SimpleNamespace(capsule=bits.capsule, lock=lock))
            generator._bit_generator = bits
            if state.get("has_gauss"):
                generator.set_state(state)
    lock.listen(tell, undo)


def _callers_frame() -> FrameType:
    """That of the code which called NumPy."""
    return next((frame for frame in stack() if not module_of(frame).startswith("d9m.")), sys._getframe())


def _instruction() -> tuple[int, int]:
    frame = _callers_frame()
    return id(frame.f_code), frame.f_lasti


@uncompiled
def _make_lock() -> _Lock:
    _making.lock = lock = _Lock()
    lock.made_at = _instruction()
    code, entropy, watch = vars(_making).pop("sequence", (None, 0, None))
    if code == lock.made_at[0]:
        _await_draw(lock, entropy, watch)
    return lock


def _await_draw(lock: _Lock, entropy: int, watch: draws.Watch) -> None:
    """`RandomState(n)` starts from entropy and then lets go of it, as `seed` does. A restored state leaves no sign."""
    held = [entropy, entropy + 1]

    def tell() -> None:
        if _instruction() == lock.made_at:
            return
        if sys.getrefcount(held[0]) > sys.getrefcount(held[1]) and _RESTORING.isdisjoint(
            _callers_frame().f_code.co_names
        ):
            watch.hear(lambda: True)
        else:
            watch.end()

    if "state" not in _callers_frame().f_code.co_names:
        lock.listen(tell, watch.undo)


@uncompiled
def _randbits(original: Function, count: int) -> int:
    if (derived := draws.take(count)) is not None:
        return derived
    entropy: int = original(count)
    lock, found = vars(_making).pop("lock", None), draws.cause()
    if found is None or module_of(_callers_frame()) == "numpy.random._pickle":
        return entropy
    if lock and lock.made_at == _instruction():
        if watch := draws.made_from_entropy("NumPy"):
            _await_draw(lock, entropy, watch)
    elif not found.library:
        draws.seeded_from_entropy("NumPy")
    elif watch := draws.made_from_entropy("NumPy"):
        _making.sequence = _instruction()[0], entropy, watch
    return entropy


def _swap_locks(module: ModuleType, undo: ExitStack) -> None:
    bits = module.bit_generator
    set_attribute(bits, "RLock" if hasattr(bits, "RLock") else "Lock", _make_lock, undo)  # It varies by release.


def _numba_states(helpers: ModuleType) -> list[int]:
    """The addresses of the calling thread's two: one for `random`, one for `np.random`."""
    return [helpers.rnd_get_py_state_ptr(), helpers.rnd_get_np_state_ptr()]


def _seed_numba(helpers: ModuleType, key: Key) -> None:
    for place, address in enumerate(_numba_states(helpers)):
        helpers.rnd_seed(address, material((key, place), 32))


def _read_numba(helpers: ModuleType) -> list[Any]:
    return [list(helpers.rnd_get_state(address)) for address in _numba_states(helpers)]


def _write_numba(helpers: ModuleType, states: list[Any]) -> None:
    for address, state in zip(_numba_states(helpers), states, strict=True):
        helpers.rnd_set_state(address, tuple(state))


def _start_numba(helpers: ModuleType, seed: int, undo: ExitStack) -> None:
    undo.callback(_write_numba, helpers, _read_numba(helpers))
    _seed_numba(helpers, (seed, "numba"))  # The seed itself would repeat NumPy's numbers.


NUMPY = Kind(
    lambda generator, key: _seed_bits(generator.bit_generator, key),
    lambda generator: _plain(generator.bit_generator.state),
    lambda generator, state: _write_bits(generator.bit_generator, state),
    _follows,
    _listen,
)
RANDOM_STATE = Kind(
    _seed_random_state,
    lambda generator: _plain(generator.get_state(legacy=False)),
    lambda generator, state: generator.set_state(state),
    _follows,
    _listen,
)
KINDS = {
    ("numpy", "Generator"): NUMPY,
    ("numpy", "BitGenerator"): Kind(_seed_bits, lambda bits: _plain(bits.state), _write_bits, _follows),
    ("numpy", "RandomState"): RANDOM_STATE,
}
STREAMS = [
    Stream(
        "numpy",
        "NumPy",
        "numpy.random",
        RANDOM_STATE._replace(
            seed=lambda module, key: _global(module).seed(_words(key)),
            listen=lambda module, listener, undo: _listen(_global(module), listener, undo),
        ),
        _start,
        plain=lambda module, seed: module.seed(seed),
        generator=_global,
        holds_entropy=_holds_entropy,
        own_seed=_own_seed,
        checksums=lambda module: {"numpy": digests.numpy_state(_global(module)._bit_generator)},
    ),
    Stream(
        "numba",
        "Numba",
        "numba._helperlib",
        Kind(_seed_numba, _read_numba, _write_numba),
        _start_numba,
        ".rnd_get_py_state_ptr .rnd_get_np_state_ptr .rnd_seed .rnd_get_state .rnd_set_state",
        is_per_thread=True,
    ),
]
_RANDBITS = "bit_generator.randbits"
_WHAT, _TRIED = "NumPy's generators that take entropy", "NumPy 1.23 and 2.4"
PATCHES = [
    Patch("numpy.random", intercepting({_RANDBITS: _randbits}), _WHAT, f".{_RANDBITS}", tried=_TRIED),
    Patch("numpy.random", _swap_locks, _WHAT, wanted=draws.is_unseeded, tried=_TRIED),
    Patch(
        "numpy.random",
        functools.partial(draws.watch_unseeded, STREAMS[0]),
        "whether NumPy's global stream is seeded",
        ".mtrand._rand._bit_generator._seed_seq",
        draws.is_unseeded,
        _TRIED,
    ),
    Patch("numba._helperlib", None, "the state of Numba's global stream", tried="Numba 0.68"),
]
