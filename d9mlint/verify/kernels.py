"""Set the ops of two replays side by side, and find the first with equal inputs and unequal outputs."""

import re
from dataclasses import dataclass

from d9mlint.verify.logs import Details
from d9mlint.verify.traces import Event

# By name, since checkpointing runs forward ops within the backward pass.
_BACKWARD = re.compile(r"(?i)backward|backprop|bwd|grad(V\d)?$")
_MANY_RESULTS = re.compile(r"_foreach_|_fused_(ada|sgd)")


@dataclass
class Kernel:
    op: Event
    rank: int | None
    is_first: bool  # Whether no op before it had given two results.


def find(first: Details, second: Details) -> Kernel | None:
    found = []
    for process in first.ops.keys() & second.ops.keys():
        if kernel := _scan(first.ops[process], second.ops[process], first.ranks[process]):
            found.append(kernel)
    return min(found, key=lambda each: (each.op["step"], not each.is_first, each.rank or 0), default=None)


def _scan(first: list[Event], second: list[Event], rank: int | None) -> Kernel | None:
    twins = {_key(op): op for op in second}
    # An op's later outputs may be workspace for its backward op, of which it fills only a part. They count against it
    # only once a forward op has made something of them, as of the indices from `topk`.
    suspects: dict[tuple[str, str], Kernel] = {}
    is_first = True
    for one in first:
        other = twins.get(_key(one), one)
        if not (outputs := _unequal(one["outputs"], other["outputs"])):
            continue
        inputs = _unequal(one["inputs"], other["inputs"])
        is_backward = _BACKWARD.search(one["op"])
        if one["drew"] != other["drew"] or any(pair not in suspects for pair in inputs):
            is_first = False
        elif inputs and not is_backward:
            return suspects[inputs[0]]
        elif one["outputs"][0] != other["outputs"][0] or is_backward or _MANY_RESULTS.search(one["op"]):
            return Kernel(one, rank, is_first)
        else:
            suspects |= dict.fromkeys(outputs, Kernel(one, rank, is_first))
    return None


def _key(op: Event) -> tuple[object, ...]:
    return op["step"], *(op["site"] or ()), op["op"], op["backward"], op["number"]


def _unequal(ours: list[str], theirs: list[str]) -> list[tuple[str, str]]:
    return [(one, other) for one, other in zip(ours, theirs, strict=False) if one != other]
