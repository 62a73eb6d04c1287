"""What a run prints and writes, as lines of text."""

import fnmatch
import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from d9mlint.verify.masks import MASK, Evidence, Masks

KINDS = ("stdout", "file", "stderr")  # In the order in which a difference is best shown.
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

    def lines(self) -> Iterator[str]:
        with self.path.open(encoding="utf-8", newline="\n") as file:
            yield from (line[:-1] for line in file)

    def ordered(self, masks: Masks) -> list[str]:
        return sorted(self.lines(), key=masks.apply) if self.is_pooled else list(self.lines())

    def masked(self, masks: Masks) -> Iterator[str]:
        return map(masks.apply, self.ordered(masks) if self.is_pooled else self.lines())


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
        return [k for k in KINDS if any(says_something(k, line) for o in held if o.kind == k for line in o.lines())]

    def by_name(self, masks: Masks) -> dict[tuple[str, str], list[Output]]:
        """Files whose names differ only in what is masked are told apart by their contents."""
        found: dict[tuple[str, str], list[Output]] = {}
        for output in self.items:
            found.setdefault((output.kind, masks.apply(output.name)), []).append(output)
        for group in found.values():
            if len(group) > 1:
                group.sort(key=lambda output: digest(output.masked(masks)))
        return found


def _expression(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except re.error:
        compiled = None
    return re.compile(re.escape(pattern)) if compiled is None or compiled.search("") else compiled


def line_digests(line: str) -> tuple[str, str]:
    """Of its words, and of all of it."""
    return digest([_NUMBERS.sub("", line)]), digest([line])


def digest(lines: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for line in lines:
        digest.update(f"{line}\n".encode(errors="backslashreplace"))
    return digest.hexdigest()[:16]
