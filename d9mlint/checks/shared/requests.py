"""Fixes that no rule has asked for: a run has shown the cause, where the analysis could not see it."""

import ast
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from d9mlint.analysis.effects import Call, Seed
from d9mlint.analysis.flow import Context
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import REPEATS, Edit, Finding, Fix, Replace, SetArgument, Wrap, code, shown, some
from d9mlint.checks.shared import ranks
from d9mlint.checks.shared.availability import can_import_d9m, with_reminder
from d9mlint.checks.shared.exposure import is_builtin
from d9mlint.checks.shared.facts import Cause, Facts
from d9mlint.checks.shared.generators import drawn_seed, give_seed, seed_for
from d9mlint.checks.shared.placement import Visits, runs_at_most_once, start_of_program
from d9mlint.checks.shared.roots import roots_of
from d9mlint.checks.shared.seed_fixes import is_taken, seed_entry, with_splits_alike
from d9mlint.source.files import Site

_WALKERS = ("array", "enumerate", "join", "list", "stack", "sum", "tuple", "zip")
_LISTINGS = ("glob", "iglob", "iterdir", "listdir", "rglob")


class Made(NamedTuple):
    """Where a generator is made. `keyword` is the call's seed parameter, if that is known."""

    path: Path
    row: int
    keyword: str = ""


def for_entry(facts: Facts, run: Run) -> Finding:
    """Seed every global stream that nothing seeds."""
    visits = [draw for draw in facts.draws(run) if not draw.context.process][:1]
    return _asked(run, None, "Seed the global streams", _seeding(facts, run, visits))


def for_sweep(facts: Facts, run: Run) -> Finding:
    """Jobs in one process go on differing if it is seeded before the first. A seed of the script's own is per job."""
    fixes = [] if roots_of(facts, run).has_seed else _seeding(facts, run, [])
    once = (fix for fix in fixes if all(runs_at_most_once(edit.site) for edit in fix.edits))
    fixes = [replace(fix, note=f"{fix.note}\nA job's numbers depend on the jobs before it.") for fix in once]
    return _asked(run, None, "Seed the sweep once, before its first job", fixes)


def _seeding(facts: Facts, run: Run, visits: Visits) -> list[Fix]:
    gaps = (gap for gap in facts.gaps(*Cause) if gap.run is run and not gap.first.context.process)
    streams = list({gap.seeder.base: gap.seeder for gap in gaps}.values())  # Their own findings had no safe fix.
    return some(seed_entry(facts, run, visits, streams, is_asked=True))


def for_guard(facts: Facts, run: Run) -> Finding:
    """A seeded guard reaches the generators that a library makes for itself. Each rank needs its own seed."""
    visits = [draw for draw in facts.draws(run) if not draw.context.process][:1]
    start = start_of_program(facts, run, visits)
    fixes = []
    if start and (found := roots_of(facts, run).for_start(start, visits)):
        rank = facts.once(ranks.rank_code, run)
        line = code("{d9m.enable}(seed={seed})", seed=f"{found[1].text} + {rank}" if rank else found[1].text)
        is_found = any(can_import_d9m(facts, framework) for framework in ("torch", "tensorflow"))
        risk = "" if is_found or facts.settings.plain_fixes is None else "`plain-fixes` rules out `d9m`"
        fix = Fix(f"Add `{shown(line)}`", (found[0].insert(line),), with_reminder(facts, REPEATS), risk)
        is_ranked = rank and not ranks.is_array_job(facts, run)
        fixes.append(with_splits_alike(facts, run, fix, visits, is_asked=True) if is_ranked else fix)
    return _asked(run, None, "Seed the generators that libraries make", fixes)


def for_generator(facts: Facts, run: Run, made: Made) -> Finding:
    file = facts.program.project.files.get(made.path)
    nodes = file.nodes if file else []
    calls = [n for n in nodes if isinstance(n, ast.Call) and n.lineno <= made.row <= (n.end_lineno or 0)]
    known = next((s for s in run.trace.of(Seed) if s.effect.made and s.effect.site.node in calls), None)
    edit: Edit | None = None
    site = text = None
    if known:
        site, text = known.effect.site, seed_for(facts, run, known)
        edit = give_seed(known, text) if text and known.effect.source is None else None
    elif file and (call := _the_maker(calls, made.keyword)):
        site = Site(file, call)
        text = _seed_at(facts, run, site)
        edit = SetArgument(site, made.keyword, None if made.keyword else 0, text, not made.keyword) if text else None
    fixes = [Fix(f"Seed it with `{shown(text)}`", (edit,), REPEATS)] if edit and text else []
    return _asked(run, site, f"Seed the generator made at {made.path.name}:{made.row}", fixes)


def for_order(facts: Facts, run: Run, made: Made) -> Finding:
    """Here `keyword` is the name of a set that the run has seen to hold strings alone, so that it can be sorted."""
    file = facts.program.project.files.get(made.path)
    edits: list[Edit] = []
    for node in file.nodes if file else ():
        walked = node.iter if isinstance(node, ast.For | ast.comprehension) else None
        if isinstance(node, ast.Call) and node.args and ast.unparse(node.func).rpartition(".")[2] in _WALKERS:
            walked = node.args[0]
        if file is None or walked is None or made.row not in (walked.lineno, Site(file, walked).statement.node.lineno):
            continue
        site, called = Site(file, walked), ast.unparse(walked.func) if isinstance(walked, ast.Call) else ""
        if ast.unparse(walked) == made.keyword or called.rpartition(".")[2] in _LISTINGS:
            edits += [Wrap(site, "sorted")] * is_builtin("sorted", site)
        elif isinstance(walked, ast.Call) and called == "set" and walked.args:
            edits += [Replace(site.at(walked.func), "dict.fromkeys")] * is_builtin("dict", site)
    note = "The items now come in one order, so ids made from it change once."
    fixes = [Fix("Walk the items in a fixed order", tuple(edits), note)] if edits else []
    return _asked(run, edits[0].site if edits else None, f"Fix the order at {made.path.name}:{made.row}", fixes)


def _the_maker(calls: list[ast.Call], keyword: str) -> ast.Call | None:
    """The one call on a row that may lack a seed. A guess among several could make the program raise."""
    if keyword:
        named = [call for call in calls if any(k.arg == keyword for k in call.keywords)]
        if named:
            unset = [c for c in named if any(k.arg == keyword and ast.unparse(k.value) == "None" for k in c.keywords)]
            return unset[0] if len(unset) == 1 else None
        return calls[0] if len(calls) == 1 and all(k.arg for k in calls[0].keywords) else None
    return calls[0] if len(calls) == 1 and not (calls[0].args or calls[0].keywords) else None


def _seed_at(facts: Facts, run: Run, site: Site) -> str | None:
    roots = roots_of(facts, run)
    if runs_at_most_once(site) and not ranks.is_distributed(facts, run) and (root := roots.at(site, [])):
        # Which algorithm the library has is not known, so no other stream may have this seed.
        kinds = ("generator", "numpy", "random", "torch")
        if not any(is_taken(run, root, kind) for kind in kinds) and all(roots.claims_plain(k, site) for k in kinds):
            return root.text
    around = set(site.file.ancestors(site.node))
    visits = [call for call in run.trace.of(Call) if call.effect.function.node in around]
    stream = facts.tables.streams["random"]
    texts = [drawn_seed(facts, run, visit.context, visit.state, stream) for visit in visits]
    return None if None in texts else drawn_seed(facts, run, Context(), {}, stream)


def _asked(run: Run, site: Site | None, title: str, fixes: list[Fix]) -> Finding:
    assert run.entry is not None
    top = Site(run.entry.file, run.entry.file.tree.body[0])
    return Finding(site or top, title, title, fixes, run=run, entry=run.entry.file.path)
