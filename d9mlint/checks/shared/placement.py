"""Where a fix puts a statement so that it runs once, and before certain visits."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from d9mlint.analysis.effects import Call, Import, SeedVariable
from d9mlint.analysis.entries import main_guard
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.names import dotted
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import Insert
from d9mlint.checks.shared.facts import Facts
from d9mlint.source.files import Site, SourceFile

Visits = Sequence[Visit[Any]]
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Place:
    """Before or after a statement. `variable` is the author's seed, where it can be read there."""

    site: Site
    after: bool = False
    variable: SeedVariable | None = None

    def insert(self, *lines: str) -> Insert:
        return Insert(self.site, lines, self.after)


def precedes(earlier: Visit[Any], visits: Visits) -> bool:
    """Whether one visit is sure to come before all the others, in their process."""
    context = earlier.context
    return all(
        earlier.index < visit.index and visit.context.implies(context) and visit.context.process is context.process
        for visit in visits
    )


def runs_at_most_once(site: Site) -> bool:
    """Whether code is at a module's top level, outside any loop."""
    repeating = (*_FUNCTIONS, ast.Lambda, ast.For, ast.While, ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)
    return not any(isinstance(node, repeating) for node in site.file.ancestors(site.node))


def top_of(file: SourceFile, body: list[ast.stmt]) -> Place:
    """The start of a block, past its docstring, imports and declarations."""
    leading = (ast.Import, ast.ImportFrom, ast.Global, ast.Nonlocal)
    for node in body:
        if not (isinstance(node, leading) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))):
            return Place(Site(file, node))
    return Place(Site(file, body[-1]), after=True)


def start_of_program(facts: Facts, run: Run, visits: Visits) -> Place | None:
    """The top of the narrowest of the script, its `__main__` block and its main function that holds the visits."""
    assert run.entry is not None
    file, first = run.entry.file, visits[0]
    if process := first.context.process:
        call = _frame(first, len(process.parent.stack))
        return _top_of_function(call) if call and not process.spawn.inline else None
    if first.context.stack and isinstance(first.context.stack[0], Import):
        return _before_import(first.context.stack[0], file, run)
    if "main" not in first.context.scopes:
        return _in_module(file, first)
    guard = None if run.entry.function else main_guard(file)
    main = _main_call(facts, visits, file, is_launched=guard is None)
    if guard and not (main and len(guard.body) == 1):
        return _past_imports(top_of(file, guard.body), first)
    return _past_imports(_top_of_function(main), first) if main else None


def with_variable(facts: Facts, run: Run, visits: Visits, place: Place) -> Place:
    """Move a place down to where the author's own seed is known, if that is still early enough."""
    first = visits[0]
    for visit in reversed(run.trace.of(SeedVariable)):
        variable, stack = visit.effect, visit.context.stack
        site = variable.site
        if site.file is not place.site.file or visit.context.loops or not _is_bound_once(variable):
            continue
        scope, here = _scope_of(site, itself=True), _scope_of(place.site)
        if isinstance(scope, ast.Module) and site.parent is scope and visit.index < first.index:
            is_shadowed = here is not scope and variable.text.partition(".")[0] in _bound_names(here)
            if not is_shadowed and (here is not scope or site.node.lineno < place.site.node.lineno):
                return Place(place.site, place.after, variable)
        shares_frame = all(other.context.stack[: len(stack)] == stack for other in visits)
        runs_once = isinstance(scope, ast.Module) or scope is here or facts.is_once(scope)
        if precedes(visit, visits) and shares_frame and runs_once and not _is_in_inner_function(visit):
            if isinstance(site.node, _FUNCTIONS):
                top = _past_imports(top_of(site.file, site.node.body), first)
                return Place(top.site, top.after, variable) if top else place
            if not isinstance(site.node, ast.Lambda) and (scope is here or not isinstance(scope, ast.Module)):
                return Place(site, True, variable)
    return place


def _is_in_inner_function(visit: Visit[Any]) -> bool:
    """A method or a nested function is no place to seed a program."""
    frames = [frame for frame in visit.context.stack if isinstance(frame, Call)]
    return (bool(frames) and frames[-1].function.scope.parent is not None) or any(f.function.owner for f in frames)


def _frame(visit: Visit[Any], depth: int) -> Call | None:
    frames = visit.context.stack[depth:]
    return frames[0] if frames and isinstance(frames[0], Call) else None


def _main_call(facts: Facts, visits: Visits, file: SourceFile, *, is_launched: bool) -> Call | None:
    """The first plain function that all the visits are inside. Decorators' wrappers are passed over."""
    for depth, frame in enumerate(visits[0].context.stack):
        if not isinstance(frame, Call) or not facts.is_once(frame.function.node):
            return None
        if not all(visit.context.stack[depth : depth + 1] == (frame,) for visit in visits):
            return None
        function = frame.function
        if function.scope.parent is None and isinstance(function.node, _FUNCTIONS):
            return frame if is_launched or (function.scope.file is file and function.owner is None) else None
    return None


def _top_of_function(call: Call) -> Place | None:
    node = call.function.node
    return top_of(call.function.scope.file, node.body) if isinstance(node, _FUNCTIONS) else None


def _past_imports(place: Place | None, first: Visit[Any]) -> Place | None:
    """Step back before a leading import, if the first visit is inside it."""
    for frame in first.context.stack:
        if place and isinstance(frame, Import) and frame.site.parent is place.site.parent:
            return Place(frame.site) if frame.site.node.lineno <= place.site.node.lineno else place
    return place


def _before_import(frame: Import, file: SourceFile, run: Run) -> Place | None:
    if run.entry and run.entry.function:  # The launcher imports the module itself.
        return _in_module(file, None)
    top = next((node for node in (frame.site.node, *file.ancestors(frame.site.node)) if node in file.tree.body), None)
    return Place(Site(file, top)) if isinstance(top, ast.stmt) else None


def _in_module(file: SourceFile, first: Visit[Any] | None) -> Place:
    """After the imports, as far as they come before the first visit."""
    sites = [*(frame.site for frame in first.context.stack), first.effect.site] if first else []
    rows = [s.statement.node.lineno for s in sites if s.file is file and isinstance(_scope_of(s), ast.Module)]
    body = file.tree.body
    start = top_of(file, body)
    limit = min(rows, default=start.site.node.lineno)
    imports = [n for n in body if isinstance(n, ast.Import | ast.ImportFrom) and n.lineno < limit]
    following = body[body.index(imports[-1]) + 1 :] if imports else body
    # Constants and settings may come first, as an author would have it.
    for node in following:
        if (node.end_lineno or 0) >= limit or not _is_setting(node):
            return (
                Place(Site(file, node)) if node is following[0] else Place(Site(file, body[body.index(node) - 1]), True)
            )
    return start


def _is_setting(node: ast.stmt) -> bool:
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    is_assignment = isinstance(node, ast.Assign) and dotted(node.targets[0]).isupper()
    return is_assignment and not any(isinstance(part, ast.Call) for part in ast.walk(node))


def _scope_of(site: Site, *, itself: bool = False) -> ast.AST:
    nodes = (*([site.node] if itself else []), *site.file.ancestors(site.node))
    return next(node for node in nodes if isinstance(node, (*_FUNCTIONS, ast.Lambda, ast.Module)))


def _bound_names(scope: ast.AST) -> list[str]:
    names, pending = [], list(ast.iter_child_nodes(scope))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)):
            names.append(node.arg if isinstance(node, ast.arg) else node.id)
        elif not isinstance(node, (*_FUNCTIONS, ast.Lambda, ast.ClassDef)):
            pending += ast.iter_child_nodes(node)
    return names


def _is_bound_once(variable: SeedVariable) -> bool:
    return _bound_names(_scope_of(variable.site, itself=True)).count(variable.text.partition(".")[0]) == 1
