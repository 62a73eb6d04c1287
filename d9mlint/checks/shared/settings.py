"""Findings and fixes whose place is in a settings file."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from d9mlint.analysis.program import Program
from d9mlint.analysis.values import Const, Value
from d9mlint.checks.finding import Finding, Fix
from d9mlint.source.documents import Document
from d9mlint.source.files import Site


def in_settings(site: Site | None) -> bool:
    return site is not None and isinstance(site.file, Document)


def written_at(value: Value | None) -> Site | None:
    """Where a settings file gives a value, or the mapping from which it leaves it out."""
    site = value.site or (value.option and value.option.site) if type(value) is Const else None
    return site if in_settings(site) else None


def in_each_file(program: Program, findings: Iterable[Finding]) -> Iterator[Finding]:
    """The analysis took one of the files that a run may be given. Those with the same fault get the same finding."""
    for finding in findings:
        yield finding
        for site in program.alike(finding.site):
            fixes = [_moved(fix, site) for fix in finding.fixes if [e.site for e in fix.edits] == [finding.site]]
            yield replace(finding, site=site, fixes=fixes, related=set(finding.related))


def _moved(fix: Fix, site: Site) -> Fix:
    return replace(fix, edits=(replace(fix.edits[0], site=site),))
