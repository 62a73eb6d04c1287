"""Which code that no entry point reaches is worth reading: a search of its text, far cheaper than interpreting it.

The search looks for calls that could be reported, so it misses an order that passes through functions with none.
"""

from __future__ import annotations

import ast
import re
import string
from collections.abc import Iterable
from typing import TYPE_CHECKING

from d9mlint.analysis.modules import Modules, is_test, span_of
from d9mlint.source.files import SourceFile
from d9mlint.source.search import unwatched

if TYPE_CHECKING:  # A cached run has no need of the tables.
    from d9mlint.analysis.values import FunctionNode
    from d9mlint.tables.index import Tables
    from d9mlint.tables.schema import Row

_MODELLED = ("set", "frozenset", "hash", "walk", "as_completed", "Thread", "Process", "Pool", "ThreadPool", "Parallel")
_WORKERS = ("ThreadPoolExecutor", "ProcessPoolExecutor", "DataLoader", "spawn")
_TOO_COMMON = ("map", "take", "put", "reset", "compile", "grad")
_WORDS_ONLY = bytes(byte if chr(byte) in f"{string.ascii_letters}{string.digits}_(" else 32 for byte in range(256))
_OTHER_LEADS = re.compile(r"""\{(?:[^{}:]*? for |\s*["'][^"'\n]*["'],)|\.seed = |["']cuda""")


def lead_names(tables: Tables, modules: Modules) -> set[str]:
    """The last parts of the names whose calls could be reported, in the libraries that the project imports."""
    files = (file for file in modules.project.files.values() if not is_test(file))
    imports = {name for file in files for node in modules.outline(file).imports for name in _top_modules(node)}
    used = tables.used_by(imports)
    rows = (row for library in used for row in tables.entries(library).rows if _can_report(row))
    names = {name.rpartition(".")[2] for row in rows for name in (n.removesuffix(".__call__") for n in row.names)}
    others = (library for library in tables.libraries.values() if library not in used)
    names.update(name[2:] for library in others for name in library.foreign if name.startswith("?."))
    return {name for name in (*names, *_MODELLED, *_WORKERS) if name not in _TOO_COMMON}


class Leads:
    def __init__(self, modules: Modules, names: Iterable[str]) -> None:
        self.names = set(names)
        self._modules = modules
        self._by_file: dict[SourceFile, set[str] | None] = {}
        self._by_node: dict[ast.AST, bool] = {}
        self._by_rows: dict[tuple[SourceFile, int, int], bool] = {}

    def in_file(self, file: SourceFile) -> bool:
        return self._calls_in(file) is not None

    def in_code(self, file: SourceFile, node: FunctionNode) -> bool:
        if node not in self._by_node:
            first = node.lineno
            if not isinstance(node, ast.Lambda):  # The outline knows it without a look at the body.
                first = (self._modules.outline(file).functions.get(first) or span_of(node)).code_row
            self._by_node[node] = self.in_rows(file, first, node.end_lineno or first)
        return self._by_node[node]

    def in_rows(self, file: SourceFile, first: int, last: int) -> bool:
        key = (file, first, last)
        if key not in self._by_rows:
            calls = self._calls_in(file)
            text = "" if calls is None else "".join(unwatched(file).lines[first - 1 : last])
            self._by_rows[key] = bool((calls and not calls.isdisjoint(_called(text))) or _OTHER_LEADS.search(text))
        return self._by_rows[key]

    def _calls_in(self, file: SourceFile) -> set[str] | None:
        """The calls of interest that a file makes, or None if it has no lead at all."""
        if file not in self._by_file:
            aliases = (alias for node in self._modules.outline(file).imports for alias in node.names if alias.asname)
            text = unwatched(file).text
            calls = self.names.intersection(_called(text))
            calls.update(alias.asname or "" for alias in aliases if alias.name in self.names)
            self._by_file[file] = calls if calls or _OTHER_LEADS.search(text) else None
        return self._by_file[file]


def _top_modules(node: ast.Import | ast.ImportFrom) -> list[str]:
    names = [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
    return [name.partition(".")[0] for name in names]


def _called(text: str) -> set[str]:
    """The words that stand right before an opening parenthesis."""
    pieces = text.encode(errors="replace").translate(_WORDS_ONLY).split(b"(")[:-1]
    return {word.decode() for word in {piece.rpartition(b" ")[2] for piece in pieces}}


def _can_report(row: Row) -> bool:
    """Whether a call can lead to a finding, or bear on one, where the caller is not known."""
    is_about_seeds = row.generator or row.seeds or row.workers or row.scope == "xla"
    is_about_kernels = (row.op and row.strict != "mends") or "gpu" in row.marks or "gradient" in row.marks
    return bool(is_about_seeds or is_about_kernels or row.unordered or row.reorders)
