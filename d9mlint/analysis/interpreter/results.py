"""What a library call returns."""

from collections.abc import Sequence

from d9mlint.analysis.conditions import Bound
from d9mlint.analysis.interpreter.machine import Machine
from d9mlint.analysis.values import (
    ORDER,
    PER_WORKER,
    TENSORS,
    UNKNOWN,
    Arguments,
    Const,
    Data,
    Disorder,
    Items,
    Thing,
    Value,
    kind_of,
    rank_of,
    spread,
)
from d9mlint.source.files import Site
from d9mlint.tables.schema import Row

_KINDS = frozenset({"int", "float", "str", "bytes", "path", "lines", "array", "module", *TENSORS})
_COUNTS = ("dim", "numel", "nelement", "element_size")
_TRACKED = ("activation", "parameter")
_MOVES = ("view", "reshape", "permute", "transpose", "flatten", "squeeze", "unsqueeze", "expand", "repeat", "pad")
_KEEP_KIND = {"sparse": ("transpose", "detach"), "batch": _MOVES}
_UNTRACKED = ("batch", "int", "float", "bool", "str", "NoneType")


def result_of(
    vm: Machine,
    name: str,
    active: Sequence[Bound],
    rows: tuple[Row, ...],
    arguments: Arguments,
    receiver: Value | None,
    site: Site,
) -> Value:
    said = [bound.row.returns for bound in active if bound.row.returns]
    if (
        "item" in said
        and type(items := arguments.first) is Items
        and type(item := (*spread(items.item), UNKNOWN)[0]) is Thing
    ):
        return item
    returns = next((text for text in said if text != "item"), "") or _default(vm, name, active)
    inputs = [receiver, *arguments.values()] if receiver else arguments.values()
    if returns in ("self", "first"):
        return (receiver or UNKNOWN) if returns == "self" else arguments.first
    if returns == "all":
        given = arguments.positional
        return UNKNOWN if arguments.open else given[0] if len(given) == 1 else Items.of("tuple", given)
    if returns == "rank":
        return Data("int", None, PER_WORKER)
    if returns.startswith("list[") or any(bound.row.unordered not in ("", "rows") for bound in active):
        made = Items("list", Data(returns[5:-1]) if returns[5:-1] in _KINDS else UNKNOWN)
        if kind := next((bound.row.unordered for bound in active if bound.row.unordered), ""):
            made.slots[ORDER] = Disorder(kind, site, name, is_written=arguments.node is site.node)
        return made
    if returns and returns not in _KINDS:
        thing = Thing(returns, site, arguments)
        thing.name, thing.rows, thing.receiver = name, rows, receiver
        return thing
    if not returns and (kind := kind_of(receiver or UNKNOWN)) in TENSORS:
        returns = kind if name.rpartition(".")[2] in _KEEP_KIND.get(kind, ()) else "tensor"
    if returns == "tensor" and any(kind_of(value) in _TRACKED for value in inputs):
        returns = "activation"
    elif returns == "tensor" and _is_made_of_data(name.rpartition(".")[2], inputs, arguments):
        returns = "batch"
    return Data(returns, _rank(active, inputs))


def _is_made_of_data(name: str, inputs: list[Value], arguments: Arguments) -> bool:
    """Whether an op works on loaded data, and is given nothing else that could carry a gradient."""
    kinds = [kind_of(value.item if type(value) is Items else value) for value in inputs]
    if kinds[:1] != ["batch"] or name.endswith("_like") or name.startswith("new"):
        return False
    return name in _MOVES or (not arguments.open and all(kind in _UNTRACKED for kind in kinds))


def of_method(receiver: Data, name: str, arguments: Arguments) -> Value | None:
    """A method of an array or a tensor that no row describes."""
    if name in ("item", "tolist") and (receiver.kind in TENSORS or receiver.kind == "array"):
        number = Data("int" if receiver.kind == "indices" else "number", None, receiver.taint)
        return number if name == "item" else Items("list", number)
    if name in ("item", "tolist", "size", *_COUNTS):
        return Data("int" if receiver.kind == "indices" or name in _COUNTS else "", None, receiver.taint)
    if receiver.kind in TENSORS:
        if receiver.kind == "sparse" and name == "t":
            return receiver
        if name in ("squeeze", "unsqueeze") and arguments.values() and receiver.rank:
            return Data(receiver.kind, receiver.rank + (1 if name == "unsqueeze" else -1))
        shape = arguments.positional if name in ("view", "reshape", "permute") else []
        kind = "activation" if receiver.kind in _TRACKED and name != "detach" else "tensor"
        kind = "batch" if _is_made_of_data(name, [receiver, *arguments.values()], arguments) else kind
        return Data("array" if name == "numpy" else kind, len(shape) if len(shape) > 1 else None)
    return Data("array") if receiver.kind == "array" else None


def _default(vm: Machine, name: str, active: Sequence[Bound]) -> str:
    module, _, last = name.rpartition(".")
    if last[:1].isupper() or any(b.row.generator or b.row.scope or b.row.at == "use" for b in active):
        is_function = not last[:1].isupper() and any(bound.row.generator and bound.row.draws for bound in active)
        return f"{name}()" if is_function else name
    library = vm.tables.library_of(name)
    values = library.values if library else ""
    # `torch.cuda.device_count()` and the like are no tensors.
    return "" if values == "tensor" and module not in ("torch", "torch.nn.functional", "torch.sparse") else values


def _rank(active: Sequence[Bound], inputs: list[Value]) -> int | None:
    for bound in active:
        rule = bound.row.rank
        if rule == "same":
            return rank_of(inputs[0]) if inputs else None
        if rule == "shape":
            shape = bound.get("size")
            if type(shape) is Items:
                return None if shape.exact is None else len(shape.exact)
            return 1 if type(shape) is Const and type(shape.value) is int else None
        if isinstance(rule, int):
            return rule
    return None
