"""Follow values and calls through a kernel. PTX and machine code are both reduced to `Step`s."""

import enum
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

EMULATED = "a compare-and-swap loop"


class Kind(enum.Enum):
    OTHER = enum.auto()
    LOAD = enum.auto()  # Of memory that other threads may write.
    ROUND = enum.auto()  # Float arithmetic, whose result depends on the order of its operands' arrival.
    SWAP = enum.auto()
    BRANCH = enum.auto()


class Step(NamedTuple):
    kind: Kind
    writes: Sequence[str] = ()
    reads: Sequence[str] = ()  # For a swap, the new value.
    conditional: bool = False
    expects: Sequence[str] = ()  # The value that a swap compares with.
    target: int = -1  # The index of the step that a branch goes to. One that leaves the function has none.


# For each register, a bit for each load that its value comes from, and for each that it comes from by rounding.
Origins = dict[str, tuple[int, int]]


def accumulates_by_swapping(steps: Sequence[Step]) -> bool:
    """Whether a swap stores the result of float arithmetic on the very value that it expects to find.

    A lock, an insert into a hash table, a maximum and an integer sum all swap too, and none of them does that.
    """
    loads = itertools.count()

    def walk(origins: Origins, start: int, stop: int, repeat: bool) -> bool:
        arriving: dict[int, Origins] = {}  # By the step that they jump to.
        last_swap, falls_through = -1, True
        for index in range(start, stop):
            if (jumped := arriving.pop(index, None)) is not None:
                origins = _merge(jumped, origins) if falls_through else jumped
            step = steps[index]
            falls_through = step.kind is not Kind.BRANCH or step.conditional
            sources, rounded = _gather(origins, step.reads)
            if step.kind is Kind.SWAP:
                if rounded & _gather(origins, step.expects)[0]:
                    return True
                last_swap = index
            if step.kind in (Kind.SWAP, Kind.LOAD):
                sources, rounded = 1 << next(loads), 0
            elif step.kind is Kind.ROUND:
                rounded = sources
            elif step.target > index:
                _merge(arriving.setdefault(step.target, {}), origins)
            # A second turn shows what a loop does with the value that its swap returned.
            elif repeat and 0 <= step.target <= last_swap and walk(dict(origins), step.target, index, repeat=False):
                return True
            for register in step.writes:
                before = origins.pop(register, (0, 0))
                after = (sources | before[0], rounded | before[1]) if step.conditional else (sources, rounded)
                if after[0]:
                    origins[register] = after
        return False

    return walk({}, 0, len(steps), repeat=True)


def _gather(origins: Origins, registers: Iterable[str]) -> tuple[int, int]:
    sources = rounded = 0
    for register in registers:
        more, more_rounded = origins.get(register, (0, 0))
        sources, rounded = sources | more, rounded | more_rounded
    return sources, rounded


def _merge(into: Origins, other: Origins) -> Origins:
    for register, new in other.items():
        if (old := into.setdefault(register, new)) is not new:
            into[register] = old[0] | new[0], old[1] | new[1]
    return into


def reached(kernels: Iterable[str], calls: Mapping[str, Iterable[str]], found: Mapping[str, str]) -> dict[str, str]:
    """For each kernel, what was `found` in it or in a function that it calls."""
    callers: dict[str, list[str]] = {}
    for caller, callees in calls.items():
        for callee in sorted(callees):
            callers.setdefault(callee, []).append(caller)
    evidence = dict(found)
    queue = list(evidence)
    for function in queue:
        for caller in callers.get(function, ()):
            if caller not in evidence:
                evidence[caller] = evidence[function]
                queue.append(caller)
    return {kernel: evidence[kernel] for kernel in kernels if kernel in evidence}
