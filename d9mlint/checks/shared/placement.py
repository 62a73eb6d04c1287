"""Where a fix puts a statement so that it runs once, and before certain visits."""

import ast
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from d9mlint.analysis.effects import Call, Import
from d9mlint.analysis.entries import main_guard
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.names import CONFIGURES, dotted
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import Insert
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.loaded_libraries import statements_before
from d9mlint.source.files import DEFINITIONS, Site, SourceFile

Visits = Sequence[Visit[Any]]
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# TensorFlow 1 forgets its seed, or raises, at a later change of mode or graph.
_SETS_UP = re.compile(rf"{CONFIGURES.pattern}|able_(eager_execution|v2_behavior)\(|reset_default_graph\(")
_SCOPES = (*_FUNCTIONS, ast.Lambda, ast.Module)
_IMPORTS = (ast.Import, ast.ImportFrom)


@dataclass(frozen=True)
class Place:
    """Before or after a statement."""

    site: Site
    after: bool = False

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
    """The top of the narrowest of the script, its `__main__` block and its main function that holds the visits.

    That is past the lines there which import or configure libraries, as far as they come before the first visit.
    """
    place = _start(facts, run, visits)
    return _past_loading(place, visits) if place else None


def _start(facts: Facts, run: Run, visits: Visits) -> Place | None:
    assert run.entry is not None
    file = run.entry.file
    guard = None if run.entry.function else main_guard(file)
    if not visits:
        named = (n for n in file.tree.body if isinstance(n, _FUNCTIONS) and n.name == run.entry.function)
        block = guard or next(named, None)
        return top_of(file, block.body) if block else after_imports(file, None)
    first = visits[0]
    if process := first.context.process:
        call = _frame(first, len(process.parent.stack))
        return _top_of_function(call) if call and not process.spawn.inline else None
    if first.context.stack and isinstance(first.context.stack[0], Import) and "main" not in first.context.scopes:
        return _before_import(first.context.stack[0], file, run)
    if "main" not in first.context.scopes:
        return after_imports(file, first)
    main = _main_call(facts, visits, file, is_launched=guard is None)
    if guard and not (main and len(guard.body) == 1):
        return _past_imports(top_of(file, guard.body), first)
    return _past_imports(_top_of_function(main), first) if main else None


def _past_loading(place: Place, visits: Visits) -> Place:
    site, parent = place.site, place.site.parent
    block: list[ast.stmt] = getattr(parent, "body", [])
    if (place.after and isinstance(site.node, _IMPORTS)) or site.node not in block:
        return place
    reached = {node for at in path_of(visits[0]) for node in (at.node, *at.file.ancestors(at.node))} if visits else ()
    for node in block[block.index(site.node) + place.after :]:
        is_call = any(isinstance(part, ast.Call) for part in ast.walk(node))
        is_setup = isinstance(node, _IMPORTS) or (
            not isinstance(node, DEFINITIONS) and _SETS_UP.search(site.at(node).text)
        )
        if node in reached or (not (visits or is_setup) and is_call):
            break
        if is_setup or (isinstance(node, ast.Try) and isinstance(node.body[0], _IMPORTS)):
            place = Place(site.at(node), after=True)
    return place


def path_of(visit: Visit[Any]) -> list[Site]:
    """The calls and imports on the way to a visit, and its own site."""
    return [*(frame.site for frame in visit.context.stack), visit.effect.site]


def is_readable(binding: Site, text: str, place: Place, visits: Visits) -> bool:
    """Whether a variable holds its value at a place in its file, on the way to these visits."""
    scope, here = _scope_of(binding, itself=True), _scope_of(place.site)
    if scope is here:
        return binding.node is scope or binding in statements_before(place.site, inclusive=place.after)
    around = [node for node in place.site.file.ancestors(place.site.node) if isinstance(node, _SCOPES)]
    if scope not in around or any(_variable(text) in _bound_names(node) for node in around[: around.index(scope)]):
        return False
    if binding.node is scope:
        return True
    if isinstance(scope, ast.Module) and binding.parent is not scope:
        return False  # Neither a spawned process nor an importer runs the `__main__` block.
    calls = [[s for s in path_of(v) if s.file is binding.file and _scope_of(s) is scope] for v in visits]
    return all(binding in statements_before(found[0]) if found else binding.parent is scope for found in calls)


def place_after(facts: Facts, binding: Site, visits: Visits) -> Place | None:
    """Just after a variable is bound, if that happens once, in a plain function, and before all the visits."""
    scope, around = _scope_of(binding, itself=True), list(binding.file.ancestors(binding.node))
    is_inner = any(isinstance(node, (*_SCOPES[:-1], ast.ClassDef)) for node in binding.file.ancestors(scope))
    if is_inner or isinstance(scope, ast.Lambda) or any(isinstance(node, ast.For | ast.While) for node in around):
        return None
    for visit in visits:
        frames, process = visit.context.stack, visit.context.process
        path = path_of(visit)[len(process.parent.stack) + 1 if process else 0 :]
        inside = [site for site in path if site.file is binding.file and _scope_of(site) is scope]
        if binding.node is scope:
            callees = [frame.function.node for frame in frames if isinstance(frame, Call)]
            if scope not in callees or (
                process and scope is not callees[min(len(process.parent.stack), len(callees) - 1)]
            ):
                return None
        elif not (inside and binding in statements_before(inside[0])):
            return None
    if facts.once(_callers, None)[scope] > 1:
        return None  # It would seed the other programs that call it too, halfway through.
    is_top_of_worker = bool(visits) and visits[0].context.process is not None
    if not (isinstance(scope, ast.Module) or facts.is_once(scope) or is_top_of_worker):
        return None
    if isinstance(binding.node, _FUNCTIONS):
        top = top_of(binding.file, binding.node.body)
        found = _past_imports(top, visits[0]) if visits else top
        return _past_loading(found, visits) if found else None
    return _past_loading(Place(binding, after=True), visits)


def _callers(facts: Facts, _: None) -> Counter[ast.AST]:
    """For each function, how many entry points reach it."""
    runs = (run for run in facts.runs if run.entry)
    return Counter(node for run in runs for node in {call.effect.function.node for call in run.trace.of(Call)})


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
        return after_imports(file, None)
    top = next((node for node in (frame.site.node, *file.ancestors(frame.site.node)) if node in file.tree.body), None)
    return Place(Site(file, top)) if isinstance(top, ast.stmt) else None


def after_imports(file: SourceFile, first: Visit[Any] | None) -> Place:
    """After the imports, as far as they come before the first visit."""
    sites = path_of(first) if first else []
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
    return next(node for node in nodes if isinstance(node, _SCOPES))


def _bound_names(scope: ast.AST) -> list[str]:
    names, pending = [], list(ast.iter_child_nodes(scope))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)):
            names.append(node.arg if isinstance(node, ast.arg) else node.id)
        elif not isinstance(node, (*_FUNCTIONS, ast.Lambda, ast.ClassDef)):
            pending += ast.iter_child_nodes(node)
    return names


def _variable(text: str) -> str:
    return re.split(r"[.\[]", text)[0]


def is_bound_once(binding: Site, text: str) -> bool:
    """Whether nothing but this statement, or this function's call, gives the variable a value."""
    scope, name = _scope_of(binding, itself=True), _variable(text)
    own = _bound_names(binding.node).count(name) if binding.node is not scope else 1
    return _bound_names(scope).count(name) <= own
