"""Threads, processes, pools and DataLoader workers."""

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from d9mlint.analysis.conditions import Bound
from d9mlint.analysis.effects import Join, Mark, Scoped, Spawn
from d9mlint.analysis.interpreter import attributes, calls, order_effects, sequences, usage
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.models.registry import ON_USE, Invocation, model
from d9mlint.analysis.names import SEED
from d9mlint.analysis.values import (
    INT,
    ITEM,
    NONE,
    ORDER,
    PER_WORKER,
    UNKNOWN,
    Arguments,
    Class,
    Const,
    Data,
    Disorder,
    Function,
    Instance,
    Items,
    Option,
    Partial,
    Thing,
    Value,
    is_none,
    spread,
    text_of,
)
from d9mlint.source.files import Site
from d9mlint.tables.schema import Row

FORK = "<fork>"
_KINDS = {"processes": "pool", "threads": "thread", "map": "map"}
_NUMBER = Data("int", None, PER_WORKER)
_SHARED = "<shared>"  # In a container that processes share. None until one of them writes to it.
_MAKE_QUEUES = [f"{p}multiprocessing{part}" for p in ("", "torch.") for part in ("", ".Context", ".Manager")]
_FIRST_TORCH_TO_SEED_NUMPY_IN_WORKERS = (1, 9)


@contextmanager
def _in_worker(vm: Machine, spawn: Spawn) -> Iterator[None]:
    now, outer = vm.now, (vm.now.thread, vm.now.step)
    racing = spawn.kind == "thread" and (spawn.many or now.looping > 0)
    now.thread, now.step = spawn if spawn.kind == "thread" else now.thread, None
    try:
        with (
            vm.inside(spawn),
            order_effects.walking(vm, Disorder("completion", spawn.site) if racing else None, UNKNOWN),
        ):
            vm.out += [Mark("races", spawn.site)] if racing else []  # It keeps a worker that only appends in the trace.
            yield
    finally:
        now.thread, now.step = outer


def _run(vm: Machine, spawn: Spawn, action: Callable[[], Value]) -> Value:
    """What a process writes stays in that process, but for what it puts into a queue or a manager's list."""
    step = vm.now.step
    with _in_worker(vm, spawn):
        if spawn.kind in ("thread", "prefetch", "map"):
            return action()
        result, writes = vm.heap.trial(action)
        for (cell, key), item in writes.items():
            if key == ITEM and item and _SHARED in cell.slots:
                vm.heap.store(cell, ITEM, item)
                has_rival = not is_none(cell.slots[_SHARED])
                vm.heap.store(cell, _SHARED, UNKNOWN)
                if spawn.many or has_rival or (step and cell.born < step.since):
                    vm.emit(Mark("races", spawn.site))
                    vm.heap.store(cell, ORDER, Disorder("completion", spawn.site, "queue" if has_rival else ""))
        return result


@model(*(f"{owner}.{kind}" for owner in _MAKE_QUEUES for kind in ("Queue", "SimpleQueue", "JoinableQueue", "list")))
def _shared_queue(call: Invocation) -> Value:
    queue = Items("list", UNKNOWN)  # Its readers may start before anything is put.
    if not isinstance(call.site.parent, ast.ListComp | ast.DictComp):  # There it is one for each worker.
        queue.slots[_SHARED] = NONE
    return queue


def send(vm: Machine, value: Value, where: str, site: Site) -> None:
    def work() -> Value:
        usage.use(vm, value, site)
        return UNKNOWN

    kind = "thread" if where == "processes" and vm.now.jobs and _uses_threads(vm.now.jobs) else _KINDS[where]
    _run(vm, Spawn([], site, kind, many=True, fresh=True, pooled=True), work)
    vm.emit(Join())


def with_default_jobs(vm: Machine, rows: tuple[Row, ...], arguments: Arguments) -> Arguments:
    """Within `joblib.parallel_config`, what is given no `n_jobs` takes that of the block."""
    if vm.now.jobs is None or not is_none(arguments.keywords.get("n_jobs", NONE)):
        return arguments
    if not any("n_jobs" in row.when and "n_jobs" not in row.positional for row in rows):
        return arguments
    return replace(arguments, keywords=arguments.keywords | {"n_jobs": _made_with(vm.now.jobs, "n_jobs")})


def _uses_threads(pool: Thing) -> bool:
    backends = (text_of(_made_with(pool, name)) for name in ("prefer", "backend", "require"))
    return "Thread" in pool.type or not {"threads", "threading", "sharedmem"}.isdisjoint(backends)


def keep_in_thread(vm: Machine, value: Value, site: Site) -> None:
    """A store into a `threading.local`. One that not every task makes serves the thread's later tasks."""
    around = list(site.file.ancestors(site.node))
    function = next((node for node in around if isinstance(node, ast.FunctionDef)), None)
    if function is None:
        return
    is_skipped = any(isinstance(node, ast.If | ast.ExceptHandler) for node in around[: around.index(function)])
    returns_early = any(isinstance(n, ast.Return) and n.lineno < site.node.lineno for n in ast.walk(function))
    if is_skipped or returns_early or function.name == "__init__":
        vm.out += [Mark("kept-by-thread", thing.site) for thing in spread(value) if type(thing) is Thing]


def _numbered(target: Value, arguments: Arguments) -> str:
    """The parameter that takes the worker's number, if one does."""
    offset = 0
    while type(target) is Partial:
        offset, target = offset + len(target.arguments.positional), target.callee
    names = target.parameters[offset:] if type(target) is Function else []
    given = {**dict(zip(names, arguments.positional, strict=False)), **arguments.keywords}
    return next((name for name, value in given.items() if value is _NUMBER), "")


def _per_worker(value: Value) -> Value:
    """A loop's counter becomes the worker's number."""
    return _NUMBER if value is sequences.COUNTER else value


def _packed(positional: Value, keywords: Value) -> Arguments:
    exact = positional.exact if type(positional) is Items else () if type(positional) is Const else None
    named = {} if type(keywords) is Const else sequences.as_mapping(keywords).entries
    is_open = exact is None or not isinstance(keywords, Const | Items)
    return Arguments([_per_worker(value) for value in exact or ()], named, is_open)


def _made_with(thing: Thing, parameter: str) -> Value:
    return Bound(thing.rows[0], thing.arguments, None).get(parameter) if thing.rows else UNKNOWN


def _is_fresh(thing: Thing) -> bool:
    context = thing.receiver
    return type(context) is Thing and text_of(context.arguments.get(0, "method")) in ("spawn", "forkserver")


@model("start")
def _start(call: Invocation) -> Value:
    vm, worker = call.vm, call.receiver
    if type(worker) is not Thing:
        return NONE
    owner = worker.receiver
    arguments = _packed(_made_with(worker, "args"), _made_with(worker, "kwargs"))
    target = _made_with(worker, "target")
    if type(owner) is Instance and (run := owner.cls.find("run")):
        target, arguments = Partial(run, Arguments([owner])), Arguments()
    kind = "thread" if worker.type.startswith("threading") else "process"
    spawn = Spawn([], worker.site, kind, fresh=_is_fresh(worker), number=_numbered(target, arguments))
    _run(vm, spawn, partial(calls.call, vm, target, arguments, worker.site))
    return NONE


@model("join")
def _join(call: Invocation) -> Value:
    call.vm.emit(Join())
    return call.receiver.slots.get("<result>", UNKNOWN) if type(call.receiver) is Thing else UNKNOWN


@model("multiprocessing.set_start_method")
def _set_start_method(call: Invocation) -> Value:
    if text_of(call.arguments.first) != "fork":
        call.vm.emit(Mark("fresh-processes", call.site))
    return NONE


@model("spawn")
def _spawn(call: Invocation) -> Value:
    target, arguments = call.get("fn"), _packed(call.get("args"), NONE)
    arguments.positional.insert(0, _NUMBER)
    spawn = Spawn([], call.site, "rank", many=True, fresh=True, number=_numbered(target, arguments))
    _run(call.vm, spawn, partial(calls.call, call.vm, target, arguments, call.site))
    call.vm.emit(Join())
    return NONE


def _in_pool(call: Invocation, target: Value, arguments: Arguments, *, many: bool) -> Value:
    vm, pool = call.vm, call.receiver
    if type(pool) is not Thing:
        return UNKNOWN
    is_joblib = pool.type == "joblib.Parallel"
    size = _made_with(pool, "n_jobs" if is_joblib else "max_workers" if "Executor" in pool.type else "processes")
    defaults = vm.now.jobs if is_joblib else None
    size = _made_with(defaults, "n_jobs") if defaults and is_none(size) else size
    kind = "thread" if _uses_threads(pool) or (defaults and _uses_threads(defaults)) else "pool"
    is_serial = type(size) is Const and (size.value == 1 or (is_joblib and size.value is None))
    if (is_serial and (kind == "thread" or is_joblib)) or (is_joblib and size is UNKNOWN and pool.arguments.open):
        with vm.repeatedly():
            return calls.call(vm, target, arguments, call.site)

    def work() -> Value:
        if not is_joblib and not is_none(initializer := _made_with(pool, "initializer")):
            with vm.inside(Scoped([], "initializer")):
                calls.call(vm, initializer, _packed(_made_with(pool, "initargs"), NONE), pool.site)
        with vm.repeatedly():
            return calls.call(vm, target, arguments, call.site)

    kind = "process" if is_serial else kind
    fresh = is_joblib or _is_fresh(pool)
    spawn = Spawn([], call.site, kind, many and not is_serial, fresh, _numbered(target, arguments), pooled=True)
    return _run(vm, spawn, work)


@model("pool-map")
def _pool_map(call: Invocation) -> Value:
    target = call.arguments.get(0, "func") or UNKNOWN
    iterables = call.arguments.positional[1 : None if "Executor" in call.name else 2]
    sources = [
        sequences.iterate(call.vm, value, sequences.argument_site(call.site, call.arguments, position))
        for position, value in enumerate(iterables, 1)
    ]
    items = [item for item, _ in sources]
    arguments = _packed(items[0], NONE) if "starmap" in call.name and items else Arguments(items, open=not items)
    spelled = sequences.argument_site(call.site, call.arguments, 1)
    # A list that was built elsewhere may hold one number many times.
    counts_tasks = spelled is not call.site and spelled.text.startswith(("range(", "enumerate(", "zip("))
    numbers = (sequences.COUNTER, _NUMBER)
    arguments.positional = [(_NUMBER if counts_tasks else INT) if v in numbers else v for v in arguments.positional]
    result = _in_pool(call, target, arguments, many=True)
    call.vm.emit(Join())
    disorder = next((disorder for _, disorder in sources if disorder), None)
    return Items("list", result, Disorder("completion", call.site, call.name) if "unordered" in call.name else disorder)


@model("pool-submit")
def _pool_submit(call: Invocation) -> Value:
    given = call.arguments
    if call.name.endswith("submit"):
        arguments = Arguments([_per_worker(value) for value in given.positional[1:]], given.keywords, given.open)
    else:
        arguments = _packed(call.get("args"), call.get("kwds"))
    future = Thing("concurrent.futures.Future", call.site)
    future.slots["<result>"] = result = _in_pool(call, given.first, arguments, many=False)
    if not is_none(callback := call.get("callback")) and call.vm.now.looping:
        with order_effects.walking(call.vm, Disorder("completion", call.site, call.name), result):
            calls.call(call.vm, callback, Arguments([result]), call.site)
    return future


@model("concurrent.futures.as_completed", "asyncio.as_completed")
def _as_completed(call: Invocation) -> Value:
    futures = call.arguments.first
    disorder = Disorder("completion", call.site, call.name, futures if type(futures) is Items else None)
    return Items("iterator", sequences.iterate(call.vm, futures, call.site)[0], disorder)


@model("concurrent.futures.wait")
def _wait(call: Invocation) -> Value:
    call.vm.emit(Join())
    futures = Items("set", sequences.iterate(call.vm, call.arguments.first, call.site)[0])
    return Items.of("tuple", (futures, futures))


@model("joblib.delayed")
def _delayed(call: Invocation) -> Value:
    return Partial(call.vm.ref("<delayed>"), Arguments([call.arguments.first]))


@model("<delayed>")
def _delayed_call(call: Invocation) -> Value:
    given = call.arguments
    return Partial(given.first, Arguments([_per_worker(v) for v in given.positional[1:]], given.keywords, given.open))


@model("parallel")
def _parallel(call: Invocation) -> Value:
    job, disorder = sequences.iterate(call.vm, call.arguments.first, call.site)
    result = _in_pool(call, job.callee, job.arguments, many=True) if type(job) is Partial else UNKNOWN
    call.vm.emit(Join())
    pool = call.receiver
    if type(pool) is Thing and text_of(pool.arguments.keywords.get("return_as")) == "generator_unordered":
        disorder = Disorder("completion", pool.site, pool.type)
    return Items("list", result, disorder)


@model("os.fork")
def _fork(call: Invocation) -> Value:
    """The child's result. A test of it runs one arm `in_child`."""
    return Const(0, soft=True, option=Option(FORK, call.site))


def in_child(vm: Machine, fork: Site, action: Callable[[], object]) -> None:
    def work() -> Value:
        action()
        return UNKNOWN

    _run(vm, Spawn([], fork, "process", inline=True), work)


@model("os.wait", "os.waitpid")
def _wait_for_child(call: Invocation) -> Value:
    call.vm.emit(Join())
    return UNKNOWN


@model("make-remote")
def _make_remote(call: Invocation) -> Value:
    """`@ray.remote`, with or without options."""
    if not call.arguments.positional:
        return call.vm.ref(call.name)
    return Thing("ray.Remote", call.site, call.arguments)


@model("run-remote")
def _run_remote(call: Invocation) -> Value:
    """A task runs in whichever worker is free. An actor has a process, where any of its methods may be called."""
    assert type(call.receiver) is Thing
    vm, target, given = call.vm, call.receiver.arguments.first, call.arguments
    arguments = Arguments([_per_worker(value) for value in given.positional], given.keywords, given.open)

    def act() -> Value:
        actor = calls.call(vm, target, arguments, call.site)
        methods = [name for name in actor.cls.slots if not name.startswith("_")] if type(actor) is Instance else []
        for name in sorted(methods, key=lambda name: not SEED.search(name)):
            usage.use(vm, attributes.get(vm, actor, name, call.site), call.site, objects=False)
        return UNKNOWN

    if type(target) is Class:
        return _run(vm, Spawn([], call.site, "process", fresh=True, inline=True), act)
    spawn = Spawn([], call.site, "pool", vm.now.looping > 0, fresh=True, number=_numbered(target, arguments))
    _run(vm, spawn, partial(calls.call, vm, target, arguments, call.site))
    return UNKNOWN


@model("prefetch", into=ON_USE)
def _prefetch(call: Invocation) -> Value:
    assert type(call.receiver) is Thing
    with _in_worker(call.vm, Spawn([], call.site, "prefetch")):
        usage.use(call.vm, call.receiver.receiver or UNKNOWN, call.site)
    return UNKNOWN


@model("py-dataset", into=ON_USE)
def _py_dataset(call: Invocation) -> Value:
    """Keras gives each batch's index to whichever of its workers is free."""
    assert type(call.receiver) is Thing
    vm, dataset = call.vm, call.receiver.receiver
    if type(dataset) is not Instance:
        return UNKNOWN
    count, forks = (dataset.slots.get(name) or call.get(name) for name in ("workers", "use_multiprocessing"))
    if getattr(count, "value", None) not in (0, 1) and not (count is UNKNOWN and call.arguments.open):
        target, arguments = attributes.get(vm, dataset, "__getitem__", call.site), Arguments([_NUMBER])
        kind = "pool" if getattr(forks, "value", False) else "thread"
        spawn = Spawn([], call.site, kind, many=True, number=_numbered(target, arguments), pooled=True)
        _run(vm, spawn, partial(calls.call, vm, target, arguments, call.site))
        vm.emit(Join())
    return UNKNOWN


@model("sampler", into=ON_USE)
def _sampler(call: Invocation) -> Value:
    """It takes a dataset's length, and none of its items."""
    return UNKNOWN


@model("loader", into=ON_USE)
def _loader(call: Invocation) -> Value:
    vm, dataset = call.vm, call.get("dataset")
    for parameter in ("sampler", "batch_sampler"):
        usage.use(vm, call.get(parameter), call.site)

    def load() -> Value:
        for part in (dataset, call.get("collate_fn")):
            usage.use(vm, part, call.site)
        return UNKNOWN

    def work() -> Value:
        if not is_none(initializer := call.get("worker_init_fn")):
            with vm.inside(Scoped([], "initializer")):
                calls.call(vm, initializer, Arguments([_NUMBER]), call.site)
        return load()

    def load_in_workers(count: Value) -> Value:
        torch, generator = vm.tables.streams["torch"], call.get("generator")
        names = ["torch", "random", "numpy"][
            : 3 if vm.tables.version("torch") >= _FIRST_TORCH_TO_SEED_NUMPY_IN_WORKERS else 2
        ]
        is_lone = getattr(count, "value", 0) == 1 and getattr(call.get("persistent_workers"), "value", False)
        spawn = Spawn([], call.site, "loader", many=type(count) is Const and not is_lone)
        spawn.parent_stream = torch if is_none(generator) else generator.stream if type(generator) is Thing else None
        spawn.derived = tuple(vm.tables.streams[name] for name in names)
        outer, vm.now.dataset = vm.now.dataset, dataset
        _run(vm, spawn, work)
        vm.now.dataset = outer
        return UNKNOWN

    counts = {getattr(count, "value", None) == 0: count for count in spread(call.get("num_workers"))}
    return vm.either([load if none else partial(load_in_workers, count) for none, count in counts.items()])


@model("worker-info")
def _worker_info(call: Invocation) -> Value:
    if call.vm.now.dataset is UNKNOWN:
        return UNKNOWN
    info = Instance(Class())
    info.slots.update(id=_NUMBER, seed=_NUMBER, dataset=call.vm.now.dataset)
    return info
