"""Show which numbers in a run's output are durations or speeds, where no unit or label does.

The command is run with its clocks at three set paces. A duration grows in proportion, a speed shrinks, and a result
does neither.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from d9mlint.verify.masks import Measure, split_numbers
from d9mlint.verify.runner import Run, RunFailed, Runner

_PACES = (1.7137, 0.0419, 0.3071)  # Seconds from one reading to the next. The extremes rule out most, so they go first.
_ERROR = 1e-4  # Relative: a difference of two readings has about six good digits.
_POWERS = {"durations": 1, "speeds": -1}


def find(runner: Runner, lines: tuple[str | None, str | None] | None) -> frozenset[Measure]:
    """All such numbers in the output, if one of those in which these two lines differ is among them."""
    if runner.accumulates or not (wanted := _differing(lines)):  # No made-up time may stay in the user's records.
        return frozenset()
    runs: list[Run] = []
    found: frozenset[Measure] = frozenset()
    for pace in _PACES:
        try:
            runs.append(runner.run(f"paced run {len(runs) + 1}", None, pace=pace))
        except RunFailed:
            return frozenset()
        readings = runs[-1].details.readings
        # A program that reads a faster clock less often does as much as time allows, and its counts are results.
        if not readings or readings[""] != runs[0].details.readings[""]:
            return frozenset()
        if len(runs) > 1:
            found = _following([_numbers(run) for run in runs])
            if wanted.isdisjoint(each[:2] for each in found):
                return frozenset()
    return found


def _differing(lines: tuple[str | None, str | None] | None) -> set[tuple[str, int]]:
    (shape, ours), (other, theirs) = (split_numbers(line or "") for line in lines or ("", ""))
    return {(shape, at) for at, each in enumerate(ours) if shape == other and each != theirs[at]}


def _numbers(run: Run) -> dict[str, list[list[str]]]:
    """Those of each line, by its shape."""
    found = defaultdict(list)
    for output in run.trace.outputs.items:
        for shape, numbers in map(split_numbers, output.lines()):
            found[shape].append(numbers)
    return found


def _following(runs: list[dict[str, list[list[str]]]]) -> frozenset[Measure]:
    """A place counts only if it follows the pace in every line of that shape, since it is masked in all of them."""
    found = set()
    for shape, first in runs[0].items():
        tables = [run.get(shape, []) for run in runs]
        if any(len(table) != len(first) for table in tables):
            continue
        for at, (kind, power) in itertools.product(range(len(first[0])), _POWERS.items()):
            rows = [[numbers[at] for numbers in lines] for lines in zip(*tables, strict=True)]
            if any(len(set(row)) == len(row) for row in rows) and all(_follows(row, power) for row in rows):
                found.add(Measure(shape, at, kind))
    return frozenset(found)


def _follows(numbers: Sequence[str], power: int) -> bool:
    """Whether one factor gives each of them from its pace, once rounded or cut to its last digit."""
    low, high = 0.0, float("inf")
    for text, pace in zip(numbers, _PACES, strict=False):
        digits, _, exponent = text.replace(",", "").lower().partition("e")
        value = float(text.replace(",", ""))
        last = float(f"1e{int(exponent or 0) - len(digits.partition('.')[2])}")
        low = max(low, (value * (1 - _ERROR) - last / 2) / pace**power)
        high = min(high, (value * (1 + _ERROR) + last) / pace**power)
    return low <= high
