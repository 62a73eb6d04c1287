"""A fix's edits as replacements in the file's text. Nothing outside them changes."""

import ast
import re
import sys
from dataclasses import replace
from functools import cache, cached_property
from itertools import takewhile

from d9mlint.checks.finding import Edit, Fix, Insert, Remove, Replace, SetArgument, Unbind
from d9mlint.fixes import operands, syntax
from d9mlint.fixes.exports import Exports
from d9mlint.fixes.names import IMPORTS, NewImport, Speller, first_name
from d9mlint.fixes.settings import settings_splice
from d9mlint.fixes.syntax import CannotEdit
from d9mlint.source.documents import Document
from d9mlint.source.files import DEFINITIONS, Site, SourceFile, first_row
from d9mlint.source.project import Project
from d9mlint.source.splice import Splice
from d9mlint.tables.index import Tables

_CELL_OPTIONS = ("#|", "#@", "# @")  # Quarto, nbdev and Colab read these at the top of a cell.
_DEFINES, _SEEDS, _OTHERS = 1, 2, 3  # The order of new statements at one place. Imports come before them.


class Splicer:
    def __init__(self, file: SourceFile, tables: Tables, exports: Exports) -> None:
        self._file = file
        self._speller = Speller(file, tables, exports)

    def splices(self, fix: Fix) -> list[Splice]:
        """Raises `CannotEdit` where the code's layout leaves no room for the fix. The main edit comes first."""
        if isinstance(self._file, Document):
            return list(map(settings_splice, fix.edits))
        imports: list[NewImport] = []
        found = [splice for edit in fix.edits for splice in self._splices(edit, imports, fix.seeds_entry)]
        first, last = found[0], found[-1]
        if last.rank < first.rank and last.start == first.start == first.end:  # A new constant, and its first use.
            found[0] = replace(first, text=first.text.lstrip("\r\n"))
        return [*found, *(splice for new in dict.fromkeys(imports) for splice in self._import(new))]

    def _splices(self, edit: Edit, imports: list[NewImport], seeds: bool) -> list[Splice]:
        def spell(code: str) -> str:
            text, new = self._speller.spell(code, edit.site, after=isinstance(edit, Insert) and edit.after)
            imports.extend(new)
            return text

        if isinstance(edit, Insert):
            lines = [syntax.statement(spell(line)) for line in edit.lines]
            if lines[0].startswith("def "):
                return [self._define(edit.site, lines[0])]
            lines = [line for statement in lines for line in statement.splitlines()]
            rank = _DEFINES if edit.defines else _SEEDS if seeds else _OTHERS
            return [self._insert(edit.site, lines, edit.after, rank, is_paragraph=seeds and len(lines) > 1)]
        if isinstance(edit, Remove):
            return [self._remove(edit.site)]
        if sys.version_info < (3, 12) and _is_in_long_f_string(edit.site):
            raise CannotEdit  # The parser's positions in it are not reliable.
        if isinstance(edit, Unbind):
            return operands.unbind(edit.site, spell(edit.callee))
        old = edit.site.text
        plain = re.sub(r"\r\n?", "\n", old)
        if isinstance(edit, Replace):
            new = re.sub(r"\r\n?", "\n", spell(edit.code))
        elif isinstance(edit, SetArgument):
            new = syntax.set_argument(plain, edit.keyword, edit.position, spell(edit.code), bare=edit.bare)
        else:
            new = syntax.wrap(plain, edit.callee, spell(edit.extra))
        ends = iter(re.findall(r"\r\n|\r|\n", old))
        return [Splice(*self._file.span(edit.site.node), re.sub("\n", lambda _: next(ends, self._file.newline), new))]

    def _insert(
        self, site: Site, lines: list[str], after: bool, rank: int = 2, padded: bool = True, is_paragraph: bool = False
    ) -> Splice:
        file, node = self._file, site.node
        first = first_row(node)
        last = node.end_lineno or first
        start, end = file.span(node)
        indent = file.text[file.line_starts[node.lineno - 1] : start]
        if indent.strip() or not re.fullmatch(r"\s*(#.*\s*)?", file.text[end : file.line_starts[last]]):
            if hasattr(node, "body"):
                raise CannotEdit
            joined = "; ".join(lines)  # The statement shares its line, as in `if x: f()` or `a; b`.
            return Splice(end, end, f"; {joined}", rank) if after else Splice(start, start, f"{joined}; ", rank)
        indent = indent.rpartition("\f")[2]  # Python counts from the last form feed.
        text = "".join(f"{indent}{line}{file.newline}" for line in lines)
        if after:
            offset = file.line_starts[last]
            if not file.lines[last - 1].endswith(("\n", "\r")):
                text = file.newline + text.removesuffix(file.newline)
            elif (is_paragraph and not self._is_tight(last + 1)) or (
                padded and not indent and not isinstance(node, ast.Expr) and not self._is_tight(last + 1)
            ):
                text = file.newline + text
            return Splice(offset, offset, text, rank)
        while first > 1 and self._is_comment_on_next(first - 1, indent):
            first -= 1
        if padded and not indent and isinstance(node, DEFINITIONS):
            return self._before_definition(first, text, rank + 1)
        offset = file.line_starts[first - 1]
        if is_paragraph or (rank in (_SEEDS, _OTHERS) and first < first_row(node)):
            text += file.newline
        return Splice(offset, offset, text, rank + 1)

    def _define(self, site: Site, function: str) -> Splice:
        """A new function before a top-level statement, indented as the file's own blocks are."""
        file, row = self._file, first_row(site.node)
        step = next(iter(re.findall(r":\r?\n([ \t]+)\S", file.text)), "    ")
        text = function.replace("\t", step).replace("\n", file.newline) + file.newline
        while row > 1 and self._is_comment_on_next(row - 1, ""):
            row -= 1
        if not file.is_verbatim(row):
            raise CannotEdit
        blanks = len(list(takewhile(lambda line: not line.strip(), reversed(file.lines[: row - 1]))))
        above = file.newline * (max(2 - blanks, 0) if file.line(row).row > 1 else 0)
        offset = file.line_starts[row - 1]
        return Splice(offset, offset, above + text + file.newline * 2, 2)

    def _before_definition(self, row: int, text: str, rank: int) -> Splice:
        """Directly after the code above, so that the blank lines stay with the definition."""
        file = self._file
        while row > 1 and not file.lines[row - 2].strip():
            row -= 1
        offset = file.line_starts[row - 1]
        return Splice(offset, offset, file.newline + text if file.line(row).row > 1 else text + file.newline * 2, rank)

    def _is_tight(self, row: int) -> bool:
        return row <= len(self._file.lines) and bool(self._file.lines[row - 1].strip())

    def _is_comment_on_next(self, row: int, indent: str) -> bool:
        line = self._file.lines[row - 1]
        if line.startswith(_CELL_OPTIONS) or not self._file.is_verbatim(row):
            return False
        return line.startswith(f"{indent}#") and row not in self._string_rows and row > self._header_rows

    @cached_property
    def _string_rows(self) -> set[int]:
        strings = (node for node in self._file.nodes if isinstance(node, ast.Constant | ast.JoinedStr))
        return {row for node in strings for row in range(node.lineno + 1, (node.end_lineno or 0) + 1)}

    @cached_property
    def _header_rows(self) -> int:
        """A shebang, a coding line or a licence stays at the top."""
        comments = list(takewhile(lambda line: line.startswith("#"), self._file.lines))
        return max(len(comments), self._file.coding_line()[0])

    def _remove(self, site: Site) -> Splice:
        file = self._file
        start, end = file.span(site.node)
        line_start, line_end = file.line_starts[site.node.lineno - 1], file.line_starts[site.node.end_lineno or 0]
        rest = file.text[end:line_end].strip()
        if file.text[line_start:start].strip() or (rest and not rest.startswith("#")):
            raise CannotEdit
        if not file.is_verbatim(site.node.lineno):
            raise CannotEdit
        if rest:  # The comment stays.
            return Splice(start, file.text.index("#", end), "")
        return Splice(line_start, line_end, "")

    def _import(self, new: NewImport) -> list[Splice]:
        anchor, newline = new.anchor, self._file.newline
        if new.extends and isinstance(anchor, ast.ImportFrom):
            return [self._extend(anchor, new.line)]
        is_standard = new.line.split()[1] in sys.stdlib_module_names
        rank = -2 if is_standard else 0
        splice = self._insert(Site(self._file, anchor), [new.line], new.after, rank, padded=False)
        if not splice.text.endswith(newline) or anchor not in self._file.tree.body:
            return [splice]
        # Keep the customary blank line between standard imports, other imports and code.
        if isinstance(anchor, IMPORTS):
            top = first_name(anchor)
            if (top in sys.stdlib_module_names and top != "__future__") == is_standard:
                return [splice]
        blank = replace(splice, text=newline)  # Several new imports share it, since equal splices are made once.
        if new.after:
            return [blank, splice]
        body = self._file.tree.body
        previous = body[body.index(anchor) - 1] if anchor is not body[0] else None
        if isinstance(previous, IMPORTS) and first_name(previous) != "__future__":
            return [self._insert(Site(self._file, previous), [new.line], True, rank, padded=False)]
        if is_standard:
            return [splice, replace(blank, rank=blank.rank + 1)]
        return [replace(splice, text=splice.text + newline)]

    def _extend(self, statement: ast.ImportFrom, name: str) -> Splice:
        """One more name, in the layout of the others."""
        file, last = self._file, statement.names[-1]
        row, line = last.end_lineno or 0, file.lines[last.lineno - 1]
        end = file.line_starts[row - 1] + file.column(row, last.end_col_offset or 0)
        indent = line[: last.col_offset]
        if indent.strip() or row == statement.end_lineno:
            return Splice(end, end, f", {name}")
        if file.text[end] != ",":
            return Splice(end, end, f",{file.newline}{indent}{name}")
        return Splice(file.line_starts[row], file.line_starts[row], f"{indent}{name},{file.newline}")


class Splicers:
    """One for each file of a project, made as it is needed."""

    def __init__(self, project: Project, tables: Tables) -> None:
        exports = Exports(project, tables)
        self._splicer = cache(lambda file: Splicer(file, tables, exports))

    def splices(self, fix: Fix, file: SourceFile) -> list[Splice]:
        return self._splicer(file).splices(fix)


def _is_in_long_f_string(site: Site) -> bool:
    """Whether it is in an f-string of a statement that spans lines."""
    statement = site.statement.node
    is_inside = any(isinstance(node, ast.JoinedStr) for node in site.file.ancestors(site.node))
    return is_inside and statement.lineno != statement.end_lineno
