"""A Python file as text and as a tree."""

import ast
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from d9mlint.source.errors import InputError
from d9mlint.source.parser import Unparsable, parse
from d9mlint.source.splice import Splice, apply, merged

# Unlike str.splitlines, Python's tokenizer does not end a line at a form feed.
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_CODING = re.compile(r"(?:[ \t\f]*(?:#[^\r\n]*)?(?:\r\n?|\n))??[ \t\f]*#[^\r\n]*?coding[:=][ \t]*([-\w.]+)")
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

Located = ast.expr | ast.stmt


class Line(NamedTuple):
    """In a notebook, rows count from the top of their cell."""

    cell: int | None
    row: int
    text: str


class SourceFile:
    """`content` is the decoded file, and `text` the Python in it. They differ only in a notebook."""

    def __init__(self, path: Path, content: str, encoding: str = "utf-8") -> None:
        self.path = path
        self.content = content
        self.encoding = encoding
        self.text = self._code()
        self._parents: dict[ast.AST, ast.AST] = {}

    def __getstate__(self) -> dict[str, object]:
        """A copy, for this process or another, starts unparsed."""
        return {name: value for name, value in vars(self).items() if name not in ("tree", "nodes")} | {"_parents": {}}

    @cached_property
    def tree(self) -> ast.Module:
        """Raises `InputError` if the text does not parse."""
        return self._parse()

    @cached_property
    def lines(self) -> list[str]:
        return split_lines(self.text)

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *accumulate(map(len, self.lines))]

    @cached_property
    def newline(self) -> str:
        return first_line_end(self.text)

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.tree))

    def nodes_near(self, *words: str) -> Iterator[ast.AST]:
        """Like `nodes`, but it passes over each statement whose rows hold none of the words. That is far cheaper."""
        rows = sorted(row for word in words for row, line in enumerate(self.lines, 1) if word in line)
        pending: list[ast.AST] = [self.tree]
        while pending:
            node = pending.pop()
            if isinstance(node, ast.stmt):
                index = bisect_left(rows, first_row(node))
                if index == len(rows) or rows[index] > (node.end_lineno or 0):
                    continue
            yield node
            pending += ast.iter_child_nodes(node)

    def parent(self, node: ast.AST) -> ast.AST | None:
        if node not in self._parents and node is not self.tree:
            if row := getattr(node, "lineno", None):
                self._index_statement(row)
            if node not in self._parents:
                self._index(row)
        return self._parents.get(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while (parent := self.parent(node)) is not None:
            yield parent
            node = parent

    def _index_statement(self, row: int) -> None:
        """Record the parents of the nodes in the statements on a row, and in those around them."""
        pending: list[ast.AST] = [self.tree]
        while pending:
            node = pending.pop()
            for field in node._fields:
                value = getattr(node, field, None)
                children: Sequence[Any] = value if isinstance(value, list) else (value,)
                if children and isinstance(children[0], ast.stmt):
                    start = bisect_left(children, row, key=lambda statement: statement.end_lineno or 0)
                    children = children[start : bisect_right(children, row, start, key=first_row)]
                for child in children:
                    if isinstance(child, ast.AST):
                        self._parents[child] = node
                        pending.append(child)

    def _index(self, row: int | None) -> None:
        """Record the parents of the nodes around a row. Definitions elsewhere in the file are passed over."""
        pending: list[ast.AST] = [self.tree]
        while pending:
            node = pending.pop()
            for child in ast.iter_child_nodes(node):
                self._parents[child] = node
                if row is None or not isinstance(child, DEFINITIONS) or _holds(child, row):
                    pending.append(child)

    def column(self, row: int, byte_offset: int) -> int:
        """`ast` counts UTF-8 bytes; everything else here counts characters."""
        line = self.lines[row - 1] if row <= len(self.lines) else ""
        return byte_offset if line.isascii() else len(line.encode()[:byte_offset].decode(errors="ignore"))

    def span(self, node: Located) -> tuple[int, int]:
        last = node.end_lineno or node.lineno
        return (
            self.line_starts[node.lineno - 1] + self.column(node.lineno, node.col_offset),
            self.line_starts[last - 1] + self.column(last, node.end_col_offset or 0),
        )

    def segment(self, node: Located) -> str:
        start, end = self.span(node)
        return self.text[start:end]

    def line(self, row: int) -> Line:
        """A row of `text` as its author knows it."""
        return Line(None, row, self.lines[row - 1].rstrip("\r\n") if row <= len(self.lines) else "")

    def is_verbatim(self, row: int) -> bool:
        """False for a notebook's row that masks a magic, or that parts two cells."""
        return self.line(row).text == self.lines[row - 1].rstrip("\r\n")

    def unread_code(self) -> str:
        """What may use the file's names, yet is not in `text`: a notebook's magics and broken cells."""
        return ""

    def partial_error(self) -> InputError | None:
        """Why a part of the file is left out of `text`, if that is the author's to mend."""
        return None

    def place(self, row: int) -> str:
        cell, row, _ = self.line(row)
        return f"{display(self.path)}:{row}" if cell is None else f"{display(self.path)}:cell {cell}:{row}"

    def stored_offset(self, offset: int) -> int:
        """Where an offset in `text` lies in `content`."""
        return offset

    def stored_splices(self, splices: Iterable[Splice]) -> list[Splice]:
        """The changes to `content` that make these changes to `text`."""
        return list(merged(splices))

    def edited(self, splices: Iterable[Splice]) -> "SourceFile":
        file = type(self)(self.path, apply(self.content, self.stored_splices(splices)), self.encoding)
        file.tree = file._parse()  # An edit that breaks the file must fail here.
        if file.coding_line()[1] != self.coding_line()[1]:  # The parser is given text, and does not look at it.
            raise InputError(f"{display(self.path)}: a fix would change the file's encoding")
        return file

    def coding_line(self) -> tuple[int, str]:
        """The row of the comment that declares the encoding, and the name in it. Without one, the row is 0."""
        found = _CODING.match(self.content)
        return (len(split_lines(found[0])), found[1]) if found else (0, "")

    def _code(self) -> str:
        return self.content

    def _parse(self) -> ast.Module:
        try:
            return parse(self.text)
        except Unparsable as error:
            place = f"{self.place(error.row)}:{error.column}" if error.row else display(self.path)
            raise InputError(f"{place}: {error.cause}") from None


class Site(NamedTuple):
    """A node and the file that it is in."""

    file: SourceFile
    node: Located

    @property
    def text(self) -> str:
        return self.file.segment(self.node)

    @property
    def place(self) -> str:
        return self.file.place(self.node.lineno)

    @property
    def parent(self) -> ast.AST | None:
        return self.file.parent(self.node)

    @property
    def statement(self) -> "Site":
        nodes = (self.node, *self.file.ancestors(self.node))
        return self.at(next(node for node in nodes if isinstance(node, ast.stmt)))

    def at(self, node: Located) -> "Site":
        return Site(self.file, node)


def first_row(statement: Located) -> int:
    decorators = getattr(statement, "decorator_list", None)
    return (decorators[0] if decorators else statement).lineno


def _holds(definition: ast.stmt, row: int) -> bool:
    return first_row(definition) <= row <= (definition.end_lineno or row)


def split_lines(text: str) -> list[str]:
    lines = text.splitlines(keepends=True)
    is_plain = "\r" not in text and len(lines) == text.count("\n") + (not text.endswith("\n"))
    return lines if is_plain else _LINE.findall(text)


def working_directory() -> Path:
    """Resolved, as the paths of files are. On Windows it may come with a link, a mapped drive or a short name in it."""
    return _resolved(os.getcwd())


@cache
def _resolved(folder: str) -> Path:
    return Path(os.path.realpath(folder))


def display(path: Path) -> str:
    """The path as the user would type it. GitHub Actions takes a line that starts with `::` for a command."""
    try:
        name = str(path.relative_to(working_directory()))
    except ValueError:
        return str(path)
    return os.path.join(os.curdir, name) if name.lstrip().startswith("::") else name


def first_line_end(text: str) -> str:
    found = re.search(r"\r\n|\r|\n", text)
    return found.group() if found else "\n"
