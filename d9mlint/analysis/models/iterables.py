"""Built-in and standard functions over iterables: which keep an order, which hide it, and which depend on it."""

import ast

from d9mlint.analysis.interpreter import calls, mappings, order_effects, sequences
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.models import columns
from d9mlint.analysis.models.registry import Invocation, model
from d9mlint.analysis.names import dotted
from d9mlint.analysis.values import (
    BOOL,
    INT,
    ITEM,
    NONE,
    ORDER,
    PATH,
    STR,
    UNKNOWN,
    VALUE,
    Arguments,
    Const,
    Data,
    Disorder,
    Items,
    Value,
    clock_in,
    is_none,
    join,
    kind_of,
    spread,
    taint_of,
)
from d9mlint.source.files import Site


def _source(call: Invocation, position: int = 0) -> tuple[Value, Disorder | None]:
    value = call.arguments.get(position, "iterable") or UNKNOWN
    return sequences.iterate(call.vm, value, sequences.argument_site(call.site, call.arguments, position))


@model("builtins.list", "builtins.tuple", "collections.deque")
def _list(call: Invocation) -> Value:
    kind, first = "tuple" if call.name.endswith("tuple") else "list", call.arguments.get(0)
    if first is None:
        return Items.of(kind, ()) if not call.arguments.open else Items(kind, UNKNOWN)
    if type(first) is Items and mappings.ROWS in first.slots:
        return first
    if type(first) is Items and first.kind in ("list", "tuple") and first.exact is not None:
        return Items.of(kind, first.exact)
    return Items(kind, *_source(call))


@model("queue.Queue", "queue.SimpleQueue", "queue.LifoQueue")
def _queue(call: Invocation) -> Value:
    return Items("list")


@model("builtins.iter", "builtins.reversed", "itertools.cycle", "tqdm.tqdm", "tqdm.auto.tqdm", "rich.progress.track")
def _same_order(call: Invocation) -> Value:
    first = call.arguments.get(0, "iterable")
    return first if first is not None and kind_of(first) != "set" else Items("iterator", *_source(call))


@model("numpy.array", "numpy.asarray")
def _array(call: Invocation) -> Value:
    first = call.arguments.first
    # An array of names may yet be sorted, so it stays a list whose order varies.
    if type(first) is Items and first.order and kind_of(first.item) in ("str", "path"):
        return Items("list", first.item, first.order)
    for option in spread(first):
        call.vm.expose(option.order if type(option) is Items else None, call.site)
    typed = columns.of_type(call.arguments.get(1, "dtype"))
    return typed or (columns.TEXTS if columns.holds_text(first) else Data("array"))


@model("builtins.set", "builtins.frozenset")
def _set(call: Invocation) -> Value:
    made = Items("set", _source(call)[0] if call.arguments.values() else None)
    made.site = call.site if call.arguments.node is call.site.node else None
    return made


@model("builtins.dict", "collections.OrderedDict")
def _dict(call: Invocation) -> Value:
    made, first = Items("dict"), call.arguments.get(0)
    if type(first) is Items and first.kind != "dict":
        pair, disorder = _source(call)
        exact = pair.exact if type(pair) is Items else None
        made.slots[ITEM], made.slots[VALUE] = exact if exact and len(exact) == 2 else (UNKNOWN, pair)
        made.slots[ORDER] = disorder or NONE
    elif first is not None or call.arguments.open:
        sequences.update(call.vm, made, first or UNKNOWN)
    made.slots.update({(key,): value for key, value in call.arguments.keywords.items()})
    return made


@model("builtins.dict.fromkeys", "collections.OrderedDict.fromkeys")
def _from_keys(call: Invocation) -> Value:
    made = Items("dict", *_source(call))
    made.slots[VALUE] = call.arguments.get(1) or NONE
    return made


@model("collections.defaultdict")
def _default_dict(call: Invocation) -> Value:
    made = Items("dict")
    made.slots["<factory>"] = call.arguments.first
    return made


@model("collections.Counter")
def _counter(call: Invocation) -> Value:
    made = Items("dict")
    made.slots.update({"<counter>": NONE, VALUE: INT})
    count_into(call.vm, made, call.arguments, call.site)
    return made


def count_into(vm: Machine, counter: Items, arguments: Arguments, site: Site) -> None:
    if arguments.positional:
        sequences.append(vm, counter, *sequences.iterate(vm, arguments.first, sequences.argument_site(site, arguments)))


@model("builtins.range", "tqdm.trange")
def _range(call: Invocation) -> Value:
    bounds = [value.value for value in call.arguments.positional if type(value) is Const]
    is_negative = any(isinstance(bound, int) and bound < 0 for bound in bounds)  # It would make no valid seed.
    return Items("range", INT if is_negative else sequences.COUNTER)


@model("builtins.sorted", "numpy.sort", "numpy.unique", "natsort.natsorted")
def _sorted(call: Invocation) -> Value:
    item, disorder = _source(call)
    if call.name.startswith("numpy") and kind_of(item) not in ("str", "path"):
        return columns.TEXTS if columns.holds_text(item) else Data("array")
    return Items("list", item, disorder if leaves_ties(call.vm, disorder, item, call.arguments, call.site) else None)


@model("builtins.min", "builtins.max")
def _extreme(call: Invocation) -> Value:
    if len(call.arguments.positional) != 1:
        return Data(kind_of(join(call.arguments.positional)), None, taint_of(*call.arguments.positional))
    item, disorder = _source(call)
    if leaves_ties(call.vm, disorder, item, call.arguments, call.site):
        call.vm.expose(disorder, call.site)
    return Data(kind_of(item)) if type(item) is Const else item


def leaves_ties(vm: Machine, disorder: Disorder | None, item: Value, arguments: Arguments, site: Site) -> bool:
    """Whether a sort's key is a count or a length, on which items tie and so keep the order that they came in."""
    key = arguments.keywords.get("key")
    if key is None or is_none(key):
        return False
    with vm.repeatedly():
        calls.call(vm, key, Arguments([item]), site)
    keywords = arguments.node.keywords if arguments.node and disorder and disorder.kind == "set" else []
    node = next((keyword.value for keyword in keywords if keyword.arg == "key"), None)
    if isinstance(node, ast.Lambda):
        body = node.body.operand if isinstance(node.body, ast.UnaryOp) else node.body
        if isinstance(body, ast.Subscript):
            return any(word in dotted(body.value).lower() for word in ("count", "freq"))
        node = body.func if isinstance(body, ast.Call) else None
    name = dotted(node).lower() if node else ""
    return name == "len" or name.endswith(".count") or (name.endswith(".get") and ("count" in name or "freq" in name))


@model("builtins.sum", "statistics.mean", "statistics.fmean", "math.fsum")
def _sum(call: Invocation) -> Value:
    item, disorder = _source(call)
    kind = kind_of(item)
    if call.name != "builtins.sum":  # These round once, so the order of the terms does not matter.
        return Data("float", None, clock_in(item))
    if order_effects.is_rounded(item, disorder):
        call.vm.expose(disorder, call.site)
    return Data(
        "int" if kind == "bool" else kind if kind in ("int", *order_effects.ROUNDED) else "", None, clock_in(item)
    )


@model("builtins.any", "builtins.all")
def _any(call: Invocation) -> Value:
    _source(call)
    return BOOL


@model("builtins.next")
def _next(call: Invocation) -> Value:
    item, disorder = _source(call)
    if disorder and disorder.name.endswith("walk") and disorder.site.parent is call.site.node:
        return item  # The top folder always comes first.
    if disorder:
        disorder.stepped = True
        if disorder.kind != "set" or (
            disorder.source and disorder.source.literal
        ):  # `next(iter(s))` usually takes the only item.
            call.vm.expose(disorder, call.site)
    return join((item, *call.arguments.positional[1:]))


@model("builtins.enumerate")
def _enumerate(call: Invocation) -> Value:
    item, disorder = _source(call)
    if disorder:
        match call.site.parent:
            case ast.For(ast.Tuple([ast.Name(counter), _])) as loop if order_effects.only_reports(loop, counter):
                pass
            case _:
                call.vm.expose(disorder, call.site)
    return Items("iterator", Items.of("tuple", (sequences.COUNTER, item)), disorder)


@model("builtins.zip", "itertools.product", "itertools.zip_longest")
def _zip(call: Invocation) -> Value:
    sources = [_source(call, position) for position in range(len(call.arguments.positional))]
    disorder = next((disorder for _, disorder in sources if disorder), None)
    if call.arguments.open:  # `zip(*pairs)`: each column has the order of the pairs.
        pairs = call.arguments.keywords.get("*")
        return Items("iterator", Items("tuple", UNKNOWN, pairs.order if type(pairs) is Items else None))
    if "zip" in call.name and any(other is not disorder for _, other in sources):
        call.vm.expose(disorder, call.site)
    return Items("iterator", Items.of("tuple", [item for item, _ in sources]), disorder)


@model("itertools.chain", "itertools.chain.from_iterable")
def _chain(call: Invocation) -> Value:
    sources = [_source(call, position) for position in range(len(call.arguments.positional))]
    if call.name.endswith("from_iterable") and sources:
        inner, disorder = sequences.iterate(call.vm, sources[0][0], call.site)
        sources = [(inner, sources[0][1] or (disorder if disorder and disorder.kind != "set" else None))]
    item = join([item for item, _ in sources] or [UNKNOWN])
    return Items("iterator", item, next((disorder for _, disorder in sources if disorder), None))


@model("itertools.islice", "itertools.batched")
def _cut(call: Invocation) -> Value:
    item, disorder = _source(call)
    call.vm.expose(disorder, call.site)
    return Items("iterator", item if call.name.endswith("islice") else Items("tuple", item))


@model("builtins.map", "builtins.filter")
def _map(call: Invocation) -> Value:
    sources = [_source(call, position) for position in range(1, len(call.arguments.positional))]
    item, disorder = sources[0] if sources else (UNKNOWN, None)
    result = item
    if not is_none(call.arguments.first):
        with call.vm.repeatedly() as loop:
            given = Arguments([value for value, _ in sources], open=not sources)
            result = calls.call(call.vm, call.arguments.first, given, call.site)
        if disorder and order_effects.draws(loop.body, disorder):
            call.vm.expose(disorder, call.site)
    return Items("iterator", result if call.name.endswith("map") else item, disorder)


@model("os.walk", "tensorflow.io.gfile.walk")
def _walk(call: Invocation) -> Value:
    # Sorting the folders in place also settles the order of the walk.
    walk = Disorder("listing", call.site, call.name)
    folders = walk.source = Items("list", STR, walk)
    files = Items("list", STR, Disorder("listing", call.site, call.name))
    return Items("iterator", Items.of("tuple", (PATH, folders, files)), walk)


@model("pick")
def _pick(call: Invocation) -> Value:
    """`random.choice` and its kin return items of their argument."""
    population = call.arguments.first
    item, disorder = sequences.iterate(call.vm, population, sequences.argument_site(call.site, call.arguments))
    call.vm.expose(disorder, call.site)
    if any(type(option) is Const for option in spread(item)):
        item = Data(kind_of(item))
    return item if call.name.endswith("choice") else Items("list", item)
