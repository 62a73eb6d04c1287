"""Which libraries a program has loaded by a given place, and whether a fix may load another there."""

import ast
import sys
from collections.abc import Iterator

from d9mlint.analysis.effects import Draw, Op
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.modules import statements
from d9mlint.analysis.names import CONFIGURES
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import Edit, Insert, names_in
from d9mlint.checks.shared.facts import Facts
from d9mlint.source.files import Site
from d9mlint.tables.index import Tables

_IMPORTS = (ast.Import, ast.ImportFrom)
_WITHOUT_NUMPY = ("torch", "launchers", "ranks", "d9m", "networkx", "polars")


def risk_of(facts: Facts, run: Run | None, edit: Edit) -> str:
    modules = {name.partition(".")[0] for name in names_in(edit)} - {"d9m", *sys.stdlib_module_names}
    if not modules or run is None or run.entry is None:
        return ""
    after = isinstance(edit, Insert) and edit.after
    before = list(statements_before(edit.site, inclusive=after))
    for module in sorted(modules - loaded_at(facts, run, edit.site, after=after)):
        for file in facts.files_with(run, CONFIGURES):
            rows = [row for row, line in enumerate(file.lines, 1) if CONFIGURES.search(line)]
            spans = [(site.node.lineno, site.node.end_lineno or 0) for site in before if site.file is file]
            if late := [row for row in rows if not any(first <= row <= last for first, last in spans)]:
                return f"`{module}` would be loaded before {file.place(late[0])} sets its environment"
        if _is_optional(facts, run, module):
            return f"the program loads `{module}` on some paths only"
    return ""


def loaded_at(facts: Facts, run: Run, site: Site, *, after: bool = False) -> set[str]:
    """A function, and any other file, is taken to run once the script's own top-level imports are done."""
    found = loaded_by(facts, list(statements_before(site, inclusive=after)))
    is_later = any(isinstance(node, ast.FunctionDef) for node in site.file.ancestors(site.node))
    if run.entry and (is_later or site.file is not run.entry.file):
        found |= facts.once(_loaded_at_top, run)
    return found


def statements_before(site: Site, *, inclusive: bool = False) -> Iterator[Site]:
    """The statements that have run by then, in the blocks around a site."""
    node: ast.AST = site.statement.node
    if inclusive:
        yield site.statement
    for parent in site.file.ancestors(node):
        for field in ("body", "orelse", "finalbody"):
            block = getattr(parent, field, None)
            if isinstance(block, list) and node in block:
                yield from map(site.at, block[: block.index(node)])
        node = parent


def loaded_by(facts: Facts, sites: list[Site]) -> set[str]:
    """The top-level modules that these statements are sure to load, also through the project's own."""
    found: set[str] = set()
    pending, seen, modules = list(sites), set(), facts.program.modules
    while pending:
        site = pending.pop()
        if not isinstance(node := site.node, _IMPORTS):
            pending += map(site.at, required(node))
            continue
        level = getattr(node, "level", 0)
        for name in [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]:
            chain = modules.resolve(site.file.path, name, level)
            if not (chain or level):
                found |= with_dependencies(facts.tables, name.partition(".")[0])
            members = (modules.child(chain[-1], alias.name) for alias in node.names) if chain else ()
            for path in filter(None, (*chain, *members)):
                file = modules.project.files.get(path) or modules.project.files.get(path / "__init__.py")
                if file and file not in seen:
                    seen.add(file)
                    pending += (Site(file, statement) for statement in file.tree.body)
    return found


def required(node: ast.AST) -> list[ast.stmt]:
    """The body of a `try` that the program does not go on without."""
    if not isinstance(node, ast.Try):
        return []
    ends = (handler.body[-1] for handler in node.handlers)
    return node.body * all(
        isinstance(end, ast.Raise) or ast.unparse(end).startswith(("sys.exit(", "exit(")) for end in ends
    )


def with_dependencies(tables: Tables, module: str) -> set[str]:
    library = None if module in sys.stdlib_module_names else tables.library_of(module)
    if library is None:
        return {module}
    found = {module, library.framework or module, *(() if library.library in _WITHOUT_NUMPY else ("numpy",))}
    return found | {"keras"} if module == "tensorflow" else found


def _loaded_at_top(facts: Facts, run: Run) -> set[str]:
    assert run.entry is not None
    return loaded_by(facts, [Site(run.entry.file, node) for node in run.entry.file.tree.body])


def _is_optional(facts: Facts, run: Run, module: str) -> bool:
    """Whether the program imports it under `try`, or only for work that a branch may skip."""
    outline = facts.program.modules.outline
    files = [f for f in facts.files_of(run) if module in loaded_by(facts, [Site(f, n) for n in outline(f).imports])]
    uses: list[Visit[Draw | Op]] = [*run.trace.of(Draw), *run.trace.of(Op)]
    sure = {visit.effect.name.partition(".")[0] for visit in uses if not visit.context.arms}
    if module == "numpy":  # It is quick to load, and there wherever the project requires anything that is built on it.
        sure |= set(facts.program.project.requirements)
    if not any(module in with_dependencies(facts.tables, name) for name in sure):
        return bool(files) and module not in facts.once(_loaded_at_top, run)
    tried = (
        Site(file, inner)
        for file in files
        for node in statements(file.tree.body)
        if isinstance(node, ast.Try)
        for inner in node.body
    )
    return module in loaded_by(facts, list(tried)) - facts.once(_loaded_at_top, run)
