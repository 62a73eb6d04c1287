"""Set the ops of two replays side by side, and find the first with equal inputs and unequal outputs."""

from dataclasses import dataclass

from d9mlint.verify.logs import Details
from d9mlint.verify.traces import Event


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
    # A forward op also returns workspace for its backward op, of which it may fill only a part.
    workspace: set[tuple[str, str]] = set()
    is_first = True
    for one, other in zip(first, second, strict=False):
        if one["op"] != other["op"]:
            return None
        outputs = list(zip(one["outputs"], other["outputs"], strict=False))
        unequal = {pair for pair in outputs if pair[0] != pair[1]}
        if not unequal:
            continue
        inputs = zip(one["inputs"], other["inputs"], strict=False)
        if one["drew"] != other["drew"] or any(a != b and (a, b) not in workspace for a, b in inputs):
            is_first = False
        elif outputs[0] in unequal or one["backward"] or "_foreach" in one["op"]:
            return Kernel(one, rank, is_first)
        else:
            workspace |= unequal
    return None
