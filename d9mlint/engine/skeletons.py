"""A file's tree without the bodies of its functions, and those one at a time.

Most bodies are never read, and they are most of the time that parsing takes and of the memory that trees do. An
outline says where they are, and takes a full parse to make. As plain data, it can come from a worker or the cache.
"""

import ast
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from d9mlint.analysis.modules import Definition, Outline, Span, statements
from d9mlint.source.files import SourceFile
from d9mlint.source.parsing import Unparsable, parse

Survey = list[Any]


def survey_of(outline: Outline) -> Survey:
    imports = [
        [getattr(node, "module", None), getattr(node, "level", None), *([a.name, a.asname] for a in node.names)]
        for node in outline.imports
    ]
    return [imports, sorted(outline.changing), sorted(outline.seeders), [*outline.functions.values()], outline.blocks]


def outline_from(survey: Survey) -> Outline:
    imports, changing, seeders, functions, blocks = survey
    nodes = [_import(*entry) for entry in imports]
    return Outline(nodes, set(changing), set(seeders), {span[0]: Span(*span) for span in functions}, blocks)


def _import(module: str | None, level: int | None, *names: list[Any]) -> ast.Import | ast.ImportFrom:
    aliases = [ast.alias(*name) for name in names]
    return ast.Import(aliases) if level is None else ast.ImportFrom(module, aliases, level)


def outermost_functions(body: list[ast.stmt]) -> Iterator[Definition]:
    for node in statements(body, into_functions=False):
        if type(node) is ast.FunctionDef or type(node) is ast.AsyncFunctionDef:
            yield node
        elif type(node) is ast.ClassDef:
            yield from outermost_functions(node.body)


def is_long(span: Span) -> bool:
    """A body of one row stays in the skeleton."""
    return span.end_row > span.body_row


def before_body(line: str, span: Span) -> str:
    return line.encode()[: span.body_column].decode(errors="ignore")


def skeleton(file: SourceFile, outline: Outline) -> ast.Module:
    """Each long body is an empty tuple that starts and ends where it did, so that all other nodes keep their places."""
    lines = file.lines.copy()
    for span in filter(is_long, reversed(outline.functions.values())):
        gap = "\n" * (span.end_row - span.body_row) + " " * (span.end_column - 1)
        lines[span.body_row - 1 : span.end_row] = [f"{before_body(lines[span.body_row - 1], span)}({gap})\n"]
    with suppress(Unparsable):
        return parse("".join(lines))
    return parse(file.text)


def body_of(file: SourceFile, span: Span) -> list[ast.stmt]:
    """The function is parsed alone, on its own rows. Where a backslash ties it to another row, the file is."""
    is_indented = file.lines[span.row - 1].rpartition("\f")[2][0] in " \t"
    above = "\n" * (span.row - 1 - is_indented) + "if 1:\n" * is_indented
    with suppress(Unparsable):
        return next(outermost_functions(parse(above + "".join(file.lines[span.row - 1 : span.end_row])).body)).body
    return next(node for node in outermost_functions(parse(file.text).body) if node.lineno == span.row).body
