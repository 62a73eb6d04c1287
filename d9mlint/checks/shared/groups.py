"""The fix for a program whose optional seed is set before it has ranks, as in PyTorch's ImageNet example."""

import ast
import re
from itertools import combinations

from d9mlint.analysis.effects import Call, Gate, Seed
from d9mlint.analysis.flow import SEEDED, UNKNOWN
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import REPEATS, Fix, code
from d9mlint.checks.shared import ranks
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.generators import SAME_ON_RANKS, fixed_default
from d9mlint.checks.shared.loaded_libraries import statements_before
from d9mlint.checks.shared.placement import Place, is_bound_once, path_of
from d9mlint.checks.shared.seed_fixes import fewest, other_streams
from d9mlint.source.files import Site

_RANK = "rank = {torch.distributed.get_rank}() if {torch.distributed.is_initialized}() else 0"


def seed_in_group(facts: Facts, run: Run) -> Fix | None:
    """Give the option a default, and seed again once the group is up, which knows the rank under any launcher."""
    gates = {visit.effect.site: visit.effect for visit in run.trace.of(Gate)}
    joining = _joining(run)
    if len(gates) != 1 or joining is None or not isinstance(function := joining.parent, ast.FunctionDef):
        return None
    (gate,) = gates.values()
    default = fixed_default(facts, run, gate.seed) if gate.skips_seeding and gate.seed.value is None else None
    if default is None or default.risk not in ("", SAME_ON_RANKS) or default.path != joining.file.path:
        return None
    seed = _passed_to(run, joining.at(function), gate)
    draws = [draw for draw in facts.draws(run) if draw.status.kind not in (SEEDED, UNKNOWN)]
    if not seed or re.search(r"(?<![\w.'\"])rank\b(?!=| [a-z])", joining.at(function).text):
        return None
    for draw in draws:
        inside = [site for site in path_of(draw) if function in site.file.ancestors(site.node)]
        if ranks.is_split(draw) or not (inside and joining in statements_before(inside[0])):
            return None
    streams = [
        stream for visit in run.trace.of(Seed) if not visit.effect.row.implicit for stream in visit.effect.streams
    ]
    if not (draws and all(stream.name for stream in streams)):
        return None
    place = Place(joining, after=True)
    streams = [stream.base for stream in streams] + [draw.stream for draw in draws if draw.stream and draw.stream.name]
    streams += other_streams(facts, run, place, streams, None)
    lines = [code(stream.seed_code, seed=f"{seed} + rank") for stream in fewest(streams)]
    edits = (place.insert(code(_RANK), *lines), *default.edits)
    return Fix(f"{default.title}, and seed each rank from it", edits, REPEATS, seeds_entry=True)


def _joining(run: Run) -> Site | None:
    """The outermost statement of the script's function that joins PyTorch's process group, perhaps under a test."""
    sites = {m.effect.site for m in run.trace.marks("distributed") if m.effect.row and m.effect.row.later_rank_code}
    if len(sites) != 1 or run.entry is None or (site := sites.pop()).file is not run.entry.file:
        return None
    site = site.statement
    while isinstance(site.parent, ast.If):
        site = site.at(site.parent)
    return site


def _passed_to(run: Run, function: Site, gate: Gate) -> str:
    """The seed as a function spells it, if it is handed the options and runs once in each process."""
    found = re.search(rf"\b(\w+)\.{re.escape(gate.seed.option.name)}\b", gate.site.text) if gate.seed.option else None
    calls = [call for call in run.trace.of(Call) if call.effect.function.node is function.node]
    if not (found and calls and isinstance(function.node, ast.FunctionDef)):
        return ""
    is_handed = found[1] in (parameter.arg for parameter in function.node.args.args) and all(
        re.search(rf"[(, ]{found[1]}[,)]", call.effect.site.text) for call in calls
    )
    is_once = all(a.context.excludes(b.context) for a, b in combinations(calls, 2)) and not any(
        (call.context.process.parent if call.context.process else call.context).loops for call in calls
    )
    return found[0] if is_handed and is_once and is_bound_once(function, found[0]) else ""
