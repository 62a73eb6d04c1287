"""Removing the imports that a fix has left without a use: `time` once the seed is a number, or a replaced op's."""

import ast
import re
import sys
from contextlib import suppress
from pathlib import Path

from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile
from d9mlint.source.project import Project
from d9mlint.source.splice import Splice
from d9mlint.tables.index import Tables

_READ_ANY_NAME = {"eval", "exec", "globals"}


def without_idle_imports(before: Project, after: Project, tables: Tables) -> dict[Path, SourceFile]:
    tidied = {}
    for path, new in after.files.items():
        old = before.file(path)
        if new is old or _may_lend_imports(path, after) or _names_read(new) & _READ_ANY_NAME:
            continue
        for name in sorted(_names_read(old) - _names_read(new) - set(re.findall(r"\w+", new.unread_code()))):
            if not _is_quoted(name, new) and (splices := _removals(name, new, tables)):
                with suppress(InputError):
                    new = tidied[path] = new.edited(splices)
    return tidied


def _may_lend_imports(path: Path, project: Project) -> bool:
    """Whether another file may reach this one's imports through it."""
    stem = re.escape(path.stem)
    borrows = re.compile(rf"\b{stem}(?: +import +(\*|\([^)]*|[\w, ]+)|\.(\w+))")
    parts = (part for file in project.files.values() for found in borrows.findall(file.text) for part in found)
    aliases = (node for node in project.files[path].nodes if isinstance(node, ast.alias))
    own = {"*", *(alias.asname or alias.name.partition(".")[0] for alias in aliases)}
    return path.stem == "__init__" or any(name in own for part in parts for name in re.findall(r"\*|\w+", part))


def _is_quoted(name: str, file: SourceFile) -> bool:
    """It is in `__all__` or in an annotation that is written as text."""
    holders = [getattr(node, field, None) for node in file.nodes for field in ("annotation", "returns")]
    holders += [node for node in file.tree.body if not hasattr(node, "body") and "__all__" in file.segment(node)]
    texts = (node.value for holder in holders if holder for node in ast.walk(holder) if isinstance(node, ast.Constant))
    return any(isinstance(text, str) and re.search(rf"(?<![\w.]){name}\b", text) for text in texts)


def _removals(name: str, file: SourceFile, tables: Tables) -> list[Splice]:
    splices = []
    for node in file.tree.body:
        if not isinstance(node, ast.Import | ast.ImportFrom) or (isinstance(node, ast.ImportFrom) and node.level):
            continue
        alias = next((alias for alias in node.names if (alias.asname or alias.name) == name), None)
        if alias is None:
            continue
        module = (node.module or "") if isinstance(node, ast.ImportFrom) else alias.name
        library = tables.library_of(module)
        is_inert = module.partition(".")[0] in sys.stdlib_module_names or (library and library.framework)
        lines = "".join(file.lines[node.lineno - 1 : node.end_lineno])
        if is_inert and file.is_verbatim(node.lineno) and lines.strip() == file.segment(node):
            splices += _without(alias, node, file)
    return splices


def _without(alias: ast.alias, node: ast.Import | ast.ImportFrom, file: SourceFile) -> list[Splice]:
    """Nothing, where a comment would go too."""
    if len(node.names) == 1:
        first, last = node.lineno, node.end_lineno or node.lineno
        opens_a_group = file.line(first).row == 1 or not file.lines[first - 2].strip()
        is_followed_by_blank = last < len(file.lines) and not file.lines[last].strip()
        start, end = file.line_starts[first - 1], file.line_starts[last + (opens_a_group and is_followed_by_blank)]
    else:
        spans = [_span(other, file) for other in node.names]
        index = node.names.index(alias)
        start, end = (spans[index - 1][1], spans[index][1]) if index else (spans[0][0], spans[1][0])
        if "#" in file.lines[alias.lineno - 1]:
            return []
    return [] if "#" in file.text[start:end] else [Splice(start, end, "")]


def _span(alias: ast.alias, file: SourceFile) -> tuple[int, int]:
    ends = ((alias.lineno, alias.col_offset), (alias.end_lineno or alias.lineno, alias.end_col_offset or 0))
    start, end = (file.line_starts[row - 1] + file.column(row, offset) for row, offset in ends)
    return start, end


def _names_read(file: SourceFile) -> set[str]:
    return {node.id for node in file.nodes if isinstance(node, ast.Name)}
