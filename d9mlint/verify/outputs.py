"""What a run prints and writes, and where that differs between two runs."""

import filecmp
import fnmatch
import hashlib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from d9mlint.verify.contents import tensors_in
from d9mlint.verify.masks import MASK, Evidence, Masked, Masks

KINDS = ("stdout", "file", "stderr")  # In the order in which a difference is best shown.

_MEASURES = ("durations", "speeds")
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x08")
_TQDM = re.compile(
    r"(?P<title>.*?) *(?:(?P<percent>\d+)%\|.*?\| *\S+|\S+( \w+)?) \[[\d:]{5,}[^,\]]*,[^,\]]*(?P<news>.*?)\]"
)
_KERAS = re.compile(r" *(\d+)/(\d+|Unknown) +(?:━|\[[=>.]{5}|\d+s \d)")
_NUMBERS = re.compile(r"[0-9a-f]{16}|[\d\s.+-]+(?:e[-+]\d+)?")
_CHATTER = re.compile(r"^\W*[IWEF]\d{4} |(?i:warn)|^\S+ \S+ [IWE] ")


@dataclass
class Output:
    """One stream or one file, as lines of text at `path`."""

    kind: str
    name: str
    path: Path
    is_pooled: bool = False  # Several workers printed it, and timing decides which of them prints what.
    is_optional: bool = False  # A download, which only the first run makes.
    is_outside: bool = False  # Of the project. There a run finds the last one's files, and may pick other names.
    is_named: bool = False  # By `--output`.
    whole: "Output | None" = None  # For one that seems appended to, and may have been written anew with the same start.


@dataclass
class Stored:
    """An output in a saved trace. Each line has a digest of its words, and one of all of it."""

    kind: str
    name: str  # A digest, since a name may hold an argument's value.
    digests: list[str]  # Of the whole: as it was, and masked.
    lines: list[tuple[str, str]] = field(default_factory=list)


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


@dataclass
class Outputs:
    """Those of one run. Each of `patterns` names files to leave out or, if it matches none, lines."""

    items: list[Output] = field(default_factory=list)
    evidence: Evidence = field(default_factory=Evidence)
    patterns: Sequence[str] = ()
    ignored: Counter[str] = field(default_factory=Counter)

    def wants(self, name: str) -> bool:
        path = PurePosixPath(name)
        parts = [*map(str, [path, *path.parents][:-1]), *path.parts]
        matching = [each for each in self.patterns if fnmatch.filter(parts, each.removeprefix("./").rstrip("/"))]
        self.ignored.update(matching)
        return not matching

    def add(self, outputs: Iterable[tuple[Output, Iterable[str]]]) -> None:
        """Call this once `wants` has seen every file."""
        searches = {each: _expression(each) for each in self.patterns if each not in self.ignored}
        for output, lines in outputs:
            with output.path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
                for line in lines:
                    matching = [each for each, search in searches.items() if search.search(line)]
                    self.ignored.update(matching)
                    file.write("" if matching else f"{line}\n")
            if output.kind == "file" or (output.kind and output.path.stat().st_size):
                self.items.append(output)

    def kinds(self) -> list[str]:
        """Those that hold something. Times alone do not, nor do a library's warnings."""
        masks = Masks(self.evidence)

        def says_something(kind: str, line: str) -> bool:
            left = masks.apply(line).replace(MASK, "").strip()
            return bool(re.search(r"\d", left) and not _CHATTER.search(line) if kind == "stderr" else left)

        held = [each for each in self.items if not (each.is_optional or each.is_outside)]
        return [k for k in KINDS if any(says_something(k, line) for o in held if o.kind == k for line in _read(o))]

    def stored(self) -> list[Stored]:
        masks = Masks(self.evidence)
        return [
            Stored(
                output.kind,
                _digest([name]),
                [_digest(_read(output)), _digest(_masked(output, masks))],
                [] if output.kind == "file" else [_pair(line) for line in _masked(output, masks)],
            )
            for (_, name), group in _by_name(self, masks).items()
            for output in group
        ]


def _expression(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except re.error:
        compiled = None
    return re.compile(re.escape(pattern)) if compiled is None or compiled.search("") else compiled


def shown_lines(lines: Iterable[str]) -> Iterator[str]:
    """What was printed, less the passing states of progress bars, of which timing decides how many are drawn."""
    waiting = None  # Keras may draw a full bar twice.
    unfinished = None  # A bar that a `break` ended is known for one only if nothing is drawn after it.
    for line, following in itertools.pairwise(itertools.chain(lines, [""])):
        states = _ESCAPE.sub("", line).rstrip("\r\n").split("\r")
        has_bar, unfinished = False, None if states[1:] else unfinished
        for number, state in enumerate(states, 1):
            if bar := _KERAS.match(state):
                waiting = state.strip() if bar[1] == bar[2] else waiting
                continue
            if bar := _TQDM.match(state):
                has_bar, state = True, state[bar.end() :]
                is_final = number == len(states) and not state.strip() and "\x1b[A" not in following
                if is_final and (bar["news"] or re.search(r"\d\.\d", bar["title"])):
                    numbers = f"{bar['title']}{bar['news']}"
                    state, unfinished = (
                        (numbers, None) if bar["percent"] in (None, "100") else ("", numbers * ("\n" in line))
                    )
            if state.strip():
                yield from filter(None, [waiting, state.strip() if has_bar else state.rstrip()])
                waiting = None
    yield from filter(None, [waiting, unfinished])


def mismatch(first: Outputs, second: Outputs, forgiven: Forgiven, *, is_lenient: bool = False) -> Mismatch | None:
    """A lenient comparison allows for the lines and files that a run leaves out once a cache is full."""
    masks = Masks(first.evidence | second.evidence)
    ours, theirs = _by_name(first, masks), _by_name(second, masks)
    forgiven.ignored |= first.ignored
    for key in sorted(
        {*ours, *theirs}, key=lambda key: (KINDS.index(key[0]), key not in ours or key not in theirs, key)
    ):
        for one, other in itertools.zip_longest(ours.get(key, ()), theirs.get(key, ())):
            either = one or other
            forgiven.renamed.update([one.name] if one and other and one.name != other.name else [])
            if one is None or other is None:
                if not is_lenient and not (one and one.is_optional) and not either.is_outside:
                    line = next(_read(either), None)
                    lines = (line, None) if one else (None, line)
                    return Mismatch(either.kind, either.name, None if either.kind == "file" else lines)
            elif _taken(one.name, other.name, masks, forgiven) is not None and not filecmp.cmp(
                one.path, other.path, False
            ):
                compare = _other_numbers if is_lenient else _first_unlike
                unlike = compare(one, other, masks, forgiven)
                if unlike and compare(one.whole or one, other.whole or other, masks, forgiven):
                    return Mismatch(one.kind, one.name, unlike)
    pairs = [] if is_lenient else _renamed(ours, theirs)
    names = (_own_part(one.name, other.name) | _own_part(other.name, one.name) for one, other in pairs)
    masks = Masks(first.evidence | second.evidence | Evidence(places=frozenset().union(*names)))
    for one, other in pairs:
        forgiven.renamed.add(one.name)
        forgiven.kinds.add("folders")
        forgiven.example = forgiven.example or (one.name, other.name)
        if unlike := _first_unlike(one, other, masks, forgiven):
            return Mismatch(one.kind, one.name, unlike)
    return None


def _renamed(
    ours: dict[tuple[str, str], list[Output]], theirs: dict[tuple[str, str], list[Output]]
) -> list[tuple[Output, Output]]:
    """Pair the files outside the project whose names only one run has: namesakes, then the rest in order."""
    left = [
        [each for key in these if key not in those for each in these[key] if each.is_outside]
        for these, those in ((ours, theirs), (theirs, ours))
    ]
    shared = set.intersection(*({Path(each.name).name for each in side} for side in left))
    groups: defaultdict[str, tuple[list[Output], list[Output]]] = defaultdict(lambda: ([], []))
    for number, side in enumerate(left):
        for each in side:
            groups[name if (name := Path(each.name).name) in shared else ""][number].append(each)
    return [pair for one, other in groups.values() if len(one) == len(other) for pair in zip(one, other, strict=True)]


def _own_part(name: str, other: str) -> frozenset[str]:
    """What a file may say of its own place, such as `runs/7` or `brave-otter`. A short word could be a result."""
    pairs = [pair for pair in itertools.pairwise(name.split("/")) if pair[1] not in other.split("/")]
    return frozenset(each for pair in pairs for each in ("/".join(pair), pair[1]) if len(each) > 4)


def other_tensors(first: Outputs, second: Outputs) -> str | None:
    """A file that both runs write, with other tensors in it. A resumed run has other logs, so only those count."""
    masks = Masks(first.evidence | second.evidence)
    ours = _by_name(first, masks)
    for key, group in _by_name(second, masks).items():
        known = [tensors_in(each.name, _read(each)) for each in ours.get(key, ())]
        for output in group if key[0] == "file" and any(known) else ():
            if tensors_in(output.name, _read(output)) not in known:
                return output.name
    return None


def change(saved: list[Stored], seconds: float, run: Outputs, forgiven: Forgiven) -> Mismatch | None:
    """Another machine has other warnings, so on standard error only the same words with other numbers count."""
    masks = Masks(run.evidence)
    as_then = Masks(replace(run.evidence, seconds=frozenset([seconds])))
    theirs: defaultdict[tuple[str, str], list[Stored]] = defaultdict(list)
    for each in saved:
        theirs[each.kind, each.name].append(each)
    forgiven.ignored |= run.ignored
    for (kind, name), group in sorted(_by_name(run, masks).items(), key=lambda each: KINDS.index(each[0][0])):
        for output in group:
            then = twins.pop(0) if (twins := theirs[kind, _digest([name])]) else None
            if then is None and kind == "file" and not output.is_named:
                forgiven.unmatched += [output.name] * (not output.is_optional)
            elif then is None and kind != "stderr":
                return Mismatch(kind, output.name, None if kind == "file" else (None, next(_read(output), None)))
            elif then is not None and _digest(_read(output)) not in then.digests:
                if all(_digest(_masked(output, each)) not in then.digests for each in (masks, as_then)):
                    if kind == "file" or (line := _changed_line(then, output, masks)) is not None:
                        return Mismatch(kind, output.name, (None, None if kind == "file" else line or None))
                elif not masks.could_all_take((line, "") for line in _read(output)):
                    forgiven.too_long.append(output)
                forgiven.has_measures |= not _kinds(output, masks).isdisjoint(_MEASURES)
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
    for line in _read(output):
        masks.apply(line, taken)
    return {kind for kind, _ in taken}


def _changed_line(then: Stored, output: Output, masks: Masks) -> str | None:
    lines = _ordered(output, masks)
    pairs = [_pair(masks.apply(line)) for line in lines]
    if output.kind == "stderr":
        words = _conflict(then.lines, pairs)
        return next((line for line, pair in zip(lines, pairs, strict=True) if pair[0] == words), None)
    return (
        next((line for line, one, other in itertools.zip_longest(lines, pairs, then.lines) if one != other), "") or ""
    )


def _by_name(outputs: Outputs, masks: Masks) -> dict[tuple[str, str], list[Output]]:
    """Files whose names differ only in what is masked are told apart by their contents."""
    found: dict[tuple[str, str], list[Output]] = {}
    for output in outputs.items:
        found.setdefault((output.kind, masks.apply(output.name)), []).append(output)
    for group in found.values():
        if len(group) > 1:
            group.sort(key=lambda output: _digest(_masked(output, masks)))
    return found


def _first_unlike(one: Output, other: Output, masks: Masks, forgiven: Forgiven) -> tuple[str | None, str | None] | None:
    if one.is_pooled or other.is_pooled:
        forgiven.kinds.add("the order of lines from parallel workers")
        pairs = itertools.zip_longest(*(sorted(_read(each), key=masks.apply) for each in (one, other)))
    else:
        pairs = itertools.zip_longest(_read(one), _read(other))
    timed = []
    for a, b in pairs:
        if a is None or b is None or (taken := _taken(a, b, masks, forgiven)) is None:
            return a, b
        if measures := [text for kind, text in taken if kind in _MEASURES]:
            timed.append((a, b))
            for word in re.findall(r"[^\W\d]+", " ".join(measures)):
                forgiven.words.setdefault(word, Mismatch(one.kind, one.name, (a, b)))
    return None if masks.could_all_take(timed) else timed[0]


def _other_numbers(one: Output, other: Output, masks: Masks, _: Forgiven) -> tuple[str | None, str | None] | None:
    ours, theirs = ({line: _pair(masks.apply(line)) for line in _read(each)} for each in (one, other))
    if (words := _conflict(ours.values(), theirs.values())) is None:
        return None
    first, second = (
        next((line for line, pair in these.items() if pair[0] == words and pair not in those), None)
        for these, those in ((ours, set(theirs.values())), (theirs, set(ours.values())))
    )
    return first, second


def _conflict(ours: Iterable[tuple[str, str]], theirs: Iterable[tuple[str, str]]) -> str | None:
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


def _read(output: Output) -> Iterator[str]:
    with output.path.open(encoding="utf-8", newline="\n") as file:
        yield from (line[:-1] for line in file)


def _ordered(output: Output, masks: Masks) -> list[str]:
    return sorted(_read(output), key=masks.apply) if output.is_pooled else list(_read(output))


def _masked(output: Output, masks: Masks) -> Iterator[str]:
    return map(masks.apply, _ordered(output, masks) if output.is_pooled else _read(output))


def _pair(line: str) -> tuple[str, str]:
    return _digest([_NUMBERS.sub("", line)]), _digest([line])


def _digest(lines: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for line in lines:
        digest.update(f"{line}\n".encode(errors="backslashreplace"))
    return digest.hexdigest()[:16]
