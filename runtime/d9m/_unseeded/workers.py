"""Find DataLoader workers that repeat one stream, and bring all workers' warnings to the main process.

Only the main process can compare workers, so each sends word with its first batches of where its streams stood.
"""

import hashlib
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any, NamedTuple

from d9m._core import scopes
from d9m._core.patches import wrap
from d9m._unseeded import blame, lineage, verdicts
from d9m._unseeded.verdicts import Verdict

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
_inbox: deque[_Start | Verdict] = deque()
_first_drawers: dict[bytes, int] = {}
_checked: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # Loaders, by their ids.
_is_checked = False  # Whether the workers that are being forked belong to one of those, and need not search again.


def install(torch: ModuleType, undo: ExitStack) -> None:
    data = torch.utils.data
    for fetcher in data._utils.fetch._MapDatasetFetcher, data._utils.fetch._IterableDatasetFetcher:
        wrap(fetcher, "fetch", _around_fetch, undo)
    wrap(data.dataloader._MultiProcessingDataLoaderIter, "__init__", _around_start, undo)
    wrap(data.dataloader._MultiProcessingDataLoaderIter, "_process_data", _around_receipt, undo)
    for kept in _inbox, _first_drawers, _checked:
        undo.callback(kept.clear)


def _around_start(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        global _is_checked
        _is_checked, iterator._d9m_loader = id(loader) in _checked, weakref.ref(loader)
        original(iterator, loader, *args, **kwargs)

    return __init__


def _around_fetch(original: Callable[..., Any]) -> Callable[..., Any]:
    def fetch(fetcher: Any, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__") != "torch.utils.data._utils.worker":
            return original(fetcher, *args, **kwargs)
        states = _states_to_compare(fetcher)
        batch = original(fetcher, *args, **kwargs)
        unsent = [verdict for verdict, is_sent in verdicts.withheld.items() if not is_sent]
        verdicts.withheld.update(dict.fromkeys(unsent, True))
        news: list[_Start | Verdict] = [*unsent, *_drawn_from(states)]
        return _Parcel(batch, news) if news else batch

    return fetch


def _states_to_compare(fetcher: Any) -> list[tuple[str, Any, lineage.State]]:
    global _fetched
    _fetched += 1
    if _fetched > _BATCHES or verdicts.worker().num_workers < 2 or _is_checked:
        return []
    if hasattr(fetcher, "dataset_iter"):  # Workers may shuffle an iterable alike on purpose, and each take a share.
        return []
    generators = _generators(fetcher)[:_MOST_GENERATORS]
    return [(name, each, state) for name, each in generators if (state := lineage.state_of(each))]


def _generators(fetcher: Any) -> list[tuple[str, Any]]:
    from d9m._seeder.generators import kind_of  # That package imports this one.
    from d9m._seeder.holders import generators_in

    found = [
        ("Python's global stream", random._inst),
        ("PyTorch's global stream", sys.modules["torch"].default_generator),
    ]
    if numpy := sys.modules.get("numpy.random.mtrand"):
        found.append(("NumPy's global stream", numpy._rand))
    for holder in "dataset", "collate_fn":
        found += [(f"`{holder}{held.path}`", held.generator) for held in generators_in(getattr(fetcher, holder))]
    for module in dict.fromkeys([type(fetcher.dataset).__module__, "__main__"]):
        variables = getattr(sys.modules.get(module), "__dict__", {})
        found += [(f"`{name}`", value) for name, value in list(variables.items()) if kind_of(value)]
    return found


def _drawn_from(states: list[tuple[str, Any, lineage.State]]) -> Iterator[_Start]:
    """A stream that was seeded anew for each sample does not follow from where it stood."""
    for name, generator, before in states:
        after, worker = lineage.state_of(generator), verdicts.worker()
        if lineage.mark(before) != lineage.mark(after) and lineage.follows(before, after):
            text = repr((worker.seed - worker.id, lineage.mark(before)))
            yield _Start(name, worker.id, hashlib.sha256(text.encode()).digest())


def _deliver(batch: object, news: list[_Start | Verdict]) -> object:
    """This may run in the thread that pins memory, which a warning that is made an error would kill."""
    if scopes.OPEN:
        _inbox.extend(news)
    return batch


def _around_receipt(original: Callable[..., Any]) -> Callable[..., Any]:
    def receive(iterator: Any, *args: Any, **kwargs: Any) -> Any:
        batch = original(iterator, *args, **kwargs)
        # Not sooner: a program that looks at one batch first has not heard from the second worker.
        if iterator._num_yielded + 1 == _BATCHES * iterator._num_workers and hasattr(iterator, "_d9m_loader"):
            if (loader := iterator._d9m_loader()) is not None:
                _checked[id(loader)] = loader
        if _inbox:
            _read_inbox()
        return batch

    return receive


def _read_inbox() -> None:
    with suppress(IndexError):  # It is empty. Loaders in other threads read it too.
        while True:
            news = _inbox.popleft()
            if isinstance(news, Verdict):
                verdicts.give(news)
            elif _first_drawers.setdefault(news.mark, news.worker) != news.worker:
                if site := blame.users_line():
                    verdicts.give(verdicts.repeated_stream(news.name, site))
