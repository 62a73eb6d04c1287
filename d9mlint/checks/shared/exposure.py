"""What the rules about order share."""

import ast
import re
from collections.abc import Iterator

from d9mlint.analysis.effects import Exposed
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.names import LOGGING, dotted
from d9mlint.analysis.program import Run
from d9mlint.checks.shared.facts import Facts
from d9mlint.source.files import Site


def exposures(facts: Facts, kind: str) -> Iterator[tuple[Run, Visit[Exposed]]]:
    for run in facts.runs:
        for visit in run.trace.of(Exposed):
            disorder = visit.effect.disorder
            if (
                disorder.kind == kind
                and "assert" not in visit.context.scopes
                and not disorder.settled
                and not _is_harmless(visit.effect.site)
            ):
                yield run, visit


def _is_harmless(site: Site) -> bool:
    """The order goes into a message, or the code has made sure that there is only one item."""
    if isinstance(site.node, ast.Subscript) and "." in (subject := dotted(site.node.value)):
        if re.search(rf"len\({re.escape(subject)}\) *(==|!=|>) *1\b", site.file.text):
            return True
    for node in (site.node, *site.file.ancestors(site.node)):
        name = dotted(node.func) if isinstance(node, ast.Call) else ""
        is_message = LOGGING.search(name) or name.endswith(("message", "echo", "warn", "warning"))
        if is_message or isinstance(node, ast.Raise | ast.Assert):
            return True
        if isinstance(node, ast.stmt):
            break
    return False


def fixes_hash_seed(run: Run) -> bool:
    """The program starts itself again with `PYTHONHASHSEED` set."""
    return bool(run.entry and run.trace.marks("restarts") and "PYTHONHASHSEED" in run.entry.file.text)


def reaching(exposed: Exposed) -> str:
    """Where the order comes to matter, if that is not where it arises."""
    origin = exposed.disorder.site
    return "" if exposed.site.place == origin.place else f", and {exposed.site.place} depends on that order"


def is_builtin(name: str, site: Site) -> bool:
    """Whether nothing in the file binds a built-in's name."""
    return not any(
        (isinstance(node, ast.Name) and node.id == name and not isinstance(node.ctx, ast.Load))
        or (isinstance(node, ast.arg) and node.arg == name)
        or (isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name)
        or (isinstance(node, ast.alias) and (node.asname or node.name) == name)
        for node in site.file.nodes
    )


def list_call_around(site: Site) -> Site | None:
    """The name `list` in `list(expression)`, which a fix can turn into `sorted`."""
    match site.parent:
        case ast.Call(ast.Name("list") as name, [argument], []) if argument is site.node:
            return site.at(name)
    return None
