"""The order of a set, or `hash()` of text, reaching a result."""

import ast
from collections.abc import Iterator

from d9mlint.analysis.effects import Call, Exposed, Hashed, Mendable, Seed
from d9mlint.analysis.flow import entropy_in
from d9mlint.analysis.interpreter import order_effects
from d9mlint.analysis.names import dotted
from d9mlint.analysis.program import Run
from d9mlint.analysis.values import Disorder, Items, Value, kind_of, spread
from d9mlint.checks.finding import Edit, Finding, Fix, Replace, Wrap, some
from d9mlint.checks.shared.exposure import exposures, fixes_hash_seed, is_builtin, list_call_around, reaching
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.hashes import stable_hash
from d9mlint.checks.shared.kernels import mend, settings_of
from d9mlint.checks.shared.phrases import called
from d9mlint.checks.shared.relevance import is_incidental

_BASES = {
    "text": "of strings changes order between runs, as Python salts their hashes",
    "enum": "of objects that hash by text changes order between runs",
    "unknown": "changes order between runs if its items are strings",
    "address": "of objects that hash by address changes order between runs",
}


def check(facts: Facts) -> Iterator[Finding]:
    # Items that are not known may be numbers, whose order repeats. Those that get numbered seldom are.
    found = [(r, v) for r, v in exposures(facts, "set") if v.effect.disorder.name != "unknown" or _numbers(v.effect)]
    numberings = {(r, v.context.stack, v.effect.disorder.site) for r, v in found if v.effect.disorder.name == "unknown"}
    for run, visit in found:
        disorder = visit.effect.disorder
        if disorder.name == "address" or not fixes_hash_seed(run):
            # Two sets of the same labels are numbered alike within a run, and two dicts need not be.
            is_alone = len(numberings) == 1 and run.entry is not None and not visit.context.loops
            advice, fix = _remedy(disorder, is_alone)
            yield Finding(
                disorder.site,
                f"This set {_BASES[disorder.name]}{reaching(visit.effect)}",
                advice + (_too_late(run) if disorder.name != "address" else ""),
                some(fix),
            ).concerning(run, visit)
    for run, visit in exposures(facts, "rows"):
        disorder = visit.effect.disorder
        row = next(row for row in facts.tables.rows(disorder.name) if row.unordered)
        call = Mendable(disorder.site, disorder.name, row, disorder.is_written, {})
        message = f"{called(call)} gives its rows in another order in each run{reaching(visit.effect)}"
        finding = Finding(disorder.site, message, f"Pass {settings_of(call)}, or sort the rows", some(mend(call)))
        yield finding.concerning(run, visit)
    for run in facts.runs:
        yield from () if fixes_hash_seed(run) else _hashes(run)


def _numbers(exposed: Exposed) -> bool:
    """Whether each item is given its position as an id."""
    site = exposed.site
    match site.node:
        case ast.Call(ast.Attribute(_, "index")):
            return not isinstance(getattr(site.parent, "op", None), ast.Mod)  # That picks a colour or a marker.
        case ast.Subscript() if isinstance(site.parent, ast.DictComp):
            return True
        case ast.Call(callee) if dotted(callee).endswith("ClassLabel"):
            return True
        case ast.Call(ast.Name("zip"), arguments):
            ranges = (argument.func for argument in arguments if isinstance(argument, ast.Call))
            return any(dotted(callee).endswith(("range", "count")) for callee in ranges)
        case ast.Call(ast.Name("enumerate")) if isinstance(site.parent, ast.For):
            counter = next(iter(getattr(site.parent.target, "elts", ())), site.parent.target)
            return any(_stores(node, dotted(counter)) for node in ast.walk(site.parent))
        case ast.Call(ast.Name("enumerate")):
            return True
        case ast.For() as loop:
            counters = {dotted(node.target) for node in ast.walk(loop) if isinstance(node, ast.AugAssign)} - {""}
            return any(order_effects.gives_next_number(node, counters) for node in ast.walk(loop))
    return False


def _stores(node: ast.AST, counter: str) -> bool:
    match node:
        case ast.Assign([ast.Subscript(_, key)], value):
            return counter in (dotted(key), dotted(value.left if isinstance(value, ast.BinOp) else value))
    return False


def _remedy(disorder: Disorder, is_alone: bool) -> tuple[str, Fix | None]:
    keep_order = "Use `dict.fromkeys` in place of `set`"
    if disorder.name in ("address", "enum"):
        return keep_order, _keep_order(disorder)
    if disorder.item and _is_sortable(disorder.item):
        return "Iterate over `sorted()` of it", _sort(disorder) or _keep_order(disorder)
    if disorder.name == "unknown" and is_alone and (fix := _keep_order(disorder)):
        return keep_order, fix
    return "Iterate over `sorted(items, key=str)`, which takes missing values too", _sort(disorder, "key=str")


def _hashes(run: Run) -> Iterator[Finding]:
    sources = (seed.effect.source for seed in run.trace.of(Seed))
    seeds = {entropy.site for source in sources if source and (entropy := entropy_in(source))}
    for visit in run.trace.of(Hashed):
        site = visit.effect.site
        callers = [frame.site for frame in visit.context.stack if isinstance(frame, Call)]
        if site in seeds or is_incidental(site, callers, is_hash=True):
            continue
        stable = stable_hash(site, is_text=True) if visit.effect.textual else None
        fixes = [Fix("Use a checksum, which is not salted", (Replace(site, stable),))] if stable else []
        message = "`hash()` of text differs between runs, as Python salts it"
        yield Finding(site, message, "Use a digest from `hashlib`" + _too_late(run), fixes).concerning(run, visit)


def _too_late(run: Run) -> str:
    marks = run.trace.marks("hash-seed")
    place = marks[0].effect.site.place if marks else ""
    return f". Setting `PYTHONHASHSEED` at {place} does not help: Python reads it only as it starts" if marks else ""


def _is_sortable(value: Value, depth: int = 0) -> bool:
    if kind_of(value) == "tuple" and depth < 3:
        rows = [option.exact if type(option) is Items else None for option in spread(value)]
        known = [row for row in rows if row]
        same_shape = len({tuple(map(kind_of, row)) for row in known}) == 1
        return len(known) == len(rows) and same_shape and all(_is_sortable(item, depth + 1) for item in known[0])
    return kind_of(value) in ("str", "bytes", "path", "int", "float")


def _sort(disorder: Disorder, key: str = "") -> Fix | None:
    site = disorder.site
    if not (disorder.is_written and is_builtin("sorted", site)) or (key and not is_builtin("str", site)):
        return None
    name = list_call_around(site)
    edit: Edit = Wrap(site, "sorted", key)
    if name and isinstance(site.parent, ast.Call):
        edit = Replace(site.at(site.parent), f"sorted({site.text}, {key})") if key else Replace(name, "sorted")
    return Fix("Sort the set", (edit,), "Sets are now walked in sorted order, so ids made from one change once.")


def _keep_order(disorder: Disorder) -> Fix | None:
    """A dict has the same keys, in the order that they came."""
    source = disorder.source
    if source is None or source.needs_set or source.site is None or not is_builtin("dict", source.site):
        return None
    site = source.site
    match site.node:
        case ast.Call(ast.Name("set" | "frozenset") as name, [_]):
            edit = Replace(site.at(name), "dict.fromkeys")
        case ast.SetComp():
            edit = Replace(site, f"dict.fromkeys({site.text[1:-1]})")
        case ast.Set():
            edit = Replace(site, f"dict.fromkeys([{site.text[1:-1]}])")
        case _:
            return None
    return Fix("Keep the items in the order that they came", (edit,))
