"""The order of a set, or `hash()` of text, reaching a result."""

import ast
from collections.abc import Iterator

from d9mlint.analysis.effects import Call, Hashed, Seed
from d9mlint.analysis.flow import entropy_in
from d9mlint.analysis.program import Run
from d9mlint.analysis.values import Disorder, Items, Value, kind_of, spread
from d9mlint.checks.finding import Edit, Finding, Fix, Replace, Wrap, code, some
from d9mlint.checks.shared.exposure import exposures, is_builtin, list_call_around, reaching
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.relevance import is_incidental

_BASES = {
    "text": "of strings changes order between runs, as Python salts their hashes",
    "enum": "of objects that hash by text changes order between runs",
    "address": "of objects that hash by address changes order between runs",
}


def check(facts: Facts) -> Iterator[Finding]:
    for run, visit in exposures(facts, "set"):
        disorder = visit.effect.disorder
        if disorder.name == "address" or not _fixes_hash_seed(run):
            advice = (
                "Iterate over `sorted()` of it" if disorder.name == "text" else "Use `dict.fromkeys` in place of `set`"
            )
            yield Finding(
                disorder.site,
                f"This set {_BASES[disorder.name]}{reaching(visit.effect)}",
                advice + (_too_late(run) if disorder.name != "address" else ""),
                some(_sort(disorder) or _keep_order(disorder)),
            ).concerning(run, visit)
    for run in facts.runs:
        yield from () if _fixes_hash_seed(run) else _hashes(run)


def _hashes(run: Run) -> Iterator[Finding]:
    sources = (seed.effect.source for seed in run.trace.of(Seed))
    seeds = {entropy.site for source in sources if source and (entropy := entropy_in(source))}
    for visit in run.trace.of(Hashed):
        site = visit.effect.site
        callers = [frame.site for frame in visit.context.stack if isinstance(frame, Call)]
        if site in seeds or is_incidental(site, callers, is_hash=True):
            continue
        fixes = []
        if visit.effect.textual and isinstance(site.node, ast.Call) and site.text.startswith("hash("):
            text = site.at(site.node.args[0])
            is_atom = isinstance(text.node, ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.JoinedStr)
            checksum = code("{zlib.crc32}({text}.encode())", text=text.text if is_atom else f"({text.text})")
            fixes.append(Fix("Use a checksum, which is not salted", (Replace(site, checksum),)))
        message = "`hash()` of text differs between runs, as Python salts it"
        yield Finding(site, message, "Use `zlib.crc32` or `hashlib`" + _too_late(run), fixes).concerning(run, visit)


def _fixes_hash_seed(run: Run) -> bool:
    """The program starts itself again with `PYTHONHASHSEED` set."""
    return bool(run.entry and run.trace.marks("restarts") and "PYTHONHASHSEED" in run.entry.file.text)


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


def _sort(disorder: Disorder) -> Fix | None:
    site = disorder.site
    if not (disorder.is_written and disorder.item and _is_sortable(disorder.item) and is_builtin("sorted", site)):
        return None
    name = list_call_around(site)
    edit: Edit = Replace(name, "sorted") if name else Wrap(site, "sorted")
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
