"""A digest of all that the analysis learnt from a file. An edit that keeps it cannot change a finding."""

import ast
import re
from collections.abc import Collection, Iterable

from d9mlint.analysis.leads import Leads
from d9mlint.analysis.modules import Modules, Outline, Span, is_test
from d9mlint.engine.store import digest_of_text
from d9mlint.source.files import SourceFile
from d9mlint.source.search import matches, unwatched


def whole(file: SourceFile) -> str:
    """A notebook's outputs are no part of it."""
    return digest_of_text(file.text + repr(getattr(file, "cells", "")))


class Sketcher:
    def __init__(self, modules: Modules, leads: Leads, patterns: Iterable[re.Pattern[str]]) -> None:
        self._modules = modules
        self._leads = leads
        self._patterns = list(patterns)
        self._found = {pattern: set(files) for pattern, files in modules.searches.items()}

    def sketch(self, file: SourceFile, read: Collection[int] | None) -> str:
        """`read` numbers the functions whose bodies were read. It is None if the tree was never asked for."""
        facts: list[object] = [is_test(file), [self._is_found(pattern, file) for pattern in self._patterns]]
        code = ""
        if read is not None or not facts[0]:
            outline = self._modules.outline(file)
            facts += [*map(ast.dump, outline.imports), sorted(outline.changing), sorted(outline.seeders)]
            facts += [self._leads.in_file(file), bool(outline.functions)]
        if read is not None:
            unread = [span for number, span in enumerate(outline.functions.values()) if number not in read]
            if self._leads.in_file(file):
                facts.append([self._leads.in_rows(file, span.code_row, span.end_row) for span in unread])
            code = _without(unwatched(file), outline, unread)
        return digest_of_text(repr(facts) + code)

    def _is_found(self, pattern: re.Pattern[str], file: SourceFile) -> bool:
        return file in self._found[pattern] if pattern in self._found else matches(pattern, file)


def _without(file: SourceFile, outline: Outline, unread: list[Span]) -> str:
    """The code, less these functions' bodies and the comments and blank lines between its statements."""
    lines = file.lines.copy()
    for span in unread:
        start = span.body_row - 1
        header = lines[start].encode()[: span.body_column].decode(errors="ignore")
        lines[start : span.end_row] = [header + "\0", *[""] * (span.end_row - span.body_row)]
    return "".join(line for first, last in outline.blocks for line in lines[first - 1 : last])
