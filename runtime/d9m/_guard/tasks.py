"""Key each thread by the order of starting, and each task of a pool by the order of submission.

In a worker process, the key seeds every stream. In a thread it serves only what would have taken entropy, since most
global streams belong to all threads.
"""

import functools
import inspect
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from d9m._core import draws, report, scopes, streams
from d9m._core.frames import Site, here
from d9m._core.generators import kind_of, within_reach
from d9m._core.keys import Key, Lineage, lineage_of, number
from d9m._core.patches import Function, Patch, fail_safe, intercept, intercepting
from d9m._core.scopes import Policy
from d9m._guard import kept, process

_MOST_SHARED = 24  # Generators are added only while fewer are watched, the global streams included.
_SEARCHED_AT = (1, 8, 64)  # Which of a line's tasks start a search for generators. The first tasks may make some.
_MOST_SEARCHES = 16  # For one line under all guards, since each step may have its own.

_sharing: dict[int, draws.Sharing] = {}
_begun: Counter[object] = Counter()  # By line and function, as is the next.
_searches: Counter[object] = Counter()
# As of each pool's first task. Later, a thread that takes its results may be drawing.
_own_seeds: "weakref.WeakKeyDictionary[object, Key]" = weakref.WeakKeyDictionary()
_seeded: list[ExitStack] = []  # The undo of the patch on threads, while it is in place.


class _Task:
    """A function with its key. One that is pickled is on its way to another process."""

    def __init__(self, function: Function, key: Key, parent: Lineage, policy: Policy, pool: object) -> None:
        self._function, self._key, self._parent, self._policy = function, key, parent, policy
        self._is_alone = 1 in (getattr(pool, "_processes", 0), getattr(pool, "_max_workers", 0))
        self._may_be_seeded = self._is_alone or bool(getattr(pool, "_initializer", None))  # By the program.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._may_be_seeded and threading.current_thread() is not self._parent.thread:
            streams.seed_thread(self._key)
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


def _tasks(pool: object, function: object = None, arguments: object = None) -> Callable[[Function, int], Function]:
    """For one submission, what makes a task of a function and its place."""
    parent, scope = streams.lineage(), scopes.current()
    if parent is None or scope is None:
        return lambda function, place: function
    key = parent.next("task")
    if _is_threaded(pool):
        _thread_begins(parent, function, arguments)
    else:
        if pool not in _own_seeds:
            _own_seeds[pool] = streams.own_seeds()
        key += _own_seeds[pool]
    return lambda function, place: _Task(function, (key, place), parent, scope.policy, pool)


def _thread_begins(parent: Lineage, function: object, arguments: object) -> None:
    """Listen to the global streams, and to the generators that a thread which calls `function` can reach."""
    for undo in _seeded if parent.thread is parent.root.thread else ():
        with fail_safe(undo):
            found = [(f"{each.title}'s global stream", module, each.kind) for each, module in streams.imported()]
            if len(_sharing) < _MOST_SHARED and _is_due_a_search(function):
                name = getattr(function, "__name__", "function")
                held = within_reach(function, [(name, function), ("args", arguments)])
                found += [each for each in held if id(each.generator) not in _sharing][: _MOST_SHARED - len(_sharing)]
            for name, generator, kind in found:
                if kind.listen and id(generator) not in _sharing:
                    _sharing[id(generator)] = draws.Sharing(name, generator, kind, undo)
            for sharing in _sharing.values():
                sharing.thread_begins(parent)


def _is_due_a_search(function: object) -> bool:
    if function is None or (site := here()) is None:
        return False
    job = site, getattr(function, "__code__", type(function))
    _begun[job] += 1
    _searches[job] += _begun[job] in _SEARCHED_AT
    return _begun[job] in _SEARCHED_AT and _searches[job] <= _MOST_SEARCHES


def _start_thread(start: Function, thread: threading.Thread, /, *args: Any, **kwargs: Any) -> Any:
    if thread.ident is None and (parent := streams.lineage()):
        Lineage(parent.next("thread"), parent).hand_to(thread)
        if draws.cause():
            _thread_begins(parent, vars(thread).get("_target") or type(thread).run, vars(thread))
    return start(thread, *args, **kwargs)


def _run_thread(run: Function, thread: threading.Thread) -> None:
    if own := lineage_of(thread):
        streams.seed_thread(own.key)
    run(thread)


def _hear_threads(module: ModuleType, undo: ExitStack) -> None:
    _seeded.append(undo)
    for each in _seeded, _sharing, _begun:
        undo.callback(each.clear)


def _is_threaded(pool: object) -> bool:
    return any(base.__name__.startswith("ThreadPool") for base in type(pool).__mro__)


def _submit(submit: Function, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    make = _tasks(pool, args[0] if args else kwargs.get("func"), (*args[1:], kwargs))
    if args:
        return submit(pool, make(args[0], 0), *args[1:], **kwargs)
    return submit(pool, **{name: make(each, 0) if name in ("func", "fn") else each for name, each in kwargs.items()})


def _map(
    apply: Function, map_: Function, pool: Any, /, func: Function, iterable: Any, *args: Any, **kwargs: Any
) -> Any:
    """Each item is a task, so that the size of the chunks does not matter."""
    make = _tasks(pool, func, iterable)
    return map_(pool, apply, ((make(func, place), item) for place, item in enumerate(iterable)), *args, **kwargs)


def _apply(pair: tuple[Function, Any]) -> Any:
    return pair[0](pair[1])


def _apply_starred(function: Function, args: Any) -> Any:
    return function(*args)


def _start_pool(start: Function, /, *args: Any, **kwargs: Any) -> None:
    call, scope = inspect.signature(start).bind(*args, **kwargs), scopes.current()
    if scope and callable(initializer := call.arguments.get("initializer")) and not _is_threaded(args[0]):
        is_alone, parent = call.arguments.get("max_workers") == 1, streams.lineage()
        key = parent.next("worker") if parent and is_alone else None
        call.arguments["initializer"] = functools.partial(kept.initialise, initializer, scope.policy, key)
    start(*call.args, **call.kwargs)


def _watching_joblib(tasks: Iterable[Any], site: Site, is_threaded: bool) -> Iterator[Any]:
    """Pass its tasks on, and report a generator that the first two are both given."""
    first: list[Any] = []
    for place, task in enumerate(tasks):
        if is_threaded and not place and (parent := streams.lineage()):
            _thread_begins(parent, task[0], None)  # Its pool gets the function inside a `_Task`, where no search goes.
        held = [each for each in (*task[1], *task[2].values()) if kind_of(each)] if place < 2 else []
        if any(each is other for each in held for other in first):
            why = "Threads race for it, and processes get a copy for each batch, whose size depends on timing"
            remedy = "Give each task a generator of its own, as from `rng.spawn(n)`"
            draws.give(draws.Verdict("this line gives one generator to several of joblib's tasks", why, remedy, site))
        first = held
        yield task


def _run_joblib(run: Function, parallel: Any, /, iterable: Any) -> Any:
    """It batches tasks by how long they take, so they are keyed before that."""
    if not type(parallel._backend).__module__.startswith("joblib._parallel_backends"):
        report.unchecked("the seeds of joblib's tasks", "their backend may run them where there is no d9m")
        return run(parallel, iterable)
    make, found, given = _tasks(parallel), draws.cause(), iterable
    if found and not found.library and parallel.n_jobs not in (None, 1) and parallel.batch_size == "auto":
        given = _watching_joblib(iterable, found.site, getattr(parallel._backend, "uses_threads", False))
    tasks = ((make(task[0], place), *task[1:]) for place, task in enumerate(given))
    return run(parallel, list(tasks) if hasattr(iterable, "__len__") else tasks)


_MAPS = {
    f"Pool.{name}": functools.partial(_map, _apply_starred if name.startswith("star") else _apply)
    for name in ("map", "map_async", "imap", "imap_unordered", "starmap", "starmap_async")
}
_POOL = intercepting({"Pool.__init__": _start_pool, "Pool.apply_async": _submit, **_MAPS})
_EXECUTOR = intercepting({"ProcessPoolExecutor.__init__": _start_pool, "ProcessPoolExecutor.submit": _submit})
_patch = functools.partial(Patch, covers="the seeds of a pool's tasks", wanted=streams.is_seeded)
PATCHES = [
    _patch("threading", intercepting({"Thread.start": _start_thread}), covers="the generators that threads make"),
    _patch("sys", _hear_threads, covers="threads that share a stream"),
    _patch(
        "numba._helperlib",
        lambda module, undo: intercept(threading.Thread, "_bootstrap_inner", _run_thread, undo),
        covers="Numba's streams in threads",
        needs="threading.Thread._bootstrap_inner",
    ),
    _patch("multiprocessing.pool", _POOL),
    _patch("multiprocess.pool", _POOL),
    _patch("concurrent.futures.process", _EXECUTOR),
    _patch("concurrent.futures.thread", intercepting({"ThreadPoolExecutor.submit": _submit})),
    _patch("loky.process_executor", _EXECUTOR),
    _patch("joblib.externals.loky.process_executor", _EXECUTOR, optional=True),
    _patch("joblib", intercepting({"Parallel.__call__": _run_joblib}), tried="joblib 1.6"),
]
