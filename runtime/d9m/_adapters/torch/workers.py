"""Find DataLoader workers that repeat one stream, and bring all workers' warnings to the main process.

Only the main process can compare workers, so each sends word with its first batches of where its streams stood.
"""

import functools
import hashlib
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any, NamedTuple

from d9m._core import draws, scopes
from d9m._core.draws import Verdict
from d9m._core.frames import callers
from d9m._core.generators import generators_in, global_generators, is_on_cpu, kind_of
from d9m._core.patches import Function, fail_safe, intercept

_BATCHES = 2  # The second shows a generator that is made on first use.
_MOST_GENERATORS = 64


class _Start(NamedTuple):
    """The state from which a worker drew."""

    name: str
    worker: int
    mark: bytes  # Of the state and of this pass over the loader.


class _Parcel:
    """Unpickles as the batch that it holds."""

    def __init__(self, batch: object, news: list[_Start | Verdict]) -> None:
        self._contents = batch, news

    def __reduce__(self) -> tuple[Any, ...]:
        return _deliver, self._contents


_fetched = 0  # By this worker.
_outbox: dict[Verdict, bool] = {}  # Its warnings, and whether a batch has taken each along.
_inbox: deque[_Start | Verdict] = deque()
_first_drawers: dict[bytes, int] = {}
_checked: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # Loaders, by their ids.
_is_checked = False  # Whether the workers that are being forked belong to one of those, and need not search again.


def install(torch: ModuleType, undo: ExitStack) -> None:
    data = torch.utils.data
    for fetcher in data._utils.fetch._MapDatasetFetcher, data._utils.fetch._IterableDatasetFetcher:
        intercept(fetcher, "fetch", functools.partial(_fetch, undo), undo)
    iterator = data.dataloader._MultiProcessingDataLoaderIter
    intercept(iterator, "__init__", _start, undo)
    intercept(iterator, "_process_data", functools.partial(_receive, undo), undo)
    draws.couriers.append(_withhold)
    undo.callback(draws.couriers.remove, _withhold)
    for kept in _inbox, _first_drawers, _checked:
        undo.callback(kept.clear)


def is_loader(value: object) -> bool:
    return any(base.__name__ == "DataLoader" and base.__module__.startswith("torch.") for base in type(value).__mro__)


def retire_workers(loader: Any) -> None:
    """Make a DataLoader's next pass start new workers. Persistent ones would carry their streams into it.

    The old ones end with the last reference to their iterator, so a pass that is under way can finish.
    """
    if is_loader(loader) and getattr(loader, "persistent_workers", False):
        loader._iterator = None


def _worker() -> Any:
    return sys.modules["torch"].utils.data.get_worker_info()


def _withhold(verdict: Verdict) -> bool:
    if is_worker := _worker() is not None:
        _outbox.setdefault(verdict, False)
    return is_worker


def _start(original: Function, iterator: Any, /, loader: Any, *args: Any, **kwargs: Any) -> None:
    global _is_checked
    _is_checked, iterator._d9m_loader = id(loader) in _checked, weakref.ref(loader)
    original(iterator, loader, *args, **kwargs)


def _fetch(undo: ExitStack, original: Function, fetcher: Any, /, *args: Any, **kwargs: Any) -> Any:
    if next(callers()) != "torch.utils.data._utils.worker":
        return original(fetcher, *args, **kwargs)
    states = _states_to_compare(fetcher)
    batch = original(fetcher, *args, **kwargs)
    news: list[_Start | Verdict] = [verdict for verdict, is_sent in _outbox.items() if not is_sent]
    _outbox.update(dict.fromkeys(_outbox, True))
    with fail_safe(undo):
        news += _drawn_from(states)
    return _Parcel(batch, news) if news else batch


def _states_to_compare(fetcher: Any) -> list[tuple[str, Any, Any]]:
    global _fetched
    _fetched += 1
    if _fetched > _BATCHES or _worker().num_workers < 2 or _is_checked:
        return []
    if hasattr(fetcher, "dataset_iter"):  # Workers may shuffle an iterable alike on purpose, and each take a share.
        return []
    found = [(f"{title}'s global stream", generator) for title, generator in global_generators().items()]
    for holder in "dataset", "collate_fn":
        found += [(f"`{holder}{held.path}`", held.generator) for held in generators_in(getattr(fetcher, holder))]
    for module in dict.fromkeys([type(fetcher.dataset).__module__, "__main__"]):
        variables = getattr(sys.modules.get(module), "__dict__", {})
        found += [(f"`{name}`", value) for name, value in list(variables.items()) if kind_of(value)]
    on_cpu = [(name, each) for name, each in found[:_MOST_GENERATORS] if is_on_cpu(each)]
    return [(name, each, kind.read(each)) for name, each in on_cpu if (kind := kind_of(each)) and kind.follows]


def _drawn_from(states: list[tuple[str, Any, Any]]) -> Iterator[_Start]:
    """A stream that was seeded anew for each sample does not follow from where it stood."""
    for name, generator, before in states:
        kind, worker = kind_of(generator), _worker()
        if kind and kind.follows and (after := kind.read(generator)) != before and kind.follows(before, after):
            yield _Start(name, worker.id, hashlib.sha256(repr((worker.seed - worker.id, before)).encode()).digest())


def _deliver(batch: object, news: list[_Start | Verdict]) -> object:
    """This may run in the thread that pins memory, which a warning that is made an error would kill."""
    if scopes.OPEN:
        _inbox.extend(news)
    return batch


def _receive(undo: ExitStack, original: Function, iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
    batch = original(iterator, *args, **kwargs)
    # Not sooner: a program that looks at one batch first has not heard from the second worker.
    with fail_safe(undo):
        if iterator._num_yielded + 1 == _BATCHES * iterator._num_workers and hasattr(iterator, "_d9m_loader"):
            if (loader := iterator._d9m_loader()) is not None:
                _checked[id(loader)] = loader
    if _inbox:
        _read_inbox()
    return batch


def _read_inbox() -> None:
    with suppress(IndexError):  # It is empty. Loaders in other threads read it too.
        while True:
            news = _inbox.popleft()
            if isinstance(news, Verdict):
                draws.give(news)
            elif _first_drawers.setdefault(news.mark, news.worker) != news.worker and (site := draws.users_line()):
                heading = f"this DataLoader's workers all draw the same numbers from {news.name}"
                why = "Each has a copy of one state, or was given one seed, so their samples share their random choices"
                remedy = "In `worker_init_fn`, seed it from `torch.utils.data.get_worker_info().seed`, the worker's own"
                draws.give(Verdict(heading, why, remedy, site))
