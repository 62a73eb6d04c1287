"""Fixes that seed a global stream, and the choice of a seed that nothing else has."""

import ast
from collections.abc import Iterable, Sequence
from typing import Any

from d9mlint.analysis.effects import Call, Seed
from d9mlint.analysis.flow import SEEDED, Status, Visit
from d9mlint.analysis.program import Run
from d9mlint.analysis.tables import Row, Stream
from d9mlint.analysis.values import PER_WORKER, Const, kind_of, taint_of
from d9mlint.checks.finding import REPEATS, Edit, Fix, Insert, SetArgument, code, shown, some
from d9mlint.checks.shared.facts import Cause, Facts, Gap
from d9mlint.checks.shared.placement import Place, precedes, start_of_program, with_variable
from d9mlint.source.files import Site


def argument_of(site: Site, row: Row, parameters: Iterable[str]) -> Site | None:
    """Where a call spells out one of these parameters."""
    call = site.node
    if not isinstance(call, ast.Call):
        return None
    for name in parameters:
        if name in row.positional and (position := row.positional.index(name)) < len(call.args):
            is_plain = not any(isinstance(argument, ast.Starred) for argument in call.args[: position + 1])
            return site.at(call.args[position]) if is_plain else None
        if keyword := next((keyword for keyword in call.keywords if keyword.arg == name), None):
            return site.at(keyword.value)
    return None


def set_argument(site: Site, row: Row, name: str, text: str) -> SetArgument:
    position = row.positional.index(name) if name in row.positional else None
    return SetArgument(site, name, position, text, bare=position == 0)


def fresh_seed(facts: Facts, run: Run, owner: object, streams: Sequence[Stream] = (), base: int | None = None) -> int:
    """A seed that no generator has, and that these global streams are not given elsewhere in the run."""
    if owner not in facts.taken_seeds:
        taken = {number for runs, number in facts.taken_seeds.values() if run in runs}
        for seed in run.trace.of(Seed):
            source = seed.effect.source
            clashes = (
                seed.effect.made or not streams or any(s.base in streams or not s.name for s in seed.effect.streams)
            )
            if type(source) is Const and clashes:
                taken.add(source.value)
        number = facts.settings.seed if base is None else base
        while number in taken:
            number += 1
        facts.taken_seeds[owner] = ({run}, number)
    runs, number = facts.taken_seeds[owner]
    runs.add(run)
    return number


def seed_text(facts: Facts, run: Run, owner: object, place: Place, streams: Sequence[Stream] = ()) -> str:
    if place.variable is None:
        return str(fresh_seed(facts, run, owner, streams))
    offset = fresh_seed(facts, run, (owner, place.variable.text), streams, place.variable.value) - place.variable.value
    return f"{place.variable.text} + {offset}" if offset else place.variable.text


def seed_lines(seeders: Iterable[Stream], seed: str) -> list[str]:
    """The fewest calls that seed these streams."""
    wanted = sorted(set(seeders), key=lambda stream: (stream.name != "random", stream.name))
    covered = {name for stream in wanted for name in stream.covers if len(stream.covers) > 1}
    return [code(stream.seed_code, seed=seed) for stream in wanted if stream.seed_code and stream.name not in covered]


def seed_fixes(facts: Facts, gap: Gap) -> list[Fix]:
    """Seed the stream beside the program's other seed calls, or through its helper, or at its start."""
    if gap.cause is not Cause.NEVER:
        return some(at_start(facts, [gap]))
    same_run = (other for other in facts.gaps(Cause.NEVER) if other.run is gap.run)
    together = [o for o in same_run if facts.as_reported(o, "unseeded-rng")]
    return some(beside_other_seeds(facts, together), at_start(facts, together))


def beside_other_seeds(facts: Facts, gaps: list[Gap], among: Iterable[Visit[Seed]] | None = None) -> Fix | None:
    run, draws = gaps[0].run, _draws_of(gaps)
    for seed in reversed(list(among or run.trace.of(Seed))):
        effect = seed.effect
        argument = argument_of(effect.site, effect.row, effect.row.seed) if effect.direct else None
        if not (argument and effect.source and isinstance(effect.site.parent, ast.Expr)) or effect.made:
            continue
        if effect.row.implicit or not all(stream.name for stream in effect.streams) or not _is_usable(seed, argument):
            continue
        process = seed.context.process
        runs_once = facts.is_once(effect.site.node) or (process and seed.context.loops <= process.parent.loops + 1)
        is_own = taint_of(effect.source) is PER_WORKER
        is_alike = (process.is_one_of_several if process else bool(_rank_mark(run))) and not is_own
        still_holds = any(draws[0].state.get(stream.base, Status("")).cause is seed for stream in effect.streams)
        if precedes(seed, draws) and runs_once and still_holds and not is_alike:
            if lines := seed_lines((gap.seeder for gap in gaps), argument.text):
                return _seeding(facts, gaps, lines, Insert(effect.site.statement, tuple(lines), after=True))
    return None


def at_start(facts: Facts, gaps: list[Gap]) -> Fix | None:
    run, draws = gaps[0].run, _draws_of(gaps)
    start = start_of_program(facts, run, draws)
    if start is None:
        return None
    place = with_variable(facts, run, draws, start)
    rank = ""
    if process := draws[0].context.process:
        spawn = process.spawn
        is_repeated = process.parent.loops > (0 if spawn.many else 1) or not _is_only_a_worker(run, draws[0])
        if is_repeated or (process.is_one_of_several and not spawn.number):
            return None
        rank = spawn.number if process.is_one_of_several else ""
        place = place if place.site == start.site else start
    elif mark := _rank_mark(run):
        row = mark.effect.row
        rank = code(row.rank_code)
        is_after_start = precedes(mark, draws) and not mark.context.loops and not place.variable
        if is_after_start and row.later_rank_code and isinstance(mark.effect.site.parent, ast.Expr):
            place, rank = Place(mark.effect.site.statement, after=True), code(row.later_rank_code)
    streams = [gap.stream for gap in gaps]
    seed = seed_text(facts, run, (run, process, *streams), place, streams) + (f" + {rank}" if rank else "")
    lines = _through_helper(run, place, streams, seed) or seed_lines((gap.seeder for gap in gaps), seed)
    return _seeding(facts, gaps, lines, place.insert(*lines)) if lines else None


def _seeding(facts: Facts, gaps: list[Gap], lines: list[str], edit: Edit) -> Fix:
    return Fix("Add " + " and ".join(f"`{shown(line)}`" for line in lines), (edit,), REPEATS)


def _draws_of(gaps: list[Gap]) -> list[Visit[Any]]:
    return sorted((draw for gap in gaps for draw in gap.draws), key=lambda draw: draw.index)


def _rank_mark(run: Run) -> Visit[Any] | None:
    marks = run.trace.marks("distributed")
    return next((m for m in marks if m.effect.row and m.effect.row.rank_code and not m.context.process), None)


def _is_usable(seed: Visit[Seed], argument: Site) -> bool:
    """Whether another library would take the same seed, and the expression can be evaluated twice."""
    source = seed.effect.source
    assert source is not None
    if type(source) is Const and not (type(source.value) is int and 0 <= source.value < 2**32):
        return False
    is_number = kind_of(source) in ("int", "") and taint_of(source) in (None, PER_WORKER)
    calls = [node for node in ast.walk(argument.node) if isinstance(node, ast.Call)]
    return is_number and all(ast.unparse(call.func).endswith(("int", "get", "rank")) for call in calls)


def _is_only_a_worker(run: Run, draw: Visit[Any]) -> bool:
    process = draw.context.process
    assert process is not None
    frame = draw.context.stack[len(process.parent.stack)]
    calls = (call for call in run.trace.of(Call) if isinstance(frame, Call) and call.effect.function is frame.function)
    return all(call.context.worker is process for call in calls)


def _through_helper(run: Run, place: Place, streams: list[Stream], seed: str) -> list[str]:
    """Call the project's own seed helper, if it is defined by then."""
    file = place.site.file
    in_function = any(isinstance(node, ast.FunctionDef) for node in file.ancestors(place.site.node))
    for helper in run.helpers if run.entry and file is run.entry.file else ():
        for node in file.tree.body:
            names = [alias.asname or alias.name for alias in node.names] if isinstance(node, ast.ImportFrom) else []
            is_defined = helper.name in (*names, getattr(node, "name", ""))
            if is_defined and (in_function or node.lineno < place.site.node.lineno) and helper.streams & set(streams):
                return [f"{helper.name}({seed if helper.takes_seed else ''})"]
    return []


def is_seeded_alike(run: Run, visit: Visit[Any], stream: Stream) -> bool:
    """Whether every rank has the same seed for a global stream at this point."""
    status = visit.state.get(stream)
    if status is None or status.kind != SEEDED or status.cause is None:
        return False
    process = visit.context.process
    has_ranks = process.spawn.kind == "rank" if process else bool(run.trace.marks("distributed"))
    return has_ranks and taint_of(status.cause.effect.source) is not PER_WORKER
