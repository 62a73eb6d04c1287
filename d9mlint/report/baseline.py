"""The findings that a team has accepted for now. An entry holds no line number, so that lines may move."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from d9mlint.checks.finding import Finding
from d9mlint.source.disk import cause_of, decode, read_bytes, replace_file
from d9mlint.source.errors import InputError
from d9mlint.source.files import Site, display, working_directory
from d9mlint.source.location import range_of, span_of
from d9mlint.source.settings import UNCHECKED

_VERSION = 2
_LONGEST = 200
_STRING_OR_COMMENT = re.compile(r"""("[^"\r\n]*"|'[^'\r\n]*')|#[^\r\n]*""")
_LAYOUT = re.compile(r"""[\s\\"'(),]""")  # What a formatter may add or take away.
_DEFINITION = re.compile(r"(?:async +def|def|class) +(\w+)")

Place = tuple[Site, str]  # With the message for it.
IsChecked = Callable[[Path, str], bool]  # Of a file and a rule.


class Entry(NamedTuple):
    """`file` and `entry` start from the baseline's folder. `entry` is set if each entry point has such a finding.

    `covers` is `all` for one from format 1, which stood for every draw or op of its subject in that entry point.
    """

    file: str
    rule: str
    scope: str
    line: str
    code: str
    subject: str
    entry: str
    covers: str = ""


# From the closest match to the loosest. The first ones tell which of several like findings is the new one.
_KEYS: tuple[Callable[[Entry], object], ...] = (
    lambda e: e,
    lambda e: (e.file, e.rule, e.subject, e.entry, _LAYOUT.sub("", e.line), _LAYOUT.sub("", e.code)),
    lambda e: (e.file, e.rule, e.subject, e.entry, e.scope, _LAYOUT.sub("", e.code)),
    # A draw may move to another file of its entry point.
    lambda e: (e.entry or e.file, e.rule, e.subject, _LAYOUT.sub("", e.code)),
)


class Baseline:
    def __init__(self, path: Path, *, must_exist: bool) -> None:
        self.path = path
        self._folder = os.path.realpath(path.parent)
        if must_exist and not os.path.lexists(path):
            raise InputError(f"{display(path)}: there is no such baseline; make it with `--write-baseline`")
        self._entries = _read(path) if os.path.lexists(path) else []

    def split(self, findings: Sequence[Finding]) -> tuple[list[Finding], list[Finding]]:
        """The findings that are new, each at its first place that no entry lists, and those that are known."""
        unlisted: dict[int, Place] = {}
        for finding, place in self._unmatched(findings)[0]:
            unlisted.setdefault(id(finding), place)
        new = [_shown_at(finding, unlisted[id(finding)]) for finding in findings if id(finding) in unlisted]
        return new, [finding for finding in findings if id(finding) not in unlisted]

    def gone(self, findings: Sequence[Finding], is_checked: IsChecked) -> list[Entry]:
        return [entry for entry in self._unmatched(findings)[1] if self._is_gone(entry, is_checked)]

    def write(self, findings: Sequence[Finding], is_checked: IsChecked) -> int:
        """Entries for files and rules that this run has not checked are kept. Returns the number written."""
        kept = [entry for entry in self._unmatched(findings)[1] if not self._is_gone(entry, is_checked)]
        entries = sorted([*kept, *(self._entry(f, site) for f in findings for site, _ in _places(f))])
        rows = ",".join(f"\n    {json.dumps({k: v for k, v in entry._asdict().items() if v})}" for entry in entries)
        try:
            replace_file(self.path, f'{{\n  "version": {_VERSION},\n  "findings": [{rows}\n  ]\n}}\n'.encode())
        except OSError as error:
            raise InputError(f"{display(self.path)}: {cause_of(error)}") from None
        return len(entries)

    def _unmatched(self, findings: Sequence[Finding]) -> tuple[list[tuple[Finding, Place]], list[Entry]]:
        """The places that match no entry, and the entries that match no place."""
        found = [
            (self._entry(finding, place[0]), (finding, place)) for finding in findings for place in _places(finding)
        ]
        covered, present = {_cause(e) for e in self._entries if e.covers}, {_cause(entry) for entry, _ in found}
        found = [pair for pair in found if _cause(pair[0]) not in covered]
        entries = [entry for entry in self._entries if not entry.covers]
        for key in _KEYS:
            waiting: dict[object, list[Entry]] = {}
            for entry in entries:
                waiting.setdefault(key(entry), []).append(entry)
            found = [pair for pair in found if not ((like := waiting.get(key(pair[0]))) and like.pop())]
            entries = [entry for like in waiting.values() for entry in like]
        return [pair for _, pair in found], entries + [
            e for e in self._entries if e.covers and _cause(e) not in present
        ]

    def _is_gone(self, entry: Entry, is_checked: IsChecked) -> bool:
        """Whether the run would have found it."""
        names = filter(None, (entry.file, re.sub(r":[\w.]+$", "", entry.entry)))
        paths = [Path(os.path.normpath(os.path.join(self._folder, name))) for name in names]
        return all(is_checked(path, entry.rule) for path in paths) or not all(map(os.path.exists, paths))

    def _entry(self, finding: Finding, site: Site) -> Entry:
        subject, _, entry = (
            finding.subject.partition(" in ") if finding.rule != UNCHECKED else (finding.subject, "", "")
        )
        line, code = site.file.lines[range_of(site).row - 1], site.file.text[slice(*span_of(site))]
        file, entry = self._relative(str(site.file.path)), entry and self._relative(entry)
        return Entry(file, finding.rule, _scope(site), _tidy(line), _tidy(code), subject, entry)

    def _relative(self, name: str) -> str:
        try:
            return os.path.relpath(working_directory() / name, self._folder).replace(os.sep, "/")
        except ValueError:  # It is on another drive.
            return name


def _places(finding: Finding) -> list[Place]:
    return [(finding.site, finding.message), *finding.others]


def _shown_at(finding: Finding, place: Place) -> Finding:
    others = [other for other in _places(finding) if other != place]
    return finding if place[0] is finding.site else replace(finding, site=place[0], message=place[1], others=others)


def _cause(entry: Entry) -> tuple[str, str, str]:
    return entry.rule, entry.subject, entry.entry


def fingerprint(finding: Finding, top: Path) -> str:
    """Alike for a finding whose line has moved or been formatted anew."""
    site, path = finding.site, finding.site.file.path
    name = (path.relative_to(top) if path.is_relative_to(top) else path).as_posix()
    code = _LAYOUT.sub("", _tidy(site.file.text[slice(*span_of(site))]))
    return hashlib.sha256(json.dumps([finding.rule, name, _scope(site), code, finding.subject]).encode()).hexdigest()[
        :32
    ]


def _tidy(code: str) -> str:
    """One line, without comments, and cut short where a formatter's changes do not move the cut."""
    text = " ".join((_STRING_OR_COMMENT.sub(r"\1", code).strip() or code).split())
    kept = (index for index, character in enumerate(text) if not _LAYOUT.match(character))
    return text[: next((index for count, index in enumerate(kept) if count == _LONGEST), None)]


def _scope(site: Site) -> str:
    """The functions and classes around a site, told by indentation, since a cached run has no tree."""
    names, limit = [], None
    for line in reversed(site.file.lines[: site.node.lineno]):
        code = line.lstrip()
        if code and code[0] not in "#)]}" and (limit is None or len(line) - len(code) < limit):
            limit = len(line) - len(code)
            if definition := _DEFINITION.match(code):
                names.append(definition[1])
            if not limit:
                break
    return ".".join(reversed(names))


def _read(path: Path) -> list[Entry]:
    text = decode(path, read_bytes(path))
    if not text.strip():
        return []
    try:
        document = json.loads(text)
        version = document["version"]
        if type(version) is int and version > _VERSION:
            raise InputError(f"{display(path)}: the baseline has format {version}, and needs a newer d9mlint")
        entries = [Entry(*(row.get(key, "") for key in Entry._fields)) for row in document["findings"]]
        if version in (1, _VERSION) and all(e.file and e.rule and all(isinstance(v, str) for v in e) for e in entries):
            return [entry._replace(covers="all") if version == 1 and entry.entry else entry for entry in entries]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    cause = "the baseline has a merge conflict" if "\n<<<<<<<" in f"\n{text}" else "not a d9mlint baseline"
    raise InputError(f"{display(path)}: {cause}; fix it, or delete it and run `--write-baseline`")
