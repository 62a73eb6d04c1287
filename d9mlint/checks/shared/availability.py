"""Whether training will find `d9m`, and whether its kernels work with the project's version of a framework."""

import re
from functools import cache, partial
from importlib.util import find_spec

from d9mlint.checks.finding import NAME_MARK, Finding, Fix, texts_of
from d9mlint.checks.shared.facts import Facts
from d9mlint.source.requirements import Version, parse_version
from d9mlint.tables.index import Tables
from d9mlint.tables.schema import Row

_DECLARE = "The code now imports `d9m`: add d9mlint to the project's dependencies."
_NEEDS_TENSORFLOW_2 = re.compile(rf"{NAME_MARK}(tensorflow|keras|d9m)\.")
_OLDEST_FOR_GUARD = {"torch": (1, 13), "tensorflow": (2, 8)}


def can_import_d9m(facts: Facts, framework: str) -> bool:
    """In pre-commit's environment, no framework is installed beside d9mlint."""
    if facts.settings.plain_fixes is not None:
        return not facts.settings.plain_fixes
    program = facts.program
    if "d9mlint" in program.project.requirements or "d9m" in program.modules.imported_names:
        return True
    oldest = _OLDEST_FOR_GUARD.get(framework)
    return oldest is not None and facts.tables.version(framework) >= oldest and find_spec(framework) is not None


def runnable_fixes(facts: Facts, finding: Finding) -> list[Fix]:
    """A project has one version of TensorFlow. Where that is 2, its leftover programs for 1 get none of its calls."""
    old, entry = facts.tables.vintage.old_files, finding.run and finding.run.entry
    if not old or facts.tables.version("tensorflow") < (2,):
        return finding.fixes
    if old.isdisjoint({finding.site.file.path, *finding.related, *([entry.file.path] if entry else [])}):
        return finding.fixes
    return [fix for fix in finding.fixes if not _NEEDS_TENSORFLOW_2.search(_code_of(fix))]


def _code_of(fix: Fix) -> str:
    return " ".join((*(text for edit in fix.edits for text in texts_of(edit)), *map(_code_of, fix.also)))


def with_reminder(facts: Facts, note: str) -> str:
    """The note of a fix that imports `d9m`."""
    return note if "d9mlint" in facts.program.project.requirements else f"{note}\n{_DECLARE}"


def is_supported(facts: Facts, row: Row) -> bool:
    """Whether the versions in use are ones for which `d9m` can replace the row's op."""
    tables = facts.tables
    supports, framework = tables.libraries["d9m"].supports, row.library.framework
    versions = supports.get(row.library.library) or supports.get(framework, "")
    return tables.matches(versions, row.library, partial(_version, tables))


def _version(tables: Tables, library: str) -> Version:
    """With no pin, an older version that is installed here is likely to be the one that trains."""
    if library not in tables.pins and library in tables.libraries:
        for distribution in tables.libraries[library].distributions or [library]:
            if installed := _installed(distribution):
                return installed
    return tables.version(library)


@cache
def _installed(distribution: str) -> Version:
    from importlib import metadata  # It is slow to import, and most runs have no need of it.

    try:
        return parse_version(metadata.version(distribution) or "")
    except metadata.PackageNotFoundError:
        return ()
