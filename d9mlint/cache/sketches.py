"""A digest of all that the analysis learnt from a file. An edit that keeps it cannot change a finding."""

import ast
import re
from collections.abc import Collection, Iterable

from d9mlint.analysis.leads import Leads
from d9mlint.analysis.modules import Modules, is_test, matches, peek, unwatched
from d9mlint.cache.store import digest, digest_of_text
from d9mlint.cache.watching import outermost_functions
from d9mlint.source.files import SourceFile


def whole(file: SourceFile) -> str:
    """A notebook's outputs are no part of it."""
    return digest_of_text(file.text + repr(getattr(file, "cells", "")))


class Sketcher:
    def __init__(self, modules: Modules, leads: Leads, patterns: Iterable[re.Pattern[str]]) -> None:
        self._modules = modules
        self._leads = leads
        self._patterns = list(patterns)

    def sketch(self, file: SourceFile, read: Collection[int] | None) -> str:
        """`read` numbers the functions whose bodies were read. It is None if the tree was never asked for."""
        facts: list[object] = [is_test(file), [self._is_found(pattern, file) for pattern in self._patterns]]
        if read is not None:
            outline, functions = self._modules.outline(file), list(outermost_functions(file.tree.body))
            facts += [*map(_import, outline.imports), sorted(outline.changing), sorted(outline.seeders)]
            if self._leads.in_file(file):
                facts.append([n for n, f in enumerate(functions) if n not in read and self._leads.in_code(file, f)])
            facts.append(digest(_without(file, [f for number, f in enumerate(functions) if number not in read])))
        return digest_of_text(repr(facts))

    def _is_found(self, pattern: re.Pattern[str], file: SourceFile) -> bool:
        known = self._modules.searches.get(pattern)
        return matches(pattern, file) if known is None else file in known


def _import(node: ast.Import | ast.ImportFrom) -> object:
    return getattr(node, "module", 0), getattr(node, "level", 0), [(alias.name, alias.asname) for alias in node.names]


def _without(file: SourceFile, unread: list[ast.FunctionDef | ast.AsyncFunctionDef]) -> bytes:
    """The code, less these functions' bodies and the comments and blank lines between its statements."""
    lines = unwatched(file).text.encode().splitlines(keepends=True)
    for function in unread:
        first = peek(function.body)[0]
        start, end = first.lineno - 1, function.end_lineno or first.lineno
        lines[start:end] = [lines[start][: first.col_offset] + b"\0", *[b""] * (end - start - 1)]
    kept = []
    for node in file.tree.body:
        decorators = getattr(node, "decorator_list", None)
        kept += lines[(decorators[0] if decorators else node).lineno - 1 : node.end_lineno]
    return b"".join(kept)
