"""The global streams of the libraries that the program has imported, or imports later.

Seeds are a stack of layers, one for each seeded guard. A layer seeds each stream as it meets it, and keeps the means to
put that back.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from d9m._core import report
from d9m._core.imports import ImportWatcher
from d9m._core.keys import Key, Lineage, number
from d9m._core.patches import lacking, lock

# It is told of a draw, with a test of whether that was from entropy. With None, it is told of a use that was no draw.
Listener = Callable[[Callable[[], bool] | None], None]


class Kind(NamedTuple):
    """How to seed, read and write a generator in place.

    A state is made of lists, dicts, numbers and strings alone, so that any checkpoint format can hold it.
    """

    seed: Callable[[Any, Key], object]
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    # Whether drawing leads from one state to the other, as opposed to seeding or restoring.
    follows: Callable[[Any, Any], bool] | None = None
    listen: Callable[[Any, Listener, ExitStack], None] | None = None


class Stream(NamedTuple):
    """A library's global stream. Each function takes the module, once the program has imported it."""

    name: str  # Part of a Seeder's stored state.
    title: str
    module: str
    kind: Kind
    start: Callable[[ModuleType, int, ExitStack], None]  # Seed it as the library's own call does, and record the undo.
    needs: str = ""  # As for a `Patch`.
    plain: Callable[[ModuleType, int], object] | None = None  # The public call, for a release that lacks those.
    generator: Callable[[ModuleType], object] = lambda module: None  # The object behind it.
    holds_entropy: Callable[[ModuleType], bool] = lambda module: False
    # If a fork passes it on: what tells the program's own seeds apart, or None if it runs on the given one.
    own_seed: Callable[[ModuleType, int | Key], int | str | None] = lambda module, given: None
    checksums: Callable[[ModuleType], dict[str, str]] | None = None  # By generator. Far faster than `read`.
    is_per_thread: bool = False  # Each thread has its own, which starts from entropy.


@dataclass(eq=False)
class _Layer:
    """What a stream gets is its state if there is one, else its part of the key, else the seed."""

    owner: object = None
    seed: int | None = None
    key: Key | None = None
    states: Mapping[str, Any] = field(default_factory=dict)
    lineage: Lineage | None = None
    undo: dict[str, ExitStack] = field(default_factory=dict)  # Of the streams that it has met.


STREAMS: dict[str, Stream] = {}  # By module.

_draws_on_import: dict[str, tuple[str, ...]] = {}
_modules: dict[str, ModuleType] = {}
_layers = [_Layer()]  # The bottom layer is never closed. It holds a seed given outside any seeded guard.
_is_watched_for_good = False


def register(streams: Collection[Stream], draws_on_import: Mapping[str, tuple[str, ...]]) -> None:
    """`draws_on_import` has, for a package, the modules of the streams that importing it draws from."""
    STREAMS.update({stream.module: stream for stream in streams})
    _draws_on_import.update(draws_on_import)
    _watcher.names.update(dict.fromkeys([*STREAMS, *draws_on_import]))


def imported() -> list[tuple[Stream, ModuleType]]:
    """Those that have been met while a seed or a Seeder was in force."""
    return [(STREAMS[name], module) for name, module in list(_modules.items())]


def root() -> Lineage | None:
    """That of the seed in force, if there is one."""
    return _layers[-1].lineage


def is_seeded(policy: object = None) -> bool:
    """Serves as a patch's `wanted`."""
    return root() is not None


def lineage() -> Lineage | None:
    """That of the running thread or task."""
    origin = _layers[-1].lineage
    return origin and origin.of_this_thread()


def own_seeds() -> Key:
    """What the program has put in place of the seed in force. It goes into its children's keys, so that it still wins.

    For another thread this is empty, as the streams move while it looks.
    """
    layer = _layers[-1]
    found: list[Key] = []
    for stream, module in imported() if layer.lineage and layer.lineage is lineage() else ():
        with _fail_safe(stream.module) as is_whole:
            given = layer.seed or 0 if layer.key is None else (layer.key, stream.name)
            if is_whole and (own := stream.own_seed(module, given)) is not None:
                found.append((stream.name, own))
    return tuple(sorted(found))


def push(owner: object, seed: int) -> None:
    _watcher.start()
    with lock:
        _layers.append(_Layer(owner, seed, lineage=Lineage((seed,))))
        _cover()


def pop(owner: object) -> None:
    with lock, ExitStack() as steps:
        index = next((index for index, layer in enumerate(_layers) if layer.owner is owner), None)
        if index is not None:
            steps.callback(_watcher.stop)
            layer = _layers.pop(index)
            if index < len(_layers):  # A later guard keeps its streams, and inherits the older ones to put back.
                _layers[index].undo.update(layer.undo)
            else:
                for undo in layer.undo.values():
                    steps.push(undo)


def reseed(seed: int, branch: Key = ()) -> None:
    """Seed every stream, until the innermost seeded guard ends if there is one. `branch` varies the derived seeds."""
    _watch()
    with lock:
        layer = _layers[-1]
        layer.seed, layer.key, layer.states, layer.lineage = seed, None, {}, Lineage((seed, *branch))
        for name in list(_modules):
            _start(name, seed, ExitStack())


def assign(key: Key | None, states: Mapping[str, Any], *, spared: Collection[str] = (), child: bool = False) -> None:
    """Give each stream its state. One that has none is seeded from `key`, or with no key is left alone.

    Under a seed, or for a `child`, what would take entropy follows from the key as well.
    """
    if not (child and root()):  # After a fork, the imports of other threads never end.
        _watch()
    with lock:
        layer = _layers[-1]
        layer.states = states
        if key is not None:
            layer.key, layer.lineage = key, Lineage(key) if child or layer.lineage else None
        for name in list(_modules):
            if name not in spared:
                _settle(name, key, states)


def seed_thread(key: Key) -> None:
    for stream, _ in imported():
        if stream.is_per_thread:
            _settle(stream.module, key, {})


def read() -> dict[str, Any]:
    _watch()
    owed = _layers[-1].states
    found = {stream.name: owed[stream.name] for stream in STREAMS.values() if stream.name in owed}
    for stream, module in imported():
        with _fail_safe(stream.module) as is_whole:
            if is_whole:
                found[stream.name] = stream.kind.read(module)
    return found


def first_state(stream: Stream) -> Any:
    """What the seed in force gives a stream as it is imported."""
    module = _modules[stream.module]
    with lock, ExitStack() as undo:
        undo.callback(stream.kind.write, module, stream.kind.read(module))
        _apply(_layers[-1], stream.module, ExitStack())
        return stream.kind.read(module)


@contextmanager
def restored_on_error() -> Iterator[None]:
    states, layer = read(), _layers[-1]
    fields = dict(vars(layer))
    try:
        yield
    except BaseException:
        assign(None, states)
        vars(layer).update(fields)
        raise


def _watch() -> None:
    global _is_watched_for_good
    _watcher.start()
    if _is_watched_for_good or len(_layers) > 1:
        _watcher.stop()
    else:
        _is_watched_for_good = True


def _start(name: str, seed: int, undo: ExitStack) -> None:
    with _fail_safe(name, seed) as is_whole:
        if is_whole:
            STREAMS[name].start(_modules[name], seed, undo)


def _settle(name: str, key: Key | None, states: Mapping[str, Any]) -> None:
    stream = STREAMS[name]
    if stream.name in states:
        if not _lacks(name):  # A state that does not fit is the caller's error.
            stream.kind.write(_modules[name], states[stream.name])
    elif key is not None:
        with _fail_safe(name, (key, stream.name)) as is_whole:
            if is_whole:
                stream.kind.seed(_modules[name], (key, stream.name))


@contextmanager
def _fail_safe(name: str, seed: int | Key | None = None) -> Iterator[bool]:
    """Give whether the library has the stream's private names. If not, or if the block fails, use its public call."""
    is_whole = not _lacks(name)
    try:
        yield is_whole
    except (AttributeError, ImportError, LookupError, TypeError) as error:
        is_whole = False
        _tell(name, f"made it fail with {error!r}")
    if not is_whole and seed is not None and (plain := STREAMS[name].plain):
        plain(_modules[name], seed if isinstance(seed, int) else number(seed, 32))


def _lacks(name: str) -> bool:
    if missing := lacking(name, STREAMS[name].needs):
        _tell(name, f"lacks `{missing}`")
    return bool(missing)


def _tell(name: str, problem: str) -> None:
    why = f"this release of `{name.partition('.')[0]}` {problem}"
    report.unchecked(f"the state of {STREAMS[name].title}'s global stream", why, unguarded=True)


def _on_import(name: str, module: ModuleType) -> None:
    if name in STREAMS and name not in _modules:
        with lock:
            _modules[name] = module
            _cover()


def _cover() -> None:
    """Apply each layer, from the bottom up, to the streams that it has not met."""
    for name in list(_modules):
        for layer in _layers:
            if name not in layer.undo:
                _apply(layer, name, layer.undo.setdefault(name, ExitStack()))


def _apply(layer: _Layer, name: str, undo: ExitStack) -> None:
    if layer.seed is not None:
        _start(name, layer.seed, undo)
    _settle(name, layer.key, layer.states)


@contextmanager
def _undoing_draws(package: str) -> Iterator[None]:
    """Take back what an import draws, so that a seed gives the same numbers whether or not it was the first import."""
    names, layer = _draws_on_import.get(package, ()), _layers[-1]
    plan = layer.seed, layer.key, layer.states
    names = () if plan == (None, None, {}) else names
    saved = {name: STREAMS[name].kind.read(_modules[name]) for name in names if name in _modules}
    try:
        yield
    finally:
        with lock:
            if layer is _layers[-1] and plan == (layer.seed, layer.key, layer.states):
                for name in names:
                    if name in saved:
                        STREAMS[name].kind.write(_modules[name], saved[name])
                    elif name in _modules:  # It came with this import.
                        _apply(layer, name, ExitStack())


_watcher = ImportWatcher((), _on_import, _undoing_draws)
