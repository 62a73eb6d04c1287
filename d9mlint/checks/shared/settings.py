"""Findings and fixes whose place is in a settings file."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from d9mlint.analysis.program import Program
from d9mlint.analysis.values import Const, Value
from d9mlint.checks.finding import Finding, Fix, Replace, SetArgument
from d9mlint.source.documents import Document
from d9mlint.source.files import Site


def in_settings(site: Site | None) -> bool:
    return site is not None and isinstance(site.file, Document)


def written_at(value: Value | None) -> Site | None:
    """Where a settings file gives a value, or the mapping from which it leaves it out."""
    if type(value) is not Const:
        return None
    site = value.site or (value.option.site if value.option else None)
    return site if in_settings(site) else None


def in_each_file(program: Program, findings: Iterable[Finding]) -> Iterator[Finding]:
    """The analysis took one of the files that a run may be given. Those with the same fault get the same finding."""
    for finding in findings:
        yield finding
        for count, site in enumerate(program.alike(finding.site), 1):
            fixes = [_moved(fix, site, count) for fix in finding.fixes if [e.site for e in fix.edits] == [finding.site]]
            yield replace(finding, site=site, fixes=fixes, related=set(finding.related))


def _moved(fix: Fix, site: Site, count: int) -> Fix:
    """Each file gets a seed of its own: they may be the repeats of one experiment."""
    (edit,) = fix.edits
    assert isinstance(edit, Replace | SetArgument)
    text = str(int(edit.code) + count) if edit.code.isdecimal() else edit.code
    return replace(fix, title=fix.title.replace(edit.code, text), edits=(replace(edit, site=site, code=text),))
