"""Where the outputs of two runs differ."""

import filecmp
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from d9mlint.verify.contents import tensors_in
from d9mlint.verify.masks import Evidence, Masked, Masks
from d9mlint.verify.outputs import KINDS, Output, Outputs, line_digests

MEASURES = ("durations", "speeds")

_SCORE = re.compile(r"(?<![\d.])\d\d?\.\d+")  # In a file's name. A counter or an id has no fraction.


@dataclass
class Mismatch:
    kind: str
    name: str
    lines: tuple[str | None, str | None] | None  # None where only one run has the file.


@dataclass
class Forgiven:
    """What differed, and was not held against the runs."""

    kinds: set[str] = field(default_factory=set)
    example: tuple[str, str] | None = None
    words: dict[str, Mismatch] = field(default_factory=dict)  # Each label or unit for which a number was masked.
    too_long: list[Output] = field(default_factory=list)  # Like a trace's, but for more seconds than the run took.
    ignored: Counter[str] = field(default_factory=Counter)  # For each pattern, the lines and files that it matched.
    unmatched: list[str] = field(default_factory=list)  # The files that a saved trace does not have.
    has_measures: bool = False  # Whether durations or speeds are masked in what differs from a trace.
    renamed: set[str] = field(default_factory=set)  # The files that were compared with one of another name.
    missing: int = 0  # The files that only it has.


def mismatch(first: Outputs, second: Outputs, forgiven: Forgiven, *, is_lenient: bool = False) -> Mismatch | None:
    """A lenient comparison allows for the lines and files that a run leaves out once a cache is full."""
    masks = Masks(first.evidence | second.evidence)
    ours, theirs = first.by_name(masks), second.by_name(masks)
    forgiven.ignored |= first.ignored
    groups = _renamed(ours, theirs)
    pairs = [pair for one, other in groups if len(one) == len(other) for pair in zip(one, other, strict=True)]
    for one, other in pairs:
        if _SCORE.findall(masks.apply(one.name)) != _SCORE.findall(masks.apply(other.name)):
            return Mismatch(one.kind, one.name, None)
    names = (_own_part(one.name, other.name) | _own_part(other.name, one.name) for one, other in pairs)
    renaming = Masks(first.evidence | second.evidence | Evidence(places=frozenset().union(*names))) if pairs else masks
    for key in sorted(
        {*ours, *theirs}, key=lambda key: (KINDS.index(key[0]), key not in ours or key not in theirs, key)
    ):
        for one, other in itertools.zip_longest(ours.get(key, ()), theirs.get(key, ())):
            either = one or other
            forgiven.renamed.update([one.name] if one and other and one.name != other.name else [])
            if one is None or other is None:
                if not is_lenient and not (one and one.is_optional) and not either.is_outside:
                    line = next(either.lines(), None)
                    lines = (line, None) if one else (None, line)
                    return Mismatch(either.kind, either.name, None if either.kind == "file" else lines)
            elif _taken(one.name, other.name, masks, forgiven) is not None and not filecmp.cmp(
                one.path, other.path, False
            ):
                compare = _other_numbers if is_lenient else _first_unlike
                unlike = compare(one, other, renaming, forgiven)
                if unlike and compare(one.whole or one, other.whole or other, renaming, forgiven):
                    return Mismatch(one.kind, one.name, unlike)
    if is_lenient:
        return None
    for one, other in pairs:
        forgiven.renamed.add(one.name)
        forgiven.kinds.add("folders")
        forgiven.example = forgiven.example or (one.name, other.name)
        if unlike := _first_unlike(one, other, renaming, forgiven):
            return Mismatch(one.kind, one.name, unlike)
    uneven = (one[0] for one, other in groups if one and other and len(one) != len(other))
    return next((Mismatch(each.kind, each.name, None) for each in uneven), None)


def _renamed(
    ours: dict[tuple[str, str], list[Output]], theirs: dict[tuple[str, str], list[Output]]
) -> list[tuple[list[Output], list[Output]]]:
    """Each run's files outside the project whose paths the other lacks: namesakes together, and the rest in order."""
    left = [
        [each for key in these if key not in those for each in these[key] if each.is_outside]
        for these, those in ((ours, theirs), (theirs, ours))
    ]
    shared = set.intersection(*({Path(each.name).name for each in side} for side in left))
    groups: defaultdict[str, tuple[list[Output], list[Output]]] = defaultdict(lambda: ([], []))
    for number, side in enumerate(left):
        for each in side:
            groups[name if (name := Path(each.name).name) in shared else ""][number].append(each)
    return list(groups.values())


def _own_part(name: str, other: str) -> frozenset[str]:
    """What a file may say of its own place, such as `runs/7` or `brave-otter`. A short word could be a result."""
    pairs = [pair for pair in itertools.pairwise(name.split("/")) if pair[1] not in other.split("/")]
    return frozenset(each for pair in pairs for each in ("/".join(pair), pair[1]) if len(each) > 4)


def other_tensors(first: Outputs, second: Outputs) -> str | None:
    """A file that both runs write, with other tensors in it. A resumed run has other logs, so only those count."""
    masks = Masks(first.evidence | second.evidence)
    ours = first.by_name(masks)
    for key, group in second.by_name(masks).items():
        known = [tensors_in(each.name, each.lines()) for each in ours.get(key, ())]
        for output in group if key[0] == "file" and any(known) else ():
            if tensors_in(output.name, output.lines()) not in known:
                return output.name
    return None


def _first_unlike(one: Output, other: Output, masks: Masks, forgiven: Forgiven) -> tuple[str | None, str | None] | None:
    if one.is_pooled or other.is_pooled:
        forgiven.kinds.add("the order of lines from parallel workers")
        pairs = itertools.zip_longest(*(sorted(each.lines(), key=masks.apply) for each in (one, other)))
    else:
        pairs = itertools.zip_longest(one.lines(), other.lines())
    timed = []
    for a, b in pairs:
        if a is None or b is None or (taken := _taken(a, b, masks, forgiven)) is None:
            return a, b
        if measures := [text for kind, text in taken if kind in MEASURES]:
            timed.append((a, b))
            for word in re.findall(r"[^\W\d]+", " ".join(measures)):
                forgiven.words.setdefault(word, Mismatch(one.kind, one.name, (a, b)))
    return None if masks.could_all_take(timed) else timed[0]


def _other_numbers(one: Output, other: Output, masks: Masks, _: Forgiven) -> tuple[str | None, str | None] | None:
    ours, theirs = ({line: line_digests(masks.apply(line)) for line in each.lines()} for each in (one, other))
    if (words := conflict(ours.values(), theirs.values())) is None:
        return None
    first, second = (
        next((line for line, pair in these.items() if pair[0] == words and pair not in those), None)
        for these, those in ((ours, set(theirs.values())), (theirs, set(ours.values())))
    )
    return first, second


def conflict(ours: Iterable[tuple[str, str]], theirs: Iterable[tuple[str, str]]) -> str | None:
    """The words that each side has with numbers that the other lacks."""
    one, other = dict.fromkeys(ours), dict.fromkeys(theirs)
    only_theirs = {pair[0] for pair in other if pair not in one}
    return next((pair[0] for pair in one if pair not in other and pair[0] in only_theirs), None)


def _taken(one: str, other: str, masks: Masks, forgiven: Forgiven) -> Masked | None:
    """What differs under the masks, or None if more does."""
    ours: Masked = set()
    theirs: Masked = set()
    if one != other:
        if masks.apply(one, ours) != masks.apply(other, theirs):
            return None
        forgiven.kinds.update(kind for kind, _ in ours ^ theirs)
        forgiven.example = forgiven.example or (one, other)
    return ours ^ theirs
