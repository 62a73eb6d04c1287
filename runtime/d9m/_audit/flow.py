"""Follow values and calls through a kernel. PTX and machine code are both reduced to `Step`s."""

import enum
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
    target: int = -1  # The index of the step that a branch goes to.


def accumulates_by_swapping(steps: Sequence[Step]) -> bool:
    """Whether a swap stores the result of float arithmetic on the very value that it expects to find.

    A lock, an insert into a hash table, a maximum and an integer sum all swap too, and none of them does that.
    """
    # For each register, a bit for each load that its value comes from, and for each that it comes from by rounding.
    origins: dict[str, tuple[int, int]] = {}
    loads = 0

    def gather(registers: Iterable[str]) -> tuple[int, int]:
        sources = rounded = 0
        for register in registers:
            more, more_rounded = origins.get(register, (0, 0))
            sources, rounded = sources | more, rounded | more_rounded
        return sources, rounded

    def walk(start: int, stop: int, repeat: bool) -> bool:
        nonlocal loads
        skippable_until = last_swap = -1
        for index in range(start, stop):
            step = steps[index]
            sources, rounded = gather(step.reads)
            if step.kind is Kind.SWAP:
                if rounded & gather(step.expects)[0]:
                    return True
                last_swap = index
            if step.kind in (Kind.SWAP, Kind.LOAD):
                sources, rounded, loads = 1 << loads, 0, loads + 1
            elif step.kind is Kind.ROUND:
                rounded = sources
            elif step.kind is Kind.BRANCH:
                # A second turn shows what a loop does with the value that its swap returned.
                if repeat and 0 <= step.target <= last_swap and walk(step.target, index, repeat=False):
                    return True
                if not step.conditional:  # It ends one arm of an `if`, so the other arm must not erase this one.
                    skippable_until = max(skippable_until, step.target)
            for register in step.writes:
                kept = origins.get(register, (0, 0)) if step.conditional or index < skippable_until else (0, 0)
                origins[register] = sources | kept[0], rounded | kept[1]
        return False

    return walk(0, len(steps), repeat=True)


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
