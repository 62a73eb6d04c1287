"""Key each thread by the order of starting, and each task of a pool by the order of submission.

In a worker process, the key seeds every stream. In a thread it serves only what would have taken entropy, since the
global streams belong to all threads.
"""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from d9m._core import draws, report, scopes, streams
from d9m._core.frames import Site
from d9m._core.generators import kind_of
from d9m._core.keys import Key, Lineage, number
from d9m._core.patches import Function, Patch, fail_safe, wrap
from d9m._core.scopes import Policy
from d9m._guard import kept, process

_sharing: dict[str, draws.Sharing] = {}
# As of each pool's first task. Later, a thread that takes its results may be drawing.
_own_seeds: "weakref.WeakKeyDictionary[object, Key]" = weakref.WeakKeyDictionary()
_seeded: list[ExitStack] = []  # The undo of the patch on threads, while it is in place.


class _Task:
    """A function with its key. One that is pickled is on its way to another process."""

    def __init__(self, function: Function, key: Key, parent: Lineage, policy: Policy, is_alone: bool) -> None:
        self._function, self._key, self._parent, self._policy, self._is_alone = function, key, parent, policy, is_alone

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with Lineage(self._key, self._parent).running():
            return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (_in_worker, self._function, self._key, self._policy, self._is_alone)


def _in_worker(function: Function, key: Key, policy: Policy, is_alone: bool, /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        if not scopes.OPEN:  # This worker is older than the guard, or is joblib's and will outlive it.
            stack.callback(process.close_scope, process.open_scope(number(key, 32), policy))
        stack.enter_context(kept.task(function, key, is_alone))
        return function(*args, **kwargs)


def _tasks(pool: object) -> Callable[[Function, int], Function]:
    """For one submission, what makes a task of a function and its place."""
    parent, scope = streams.lineage(), scopes.current()
    if parent is None or scope is None:
        return lambda function, place: function
    key, is_alone = parent.next("task"), 1 in (getattr(pool, "_processes", 0), getattr(pool, "_max_workers", 0))
    if _is_threaded(pool):
        _thread_begins(parent)
    else:
        if pool not in _own_seeds:
            _own_seeds[pool] = streams.own_seeds()
        key += _own_seeds[pool]
    return lambda function, place: _Task(function, (key, place), parent, scope.policy, is_alone)


def _thread_begins(parent: Lineage) -> None:
    for undo in _seeded if parent.thread is parent.root.thread else ():
        with fail_safe(undo):
            for stream, module in streams.imported():
                if stream.module not in _sharing:
                    _sharing[stream.module] = draws.Sharing(stream, module, undo)
                _sharing[stream.module].thread_begins()


def _reach_threads(module: ModuleType, undo: ExitStack) -> None:
    def around(original: Function) -> Function:
        def start(thread: threading.Thread, *args: Any, **kwargs: Any) -> Any:
            if thread.ident is None and (parent := streams.lineage()):
                Lineage(parent.next("thread"), parent).hand_to(thread)
                if draws.cause():
                    _thread_begins(parent)
            return original(thread, *args, **kwargs)

        return start

    wrap(threading.Thread, "start", around, undo)


def _hear_threads(module: ModuleType, undo: ExitStack) -> None:
    _seeded.append(undo)
    undo.callback(_seeded.clear)
    undo.callback(_sharing.clear)


def _is_threaded(pool: object) -> bool:
    return any(base.__name__.startswith("ThreadPool") for base in type(pool).__mro__)


def _around_submit(submit: Function) -> Function:
    def keyed(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        make = _tasks(pool)
        if args:
            return submit(pool, make(args[0], 0), *args[1:], **kwargs)
        return submit(
            pool, **{name: make(each, 0) if name in ("func", "fn") else each for name, each in kwargs.items()}
        )

    return keyed


def _around_map(is_starred: bool, map_: Function) -> Function:
    """Each item is a task, so that the size of the chunks does not matter."""

    def keyed(pool: Any, /, func: Function, iterable: Any, *args: Any, **kwargs: Any) -> Any:
        make = _tasks(pool)
        pairs = ((make(func, place), item) for place, item in enumerate(iterable))
        return map_(pool, _apply_starred if is_starred else _apply, pairs, *args, **kwargs)

    return keyed


def _apply(pair: tuple[Function, Any]) -> Any:
    return pair[0](pair[1])


def _apply_starred(function: Function, args: Any) -> Any:
    return function(*args)


def _around_start(start: Function) -> Function:
    signature = inspect.signature(start)

    def __init__(*args: Any, **kwargs: Any) -> None:
        call, scope = signature.bind(*args, **kwargs), scopes.current()
        if scope and callable(initializer := call.arguments.get("initializer")) and not _is_threaded(args[0]):
            is_alone, parent = call.arguments.get("max_workers") == 1, streams.lineage()
            key = parent.next("worker") if parent and is_alone else None
            call.arguments["initializer"] = functools.partial(kept.initialise, initializer, scope.policy, key)
        start(*call.args, **call.kwargs)

    return __init__


def _reach_pool(module: ModuleType, undo: ExitStack) -> None:
    wrap(module.Pool, "__init__", _around_start, undo)
    wrap(module.Pool, "apply_async", _around_submit, undo)
    for name in "map", "map_async", "imap", "imap_unordered", "starmap", "starmap_async":
        wrap(module.Pool, name, functools.partial(_around_map, name.startswith("star")), undo)


def _reach_executor(module: ModuleType, undo: ExitStack) -> None:
    wrap(module.ProcessPoolExecutor, "__init__", _around_start, undo)
    wrap(module.ProcessPoolExecutor, "submit", _around_submit, undo)


def _reach_thread_executor(module: ModuleType, undo: ExitStack) -> None:
    wrap(module.ThreadPoolExecutor, "submit", _around_submit, undo)


def _watching_arguments(tasks: Iterable[Any], site: Site) -> Iterator[Any]:
    """Pass joblib's tasks on, and report a generator that the first two are both given."""
    first: list[Any] = []
    for place, task in enumerate(tasks):
        held = [each for each in (*task[1], *task[2].values()) if kind_of(each)] if place < 2 else []
        if any(each is other for each in held for other in first):
            why = "Threads race for it, and processes get a copy for each batch, whose size depends on timing"
            remedy = "Give each task a generator of its own, as from `rng.spawn(n)`"
            draws.give(draws.Verdict("this line gives one generator to several of joblib's tasks", why, remedy, site))
        first = held
        yield task


def _reach_joblib(module: ModuleType, undo: ExitStack) -> None:
    """It batches tasks by how long they take, so they are keyed before that."""

    def around(run: Function) -> Function:
        def __call__(parallel: Any, iterable: Any) -> Any:
            if not type(parallel._backend).__module__.startswith("joblib._parallel_backends"):
                report.unchecked("the seeds of joblib's tasks", "their backend may run them where there is no d9m")
                return run(parallel, iterable)
            make, found = _tasks(parallel), draws.cause()
            is_raced = (
                found and not found.library and parallel.n_jobs not in (None, 1) and parallel.batch_size == "auto"
            )
            given = _watching_arguments(iterable, found.site) if found and is_raced else iterable
            tasks = ((make(task[0], place), *task[1:]) for place, task in enumerate(given))
            return run(parallel, list(tasks) if hasattr(iterable, "__len__") else tasks)

        return __call__

    wrap(module.Parallel, "__call__", around, undo)


_patch = functools.partial(Patch, covers="the seeds of a pool's tasks", wanted=lambda _: streams.root() is not None)
PATCHES = [
    _patch("sys", _reach_threads, covers="the generators that threads make"),
    _patch("sys", _hear_threads, covers="threads that share a stream"),
    _patch("multiprocessing.pool", _reach_pool),
    _patch("multiprocess.pool", _reach_pool),
    _patch("concurrent.futures.process", _reach_executor),
    _patch("concurrent.futures.thread", _reach_thread_executor),
    _patch("loky.process_executor", _reach_executor),
    _patch("joblib.externals.loky.process_executor", _reach_executor, optional=True),
    _patch("joblib", _reach_joblib, tried="joblib 1.6"),
]
