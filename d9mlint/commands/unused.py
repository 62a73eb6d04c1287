"""Findings for the suppression comments that suppress nothing."""

import ast
from collections.abc import Collection, Iterator
from pathlib import Path

from d9mlint.checks import RULES
from d9mlint.checks.finding import Finding
from d9mlint.source.files import Site, SourceFile
from d9mlint.source.project import Project
from d9mlint.source.settings import ALL_RULES
from d9mlint.source.suppressions import UNUSED, Suppression, Use, is_judged, read_suppressions


def unused_suppressions(project: Project, paths: Collection[Path], used: Collection[Use]) -> Iterator[Finding]:
    """A comment for a rule that is not being checked may well be needed, and is let be."""
    for path in sorted(path for path in paths if not project.settings.ignores_in(path, UNUSED)):
        file = project.file(path)
        for comment in read_suppressions(file, RULES, lambda _: None):
            if (path, comment.row, comment.rule) not in used and is_judged(comment.rule, project.settings):
                yield _finding(file, comment)


def _finding(file: SourceFile, comment: Suppression) -> Finding:
    line, row = file.lines[comment.row - 1], comment.row
    start, end = (len(line[:column].encode()) for column in (comment.start, comment.end))
    site = Site(file, ast.Pass(lineno=row, col_offset=start, end_lineno=row, end_col_offset=end))
    what = "nothing to suppress" if comment.rule == ALL_RULES else f"no `{comment.rule}` finding to suppress"
    advice = f"Remove `{comment.rule}` from the comment" if "," in site.text else "Remove the comment"
    message = f"This {'file' if comment.is_file_level else 'line'} has {what}"
    return Finding(site, message, advice, subject=comment.rule, rule=UNUSED)
