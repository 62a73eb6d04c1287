"""A run's outputs as a saved trace holds them, and where another run differs from those."""

import filecmp
import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from d9mlint.verify.masks import Masked, Masks
from d9mlint.verify.mismatches import MEASURES, Forgiven, Mismatch, conflict
from d9mlint.verify.outputs import KINDS, Output, Outputs, digest, line_digests


@dataclass
class Stored:
    """An output in a saved trace. Each line has a digest of its words, and one of all of it."""

    kind: str
    name: str  # A digest, since a name may hold an argument's value.
    digests: list[str]  # Of the whole: as it was, and masked.
    lines: list[tuple[str, str]] = field(default_factory=list)


def stored(run: Outputs) -> list[Stored]:
    masks = Masks(run.evidence)
    return [
        Stored(
            output.kind,
            digest([name]),
            [digest(output.lines()), digest(output.masked(masks))],
            [] if output.kind == "file" else [line_digests(line) for line in output.masked(masks)],
        )
        for (_, name), group in run.by_name(masks).items()
        for output in group
    ]


def change(saved: list[Stored], seconds: float, run: Outputs, forgiven: Forgiven) -> Mismatch | None:
    """Another machine has other warnings, so on standard error only the same words with other numbers count."""
    masks = Masks(run.evidence)
    as_then = Masks(replace(run.evidence, seconds=frozenset([seconds])))
    theirs: defaultdict[tuple[str, str], list[Stored]] = defaultdict(list)
    for each in saved:
        theirs[each.kind, each.name].append(each)
    forgiven.ignored |= run.ignored
    for (kind, name), group in sorted(run.by_name(masks).items(), key=lambda each: KINDS.index(each[0][0])):
        for output in group:
            then = twins.pop(0) if (twins := theirs[kind, digest([name])]) else None
            if then is None and kind == "file" and not output.is_named:
                forgiven.unmatched += [output.name] * (not output.is_optional)
            elif then is None and kind != "stderr":
                return Mismatch(kind, output.name, None if kind == "file" else (None, next(output.lines(), None)))
            elif then is not None and digest(output.lines()) not in then.digests:
                if all(digest(output.masked(each)) not in then.digests for each in (masks, as_then)):
                    if kind == "file" or (line := _changed_line(then, output, masks)) is not None:
                        return Mismatch(kind, output.name, (None, None if kind == "file" else line or None))
                elif not masks.could_all_take((line, "") for line in output.lines()):
                    forgiven.too_long.append(output)
                forgiven.has_measures |= not _kinds(output, masks).isdisjoint(MEASURES)
    left = [each for group in theirs.values() for each in group]
    forgiven.missing = sum(each.kind == "file" for each in left)
    return Mismatch("stdout", "", (None, None)) if any(each.kind == "stdout" for each in left) else None


def no_durations(doubted: Iterable[Output], again: Outputs) -> Mismatch | None:
    """An output that differs from a trace only in durations, which a second run repeats to the last digit."""
    masks = Masks(again.evidence)
    for one, other in itertools.product(doubted, again.items):
        if (one.kind, one.name) == (other.kind, other.name) and filecmp.cmp(one.path, other.path, False):
            if _kinds(one, masks) == {"durations"}:
                return Mismatch(one.kind, one.name, (None, None))
    return None


def _kinds(output: Output, masks: Masks) -> set[str]:
    taken: Masked = set()
    for line in output.lines():
        masks.apply(line, taken)
    return {kind for kind, _ in taken}


def _changed_line(then: Stored, output: Output, masks: Masks) -> str | None:
    lines = output.ordered(masks)
    pairs = [line_digests(masks.apply(line)) for line in lines]
    if output.kind == "stderr":
        words = conflict(then.lines, pairs)
        return next((line for line, pair in zip(lines, pairs, strict=True) if pair[0] == words), None)
    return (
        next((line for line, one, other in itertools.zip_longest(lines, pairs, then.lines) if one != other), "") or ""
    )
