"""Calls into libraries: which rows of the tables match, and what becomes of the arguments."""

import ast
import re
import sys

from d9mlint.analysis.conditions import CONFIGURED, Bound, Verdict, constructor_arguments
from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.effects import Draw, Mark, Misuse, Op, Scoped
from d9mlint.analysis.interpreter import calls, outputs, results, row_effects, unseen, usage
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.models import workers
from d9mlint.analysis.models.registry import MODELS, Invocation
from d9mlint.analysis.names import SEED, SEEDING
from d9mlint.analysis.values import (
    BASE,
    ITEM,
    UNKNOWN,
    Arguments,
    Class,
    Const,
    Data,
    Entropy,
    Function,
    Instance,
    Items,
    Ref,
    Thing,
    Value,
    clock_in,
    kind_of,
    rank_of,
    spread,
)
from d9mlint.source.files import Site
from d9mlint.tables.schema import Row

_SEEDS_ALL = re.compile(r"\.(seed_everything|set_seed|set_random_seed)$")
_BOOKKEEPING = re.compile(r"^(named|register|reset|save|zero)_|state_dict|modules|children|buffers|items|keys|values")
_SORTED_LATER = re.compile(r"\.sort_(values|index)\(")


def call(vm: Machine, name: str, arguments: Arguments, site: Site, receiver: Value | None = None) -> Value:
    outputs.note(vm, name, arguments, site)
    if model := MODELS.get(name):
        return model(Invocation(vm, name, arguments, site, receiver, None))
    rows = vm.tables.rows(name)
    if not rows and vm.tables.library_of(name) is None:
        return unseen.call_unlisted(vm, name, arguments, site)
    if not rows and _SEEDS_ALL.search(name):  # A path to the library's seed function that its table does not list.
        vm.doubt(site, Reason.SEED, seeds=True)
    arguments = workers.with_default_jobs(vm, rows, arguments)
    judged = [(bound, bound.verdict()) for bound in (Bound(row, arguments, receiver) for row in rows)]
    active = [bound for bound, verdict in judged if verdict is not Verdict.NEVER]
    modelled = next((bound for bound in active if bound.row.does in MODELS), None)
    if modelled:
        result = MODELS[modelled.row.does](Invocation(vm, name, arguments, site, receiver, modelled))
    else:
        result = results.result_of(vm, name, active, rows, arguments, receiver, site)
    is_new = type(result) is Thing and result.site is site and result is not receiver
    handled: list[Value] = []
    start = len(vm.out)
    for bound, verdict in judged:
        if verdict is not Verdict.NEVER and not (bound.row.at == "use" and is_new):
            subject = result if is_new and (bound.row.generator or bound.row.stream) else receiver
            handled += row_effects.apply(vm, bound, verdict, name, subject, site)
    if type(result) is Data:
        is_entropy = any(bound.row.entropy for bound in active) and not vm.now.fallback
        draw = next((effect for effect in vm.out[start:] if type(effect) is Draw), None)
        if is_entropy or draw:
            entropy = Entropy(site, vm.now.gate, is_clock=any(bound.row.purpose == "clock" for bound in active))
            result = Data(result.kind, result.rank, entropy if is_entropy else draw)
        elif result.kind == "array" and (clock := clock_in(arguments.first)):  # As in `np.mean(durations)`.
            result = Data("array", None, clock)
    if any(bound.row.does == "use" for bound in active):
        with vm.repeatedly():
            for value in (receiver or UNKNOWN, *arguments.values()):
                usage.use(vm, value, site)
    elif not (modelled or is_new or any(bound.row.returns in ("self", "first", "all") for bound in active)):
        rest = Arguments([value for value in arguments.values() if value not in handled])
        usage.hand_over(vm, rest, site, objects=name.partition(".")[0] not in sys.stdlib_module_names)
    if not modelled and _orders_result(name, active, site):
        usage.expose_arguments(vm, arguments, site)
    return result


def call_method(vm: Machine, receiver: Value, name: str, arguments: Arguments, site: Site) -> Value:
    if name.endswith("_") and (name == "requires_grad_" or not all(type(v) is Const for v in arguments.values())):
        alter(vm, receiver, site)
    unseen.call_method(vm, receiver, name, arguments, site)
    outputs.note(vm, name, arguments, site)
    types = receiver.cls.foreign if type(receiver) is Instance else receiver.foreign if type(receiver) is Class else []
    base = receiver.slots.get(BASE) if type(receiver) is Instance else receiver
    if type(base) is Thing:
        types = [base.type, *types]
    for qualified in (*(f"{type_name}.{name}" for type_name in types), f"?.{name}"):
        if vm.tables.rows(qualified):
            return _call_listed_method(vm, qualified, receiver, base, arguments, site)
    if type(base) is Thing and name in ("append", "extend", "add", "insert", "add_module"):
        for value in arguments.values():
            vm.heap.add(base, ITEM, value)
        return UNKNOWN
    if type(receiver) is Thing and receiver.type.startswith("torch.nn.") and not _BOOKKEEPING.search(name):
        usage.use(vm, receiver, site)  # As in `model.forward(x)` or `model.features(x)`.
    if type(base) is Thing and vm.tables.library_of(base.type):
        return call(vm, f"{base.type}.{name}", arguments, site, receiver)
    if type(base) is Thing and base.type.partition(".")[0] not in sys.stdlib_module_names:
        usage.hand_over(vm, Arguments([receiver, *arguments.values()]), site, objects=True)
    if type(receiver) is Data and (result := results.of_method(receiver, name, arguments)):
        return result
    vm.escaped.add(name)
    if vm.now.summaries.leads is None and vm.modules.may_seed(name):
        vm.doubt(site, Reason.SEED, seeds=True)
    return call_unknown(vm, name, arguments, site)


def call_object(vm: Machine, thing: Thing, arguments: Arguments, site: Site) -> Value:
    """A call of a layer, a transform or the like."""
    name = f"{thing.type}.__call__"
    rows = vm.tables.rows(name)
    if any(row.does for row in rows):
        return call(vm, name, arguments, site, thing)
    for row in rows:
        bound = Bound(row, arguments, thing)
        row_effects.apply(vm, bound, bound.verdict(), thing.type, thing, site)
    if scope_of(thing) and thing.arguments.positional:  # As in `tf.function(step, jit_compile=True)`.
        with vm.inside(Scoped([], scope_of(thing))):
            return calls.call(vm, thing.arguments.first, arguments, site)
    if any(row.does == "chain" for row in thing.rows) and not (thing.arguments.open or ITEM in thing.slots):
        value = arguments.first
        for layer in thing.arguments.positional:
            if type(layer) is Items:
                usage.use(vm, layer, site)
            value = calls.call(vm, layer, Arguments([value]), site)
        return value
    usage.use(vm, thing, site)
    if not thing.type.startswith("torch.nn."):
        for value in arguments.values():
            usage.use(vm, value, site, objects=False)
        return UNKNOWN
    rules = (Bound(row, thing.arguments, None) for row in thing.rows if row.rank is not None)
    rank = next((bound.row.rank for bound in rules if bound.verdict() is Verdict.ALWAYS), None)
    return Data("activation", rank if isinstance(rank, int) else rank_of(arguments.first) if rank == "same" else None)


def call_unknown(vm: Machine, name: str, arguments: Arguments, site: Site) -> Value:
    """Code that we cannot read. If it sounds like seeding, nothing is reported that it may have prevented."""
    if vm.now.summaries.leads is None and SEEDING.search(name):
        vm.doubt(site, Reason.SEED, seeds=True)
    usage.hand_over(vm, arguments, site)
    return UNKNOWN


def assign(vm: Machine, name: str, value: Value, site: Site) -> None:
    """An assignment to a library's attribute, or to an environment variable."""
    for row in vm.tables.rows(f"{name}="):
        bound = Bound(row, Arguments([], {"value": value}), None)
        row_effects.apply(vm, bound, bound.verdict(), name, None, site)
    if not any(isinstance(option, Function | Ref) for option in spread(value)):
        _misuse(vm, name, "assigned", site)


def discard(vm: Machine, value: Value, site: Site) -> None:
    """The value of an expression statement."""
    if type(value) is Ref and not isinstance(site.node, ast.Call):
        _misuse(vm, value.name, "uncalled", site)
    elif type(value) is Thing and value.site.node is site.node and value.arguments.values():
        for row in value.rows:
            if row.generator and row.mistaken_for:
                vm.emit(Misuse(site, value.name, row, True, "discarded"))


def configure(vm: Machine, thing: Thing, arguments: Arguments) -> None:
    later = Items("dict")
    later.slots.update({(key,): value for key, value in constructor_arguments(thing).keywords.items()})
    later.slots.update({(key,): value for key, value in arguments.keywords.items()})
    vm.heap.store(thing, CONFIGURED, UNKNOWN if arguments.open else later)
    if arguments.open or any("__" in key and SEED.search(key) for key in arguments.keywords):
        thing.arguments = Arguments(open=True)  # A nested estimator may have been given its seed.


def scope_of(thing: Thing) -> str:
    rules = (Bound(row, thing.arguments, None) for row in thing.rows if row.scope)
    return next((bound.row.scope for bound in rules if bound.verdict().possible), "")


def index_tensor(vm: Machine, tensor: Data, key: Value, site: Site) -> Value:
    """`table[rows]` adds into its gradient once per repeated row."""
    index = kind_of(key)
    repeating = {"parameter": ("indices", "tensor", "batch"), "activation": ("indices",)}
    if index in repeating.get(tensor.kind, ()):
        name = "torch.Tensor.__getitem__"
        vm.out += [Op(site, name, row, False) for row in vm.tables.rows(name)]
    return Data("activation" if tensor.kind == "parameter" else tensor.kind, None, tensor.taint)


def alter(vm: Machine, tensor: Value, site: Site) -> None:
    """A change in place, after which loaded data may carry a gradient under any of its names."""
    if any(kind_of(option) == "batch" for option in spread(tensor)):
        vm.emit(Mark("tracks-data", site))


def draw_from(vm: Machine, thing: Thing, site: Site) -> None:
    if thing.stream and thing.rows:
        vm.emit(Draw(site, thing.name, thing.rows[0], False, thing.stream))


def _call_listed_method(
    vm: Machine, name: str, receiver: Value, base: Value | None, arguments: Arguments, site: Site
) -> Value:
    # The rows speak of the library's part of the object, but its user goes on with the whole.
    subject = base or receiver
    result = call(vm, name, arguments, site, subject)
    return receiver if result is subject else result


def _orders_result(name: str, active: list[Bound], site: Site) -> bool:
    """Whether a call does something with its arguments that depends on the order of their items."""
    if any(bound.row.order_blind or bound.row.returns in ("first", "all") for bound in active):
        return False
    top = name.partition(".")[0]
    if top == "pandas":
        return not _SORTED_LATER.search(site.file.text, site.file.span(site.node)[0])
    return top not in sys.stdlib_module_names or any(bound.row.draws or bound.row.does for bound in active)


def _misuse(vm: Machine, name: str, how: str, site: Site) -> None:
    row: Row | None = next((row for row in vm.tables.rows(name) if row.seeds or "on" in row.sets.values()), None)
    if row is not None:
        vm.emit(Misuse(site, name, row, False, how))
