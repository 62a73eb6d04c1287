"""Which libraries a program has loaded by a given place, and whether a fix may load another there."""

import ast
import sys
from collections.abc import Iterator

from d9mlint.analysis.effects import Draw, Op
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.names import CONFIGURES
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import Edit, Insert, names_in
from d9mlint.checks.shared.facts import Facts
from d9mlint.source.files import Site, SourceFile

_IMPORTS = (ast.Import, ast.ImportFrom)
_WITHOUT_NUMPY = ("torch", "launchers", "ranks", "d9m")


def risk_of(facts: Facts, run: Run | None, edit: Edit) -> str:
    modules = {name.partition(".")[0] for name in names_in(edit)} - {"d9m", *sys.stdlib_module_names}
    if not modules or run is None or run.entry is None:
        return ""
    before = list(statements_before(edit.site, inclusive=isinstance(edit, Insert) and edit.after))
    files = facts.files_of(run)
    for module in sorted(modules - loaded_by(facts, before) - _surely_loaded(facts, run, edit.site.file)):
        for file in (file for file in facts.program.modules.matching(CONFIGURES) if file in files):
            rows = [row for row, line in enumerate(file.lines, 1) if CONFIGURES.search(line)]
            spans = [(site.node.lineno, site.node.end_lineno or 0) for site in before if site.file is file]
            if late := [row for row in rows if not any(first <= row <= last for first, last in spans)]:
                return f"`{module}` would be loaded before {file.place(late[0])} sets its environment"
        if _is_optional(facts, run, module):
            return f"the program loads `{module}` on some paths only"
    return ""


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


def loaded_by(facts: Facts, statements: list[Site]) -> set[str]:
    """The top-level modules that these statements are sure to load, also through the project's own."""
    found: set[str] = set()
    pending, seen, modules = list(statements), set(), facts.program.modules
    while pending:
        site = pending.pop()
        if not isinstance(node := site.node, _IMPORTS):
            continue
        level = getattr(node, "level", 0)
        for name in [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]:
            chain = modules.resolve(site.file.path, name, level)
            if not (chain or level):
                found |= with_dependencies(facts, name.partition(".")[0])
            members = (modules.child(chain[-1], alias.name) for alias in node.names) if chain else ()
            for path in filter(None, (*chain, *members)):
                file = modules.project.files.get(path) or modules.project.files.get(path / "__init__.py")
                if file and file not in seen:
                    seen.add(file)
                    pending += (Site(file, n) for n in modules.outline(file).imports if n.col_offset == 0)
    return found


def with_dependencies(facts: Facts, module: str) -> set[str]:
    library = None if module in sys.stdlib_module_names else facts.tables.library_of(module)
    if library is None:
        return {module}
    found = {module, library.framework or module, *(() if library.library in _WITHOUT_NUMPY else ("numpy",))}
    return found | {"keras"} if module == "tensorflow" else found


def _surely_loaded(facts: Facts, run: Run, edited: SourceFile) -> set[str]:
    """What is loaded before any code of another file runs: the script's leading imports."""
    assert run.entry is not None
    file = run.entry.file
    return set() if file is edited else loaded_by(facts, [Site(file, node) for node in file.tree.body])


def _is_optional(facts: Facts, run: Run, module: str) -> bool:
    """Whether the program imports it under `try`, or only for work that a branch may skip."""
    imports = [
        Site(file, node)
        for file in facts.files_of(run)
        for node in facts.program.modules.outline(file).imports
        if module in loaded_by(facts, [Site(file, node)])
    ]
    if any(site.node.col_offset == 0 and run.entry and site.file is run.entry.file for site in imports):
        return False
    uses: list[Visit[Draw | Op]] = [*run.trace.of(Draw), *run.trace.of(Op)]
    sure = (visit.effect.name.partition(".")[0] for visit in uses if not visit.context.arms)
    if not any(module in with_dependencies(facts, name) for name in set(sure)):
        return bool(imports)
    return any(isinstance(around, ast.Try) for site in imports for around in _around(site))


def _around(site: Site) -> Iterator[ast.AST]:
    """An outline's nodes may come from another parse, so they are found by their rows."""
    return (
        n for n in site.file.nodes if isinstance(n, ast.stmt) and n.lineno < site.node.lineno <= (n.end_lineno or 0)
    )
