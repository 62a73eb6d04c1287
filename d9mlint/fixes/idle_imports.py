"""Removing the standard imports that a fix has left without a use, such as `time` once the seed is a number."""

import ast
import re
import sys
from pathlib import Path

from d9mlint.fixes.splicing import Splice, apply
from d9mlint.source.files import SourceFile
from d9mlint.source.project import Project


def without_idle_imports(before: Project, after: Project) -> dict[Path, SourceFile]:
    tidied = {}
    for path, new in after.files.items():
        old = before.files[path]
        if new is not old and not _may_lend_imports(path, after) and (splices := _removals(old, new)):
            tidied[path] = SourceFile(path, apply(new.text, splices), new.encoding)
    return tidied


def _may_lend_imports(path: Path, project: Project) -> bool:
    """Whether another file may reach this one's imports through it."""
    stem = re.escape(path.stem)
    borrows = re.compile(rf"\b{stem}(?: +import +(\*|[\w, ]+)|\.(\w+))")
    names = (part for file in project.files.values() for found in borrows.findall(file.text) for part in found)
    own = {"*", *re.findall(r"\w+", "".join(line for line in project.files[path].lines if "import " in line))}
    return path.stem == "__init__" or any(name.strip() in own for part in names for name in part.split(","))


def _removals(old: SourceFile, new: SourceFile) -> list[Splice]:
    idle, splices = _names_read(old) - _names_read(new), []
    for node in new.tree.body:
        if not isinstance(node, ast.Import | ast.ImportFrom) or node.end_lineno != node.lineno:
            continue
        gone = [alias for alias in node.names if (alias.asname or alias.name) in idle]
        module = (node.module or "") if isinstance(node, ast.ImportFrom) else gone[0].name if gone else ""
        line = new.lines[node.lineno - 1]
        if (
            len(gone) != 1
            or module.partition(".")[0] not in sys.stdlib_module_names
            or line.strip() != new.segment(node)
        ):
            continue
        start = new.line_starts[node.lineno - 1]
        if len(node.names) == 1:
            end = new.line_starts[node.lineno]
            opens_a_group = node.lineno == 1 or not new.lines[node.lineno - 2].strip()
            if opens_a_group and node.lineno < len(new.lines) and not new.lines[node.lineno].strip():
                end = new.line_starts[node.lineno + 1]
            splices.append(Splice(start, end, ""))
        else:
            index = node.names.index(gone[0])
            if index:
                first, last = node.names[index - 1].end_col_offset or 0, gone[0].end_col_offset or 0
            else:
                first, last = gone[0].col_offset, node.names[1].col_offset
            splices.append(Splice(start + new.column(node.lineno, first), start + new.column(node.lineno, last), ""))
    return splices


def _names_read(file: SourceFile) -> set[str]:
    return {node.id for node in file.nodes if isinstance(node, ast.Name)}
