"""Directory order that reaches a result."""

import ast
import re
from collections.abc import Iterator

from d9mlint.analysis.names import dotted
from d9mlint.analysis.values import Disorder
from d9mlint.checks.finding import Edit, Finding, Fix, Insert, Replace, Wrap, some
from d9mlint.checks.shared.exposure import exposures, is_builtin, list_call_around, reaching
from d9mlint.checks.shared.facts import Facts

_NOTE = "Listings are now in name order: one that is sliced with no shuffle now splits by name."


def check(facts: Facts) -> Iterator[Finding]:
    for run, visit in exposures(facts, "listing"):
        disorder = visit.effect.disorder
        node = disorder.site.node
        if _finds_an_extension(node) and _takes_first(visit.effect.site.node):
            continue
        name = dotted(node.func).lstrip(".") if isinstance(node, ast.Call) else disorder.name
        is_walk = disorder.name.endswith("walk")
        yield Finding(
            disorder.site,
            f"`{name}()` lists in an order that varies between file systems{reaching(visit.effect)}",
            "Sort the folders and the files in place, in the loop" if is_walk else "Wrap the call in `sorted()`",
            some(_sort_walk(disorder) if is_walk else _sort(disorder)),
        ).concerning(run, visit)


def _finds_an_extension(node: ast.AST) -> bool:
    """As `glob(stem + ".*")` does: it looks for one file, whose name is known but for its type."""
    if not (isinstance(node, ast.Call) and node.args and dotted(node.func).rpartition(".")[2] == "glob"):
        return False
    pattern = node.args[0]
    match pattern:
        case ast.BinOp(_, ast.Add(), ast.Constant(".*")) | ast.JoinedStr(
            [*_, ast.FormattedValue(), ast.Constant(".*")]
        ):
            texts = (part.value for part in ast.walk(pattern) if isinstance(part, ast.Constant))
            return len(re.findall(r"[*?[]", "".join(map(str, texts)))) == 1
    return False


def _takes_first(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and node.slice.value == 0


def _sort(disorder: Disorder) -> Fix | None:
    site = disorder.site
    is_direct = isinstance(site.node, ast.Call) and disorder.is_written
    if not is_direct or not is_builtin("sorted", site):
        return None
    key = "key=lambda entry: entry.name" if disorder.name == "os.scandir" else ""
    edit: Edit = Wrap(site, "sorted", key)
    if isinstance(site.parent, ast.withitem):
        # The context manager stays; its variable is rebound to the sorted entries.
        statement, target = site.statement.node, site.parent.optional_vars
        if not (isinstance(statement, ast.With) and isinstance(target, ast.Name)):
            return None
        edit = Insert(site.at(statement.body[0]), (f"{target.id} = sorted({target.id}, {key})",))
    elif disorder.stepped or _is_named_iterator(disorder):
        name = dotted(site.parent.targets[0]) if isinstance(site.parent, ast.Assign) else ""
        if name and re.search(rf"with {name}\b|{name}\.close\(", site.file.text):
            return None
        edit = Replace(site, f"iter(sorted({', '.join(filter(None, (site.text, key)))}))")
    elif not key and (callee := list_call_around(site)):
        edit = Replace(callee, "sorted")
    return Fix("Sort the listing", (edit,), _NOTE)


def _is_named_iterator(disorder: Disorder) -> bool:
    """Code that keeps an iterator may take it in parts, and a list would start again each time."""
    gives_list = disorder.name.endswith(("listdir", "glob.glob", "gfile.glob"))
    return not gives_list and isinstance(disorder.site.parent, ast.Assign | ast.Return)


def _sort_walk(disorder: Disorder) -> Fix | None:
    site = disorder.site
    match site.parent:
        case ast.For(ast.Tuple([_, ast.Name(folders) as unused, ast.Name(files)]), _, body) if (
            "topdown" not in site.text
        ):
            edits: list[Edit] = []
            is_unread = len(re.findall(r"\b_\b", site.statement.text)) == 1
            if folders == "_" and is_unread and not re.search(r"\bfolders\b", site.file.text):
                folders = "folders"
                edits.append(Replace(site.at(unused), folders))
            lines = [line for line in (f"{folders}.sort()", f"{files}.sort()") if line not in site.statement.text]
            if lines and folders != files:
                return Fix("Sort the walk", (*edits, Insert(site.at(body[0]), tuple(lines))), _NOTE)
        case ast.Call(ast.Name("next"), [_]) as first if is_builtin("sorted", site):
            match site.file.parent(first):
                case ast.Subscript(_, ast.Constant(1 | 2)) as names:
                    return Fix("Sort the listing", (Wrap(site.at(names), "sorted"),), _NOTE)
        case ast.comprehension(ast.Tuple([_, _, _])) if is_builtin("sorted", site):
            walk = f"sorted((root, sorted(dirs), sorted(files)) for root, dirs, files in {site.text})"
            return Fix("Sort the walk", (Replace(site, walk),), _NOTE)
    return None
