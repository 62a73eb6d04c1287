"""Fixes that seed the global streams: all that the program may use, from its one seed."""

import ast
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from d9mlint.analysis.effects import Call, Draw, Gate, Seed
from d9mlint.analysis.flow import SEEDED, UNKNOWN, Status, Visit, Worker, is_fixed
from d9mlint.analysis.names import dotted
from d9mlint.analysis.program import Run
from d9mlint.analysis.values import NONE, PER_WORKER, Const, kind_of, taint_of
from d9mlint.checks.finding import REPEATS, Fix, SetArgument, code, shown, some
from d9mlint.checks.shared import loaded_libraries, ranks
from d9mlint.checks.shared.facts import Cause, Facts, Gap
from d9mlint.checks.shared.placement import Place, Visits, path_of, precedes, start_of_program
from d9mlint.checks.shared.roots import Root, free_number, keyed, roots_of
from d9mlint.source.files import Site
from d9mlint.tables.schema import Row, Stream

# Generators that give the same numbers as a global stream with the same seed.
TWINS = {"numpy.random.RandomState": "numpy", "random.Random": "random", "torch.Generator": "torch"}
_ONE_CALL = ("seed_everything", "set_seed")
_EAGER = re.compile(r"\benable_eager_execution\(")
_SPLIT = "the ranks would not agree on the split at {}"
_OWN_SEED = "The ranks now agree on the split, whose default seed is written at its call."
_SECOND_SEED = "the program's own seed cannot be read in time, and a constant beside it would not follow it"
_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant)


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


def seed_fixes(facts: Facts, gap: Gap) -> list[Fix]:
    """Seed the stream beside the program's other seed calls, or through its helper, or at its start."""
    if gap.cause is not Cause.NEVER:
        return some(at_start(facts, [gap]))
    return facts.once(_fixes_for_all_gaps, gap.run)


def _fixes_for_all_gaps(facts: Facts, run: Run) -> list[Fix]:
    gaps = [gap for gap in facts.gaps(Cause.NEVER) if gap.run is run and facts.as_reported(gap, "unseeded-rng")]
    return some(beside_other_seeds(facts, gaps), at_start(facts, gaps))


def at_start(facts: Facts, gaps: list[Gap]) -> Fix | None:
    return seed_entry(facts, gaps[0].run, _draws_of(gaps), [gap.seeder for gap in gaps])


def seed_entry(
    facts: Facts, run: Run, visits: Visits, streams: Sequence[Stream] = (), *, is_asked: bool = False
) -> Fix | None:
    """Seed these streams before the visits, and every other that the program may use and never seeds."""
    process = visits[0].context.process if visits else None
    if process and not _is_one_call(run, visits[0], process):
        return None
    start, roots = start_of_program(facts, run, visits), roots_of(facts, run)
    found = roots.for_start(start, visits) if start else None
    if found is None:
        return None
    place, root = found
    rank = risk = ""
    if process:
        rank = process.spawn.number if process.is_one_of_several or process.spawn.pooled else ""
        if group := _group_of_nodes(run, process):
            later = _after_start(group, place, visits)
            place, rank = later or (place, rank)
            risk = "" if later else f"`{rank}` is the same on several nodes, and would give them the same noise"
    elif not any(seed.effect.row.implicit for seed in run.trace.of(Seed)):  # Such a library seeds all ranks alike.
        place, rank = _with_rank(facts, run, place, visits)
    if _may_be_old(facts, place):
        streams = [stream.base for stream in streams]  # Its Keras may have no seed function.
    wanted = [*streams, *other_streams(facts, run, place, streams, process)]
    lines = _lines(facts, run, place, wanted, root, rank, process)
    if not lines:
        return None
    fix = _seeding(lines, place, risk=_SECOND_SEED if root.setup and roots.is_turned_by_user else risk)
    if rank and (process.spawn.kind == "rank" if process else not ranks.is_array_job(facts, run)):
        fix = with_splits_alike(facts, run, fix, visits, is_asked=is_asked)
    return replace(fix, risk=fix.risk or _risk_at(facts, run, place, rank, lines))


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
        is_own = taint_of(effect.source) is PER_WORKER or ranks.is_read_in(argument)
        is_alike = (process.is_one_of_several if process else ranks.is_distributed(facts, run)) and not is_own
        still_holds = any(draws[0].state.get(stream.base, Status("")).cause is seed for stream in effect.streams)
        if precedes(seed, draws) and runs_once and still_holds and not is_alike:
            place, streams = Place(effect.site.statement, after=True), [gap.seeder for gap in gaps]
            root = Root(argument.text, getattr(effect.source, "value", None), argument)
            is_local = run.entry is not None and effect.site.file is run.entry.file
            streams += other_streams(facts, run, place, streams, process) if is_local else []
            if lines := [_line(facts, run, stream, root, "", None) for stream in fewest(streams)]:
                is_ranked = is_own and (process is None or process.spawn.kind == "rank")
                risk = _SPLIT.format(split.effect.site.place) if is_ranked and (split := _first_split(draws)) else ""
                return _seeding(lines, place, risk=risk)
    return None


def before_shared_seed(facts: Facts, gaps: list[Gap]) -> Fix | None:
    """A spawned rank that gives one stream the seed of all ranks has that seed at hand for the others."""
    run, draws, streams = gaps[0].run, _draws_of(gaps), [gap.seeder for gap in gaps]
    process = draws[0].context.process
    if not (process and (rank := process.spawn.number)) or process.parent.loops or _group_of_nodes(run, process):
        return None
    for seed in run.trace.of(Seed):
        effect, frames = seed.effect, seed.context.stack[len(process.parent.stack) :]
        argument = argument_of(effect.site, effect.row, effect.row.seed) if effect.direct and effect.source else None
        if not (argument and isinstance(argument.node, _ATOMS) and _is_usable(seed, argument)) or effect.made:
            continue
        if not (precedes(seed, draws) and len(frames) == 1 and isinstance(frame := frames[0], Call)):
            continue
        is_own = taint_of(effect.source or NONE) is PER_WORKER
        if is_own or effect.site.statement.parent is not frame.function.node:
            continue
        # With no key, a run in one process keeps the numbers that it had.
        lines = [code(stream.seed_code, seed=f"{argument.text} + {rank}") for stream in fewest(streams)]
        risk = _SPLIT.format(split.effect.site.place) if (split := _first_split(draws)) else ""
        if not _starts_the_work(run, frame, streams):
            risk = "the first rank, or a plain call of its function, would repeat numbers that the parent drew"
        return _seeding(lines, Place(effect.site.statement), risk=risk)
    return None


def _starts_the_work(run: Run, worker: Call, streams: list[Stream]) -> bool:
    """Whether the parent calls a worker's function at most once, and draws from these streams nowhere else."""
    own = [v for v in run.trace.of(Call) if v.effect.function is worker.function and not v.context.process]
    bases = {stream.base for stream in streams}
    draws = [draw for draw in run.trace.of(Draw) if draw.stream in bases and not draw.context.process]
    is_inside = all(any(call.effect in draw.context.stack for call in own) for draw in draws)
    return len(own) < 2 and not any(call.context.loops for call in own) and is_inside


def other_streams(
    facts: Facts, run: Run, place: Place, wanted: Iterable[Stream], process: Worker | None
) -> list[Stream]:
    """The global streams that the program or its libraries may draw from unseen, and that nothing seeds."""
    loaded = loaded_libraries.loaded_at(facts, run, place.site, after=place.after)
    libraries = loaded - set(sys.stdlib_module_names) - {"numpy", "d9m"}
    names = ["random"] if libraries or "random" in loaded else []
    # A library that is installed beside d9mlint shows that training will find NumPy there too.
    if "numpy" in loaded or any(
        _is_installed(name, "numpy") for name in libraries if not facts.tables.library_of(name)
    ):
        names.append("numpy")
    frameworks = {draw.effect.row.library.framework for draw in run.trace.of(Draw)} & {"torch", "tensorflow"}
    if not frameworks:  # One that only some other module of the project loads has no part in this program.
        own = re.findall(r"^\s*(?:from|import) +(\w+)", place.site.file.text, re.MULTILINE)
        frameworks = {name for module in own for name in loaded_libraries.with_dependencies(facts.tables, module)}
    frameworks &= loaded
    if "torch" in frameworks:
        names.append("torch")
    if "tensorflow" in frameworks and facts.tables.version("tensorflow") >= (2,) and not _may_be_old(facts, place):
        names.append("keras" if "keras" in facts.program.modules.imported_names else "tensorflow")
    seeds = (s.effect for s in run.trace.of(Seed) if s.context.process is process and not s.effect.row.implicit)
    settled = {stream.base for seed in seeds for stream in seed.streams}
    gaps = (gap for gap in facts.gaps(*Cause) if gap.run is run and gap.first.context.process is process)
    settled |= {gap.stream for gap in gaps}  # Each has a finding of its own, or is suppressed.
    streams = (facts.tables.streams[name] for name in names)
    return [
        stream
        for stream in streams
        if stream.base not in settled
        and stream not in wanted
        and not loaded_libraries.risk_of(facts, run, place.insert(code(stream.seed_code, seed="")))
    ]


def is_taken(run: Run, root: Root, kind: str) -> bool:
    """Whether the program gives this seed as it is to a global stream of some name, or to a twin of it."""
    for seed in run.trace.of(Seed):
        effect = seed.effect
        if effect.row.implicit or not is_fixed(effect):
            continue
        argument = argument_of(effect.site, effect.row, effect.row.seed) if effect.direct else None
        is_same = getattr(effect.source, "value", ()) == root.value or (
            argument
            and argument.text == root.text
            and (not root.text.isidentifier() or argument.statement.parent is root.site.statement.parent)
        )
        if is_same and kind in kinds_of(effect):
            is_for_loader = kind == "torch" and not any(stream.name for stream in effect.streams)
            if not is_for_loader or any(
                d.status.cause is seed and d.effect.row.at != "use" for d in run.trace.of(Draw)
            ):
                return True
    return False


def kinds_of(seed: Seed) -> list[str]:
    """Two seeds of one kind and one value give the same numbers."""
    named = [stream.base.name for stream in seed.streams if stream.name]
    return named or [next((kind for name, kind in TWINS.items() if seed.name.startswith(name)), "generator")]


def _seeding(lines: list[str], place: Place, *, risk: str = "") -> Fix:
    calls = [f"`{shown(line)}`" for line in lines if not line.startswith("seed = ")]
    title = f"Add {', '.join(calls[:-1])}{' and ' * (len(calls) > 1)}{calls[-1]}"
    return Fix(title, (place.insert(*lines),), REPEATS, risk, seeds_entry=True)


def _lines(
    facts: Facts, run: Run, place: Place, streams: list[Stream], root: Root, rank: str, process: Worker | None
) -> list[str]:
    """The project's helper or the framework's one call where there is one, and a call for each stream left."""
    lines, seed = [], f"{root.text} + {rank}" if rank else root.text
    is_plain = not any(_needs_key(facts, run, stream, root, process) for stream in streams)
    if is_plain and (call := _helper(facts, run, place, streams) or (None if rank else _one_call(facts, run, place))):
        lines.append(code(call[0], seed=seed))
        streams = [stream for stream in streams if stream.base not in call[1] or stream.same_as]
    calls = fewest(streams)
    if rank and not rank.isidentifier() and len(calls) + len(lines) > 1 and is_plain:
        if not re.search(r"(?<![\w.'\"-])seed\b(?!=)", place.site.file.text):
            lines = [f"seed = {seed}", *(line.replace(seed, "seed") for line in lines)]
            return [*lines, *(code(stream.seed_code, seed="seed") for stream in calls)]
    return [*lines, *(_line(facts, run, stream, root, rank, process) for stream in calls)]


def _line(facts: Facts, run: Run, stream: Stream, root: Root, rank: str, process: Worker | None) -> str:
    seed = f"{root.text} + {rank}" if rank else root.text
    if _needs_key(facts, run, stream, root, process):
        key = roots_of(facts, run).key_for((stream.base, process and process.spawn.site))
        is_own_call = not stream.same_as and (stream.name == "numpy" or not rank or rank.isidentifier())
        seed = keyed(root.text, key, stream.name if is_own_call else "", rank)
    return code(stream.seed_code, seed=seed)


def _needs_key(facts: Facts, run: Run, stream: Stream, root: Root, process: Worker | None) -> bool:
    if process and process.spawn.kind != "rank":
        return True
    owner = process.spawn.site if process else run
    return is_taken(run, root, stream.base.name) or not roots_of(facts, run).claims_plain(stream.base.name, owner)


def fewest(streams: Iterable[Stream]) -> list[Stream]:
    """Those whose seed calls cover them all."""
    wanted = sorted(set(streams), key=lambda stream: (stream.name != "random", stream.name))
    covered = {name for stream in wanted if len(stream.covers) > 1 for name in stream.covers}
    return list({s.seed_code: s for s in reversed(wanted) if s.seed_code and s.name not in covered}.values())[::-1]


def _helper(facts: Facts, run: Run, place: Place, streams: list[Stream]) -> tuple[str, frozenset[Stream]] | None:
    """The project's own seed helper, if it is defined by then, takes a number and does nothing that could raise."""
    file = place.site.file
    in_function = any(isinstance(node, ast.FunctionDef) for node in file.ancestors(place.site.node))
    for helper in run.helpers if run.entry and file is run.entry.file else ():
        if not (helper.takes_seed and helper.streams & {stream.base for stream in streams}):
            continue
        definitions = [n for f in facts.files_of(run) for n in f.tree.body if getattr(n, "name", "") == helper.name]
        if not all(isinstance(node, ast.FunctionDef) and _only_seeds(node) for node in definitions):
            continue
        for node in file.tree.body:
            names = [alias.asname or alias.name for alias in node.names] if isinstance(node, ast.ImportFrom) else []
            if helper.name in (*names, getattr(node, "name", "")):
                if in_function or node.lineno < place.site.node.lineno + place.after:
                    return f"{helper.name}({{seed}})", helper.streams
    return None


def _only_seeds(helper: ast.FunctionDef) -> bool:
    parameter = next(iter((*helper.args.posonlyargs, *helper.args.args)), ast.arg("")).arg
    parts = [node for node in ast.walk(helper) if isinstance(node, ast.Attribute | ast.Subscript)]
    return not any(dotted(node.value) == parameter or "use_deterministic" in dotted(node) for node in parts)


def _one_call(facts: Facts, run: Run, place: Place) -> tuple[str, frozenset[Stream]] | None:
    """The call that seeds everything, of a framework that the file itself imports."""
    if any(not seed.effect.made and not seed.effect.row.implicit for seed in run.trace.of(Seed)):
        return None
    tables = facts.tables
    for site in loaded_libraries.statements_before(place.site, inclusive=place.after):
        node = site.node
        modules = [a.name for a in node.names] if isinstance(node, ast.Import) else [getattr(node, "module", "") or ""]
        for name in (f"{module}.{function}" for module in filter(None, modules) for function in _ONE_CALL):
            library = tables.library_of(name)
            for row in tables.rows(tables.canonical(name)) if library and library.library != "d9m" else ():
                if {"random", "numpy", "torch"} <= set(row.seeds) and "torch" in loaded_libraries.loaded_by(
                    facts, [site]
                ):
                    return f"{{{name}}}({{seed}})", frozenset(tables.streams[stream] for stream in row.seeds)
    return None


def _with_rank(facts: Facts, run: Run, place: Place, visits: Visits) -> tuple[Place, str]:
    mark = ranks.rank_mark(run)
    return (mark and _after_start(mark, place, visits)) or (place, facts.once(ranks.rank_code, run))


def _after_start(mark: Visit[Any], place: Place, visits: Visits) -> tuple[Place, str] | None:
    """Once a process group is up, it knows the rank under any launcher."""
    start, process = mark.effect.site.statement, mark.context.process
    is_later = start == place.site or place.site in loaded_libraries.statements_before(start)
    is_sure = mark.context.arms == (process.parent.arms if process else ()) and (process or not mark.context.loops)
    if mark.effect.row.later_rank_code and isinstance(start.node, ast.Expr) and is_later and is_sure:
        return (Place(start, after=True), code(mark.effect.row.later_rank_code)) if precedes(mark, visits) else None
    return None


def _group_of_nodes(run: Run, process: Worker) -> Visit[Any] | None:
    """Where a spawned worker joins a group under another rank than its own number."""
    number = process.spawn.number
    for mark in run.trace.marks("distributed"):
        if mark.context.process is process and mark.effect.row:
            given = (k.value for k in getattr(mark.effect.site.node, "keywords", ()) if k.arg == "rank")
            is_in_helper = len(mark.context.stack) > len(process.parent.stack) + 1  # It has its own name for the rank.
            if any(dotted(value) != number and not (is_in_helper and isinstance(value, ast.Name)) for value in given):
                return mark
    return None


def _first_split(visits: Visits) -> Visit[Draw] | None:
    return next((visit for visit in visits if type(visit.effect) is Draw and ranks.is_split(visit)), None)


def with_splits_alike(facts: Facts, run: Run, fix: Fix, visits: Visits, *, is_asked: bool) -> Fix:
    """Each split gets the seed without the rank. If a run has asked for the fix, these are all that nothing seeds."""
    if is_asked:
        visits = [d for d in facts.draws(run) if d.status.kind not in (SEEDED, UNKNOWN) and not d.context.process]
    splits = {v.effect.site: v for v in visits if type(v.effect) is Draw and ranks.is_split(v)}
    roots, result = roots_of(facts, run), fix
    for number, (site, draw) in enumerate(splits.items()):
        row, root = draw.effect.row, roots.at(site, [draw])
        is_once = not draw.context.loops and (draw.context.process is not None or facts.is_once(site.node))
        is_at_hand = root and run.entry and site.file is run.entry.file
        seed = root.text if root and is_at_hand else _seed_from_afar(facts, run) if is_asked else ""
        if not (row.seed and draw.effect.direct and seed and (is_once or _is_in_setup(draw))):
            return replace(fix, risk=fix.risk or _SPLIT.format(site.place))
        seed = keyed(seed, roots.key_for(site), "") if number else seed
        template = "{torch.Generator}().manual_seed({seed})" if row.seed[0] == "generator" else "{seed}"
        edit = set_argument(site, row, row.seed[0], code(template, seed=seed))
        if is_at_hand:
            result = replace(result, edits=(*result.edits, edit))
        else:
            part = Fix("Give the split one seed on all ranks", (edit,), _OWN_SEED)
            result = replace(result, needs=(*result.needs, part))
    return result


def _is_in_setup(draw: Visit[Draw]) -> bool:
    """Lightning calls `setup` for each stage, and all of them are meant to get the same split."""
    around = [node for site in path_of(draw) for node in site.file.ancestors(site.node)]
    is_repeated = any(isinstance(node, ast.For | ast.While) or hasattr(node, "generators") for node in around)
    function = next((frame.function.name for frame in reversed(draw.context.stack) if isinstance(frame, Call)), "")
    return function == "setup" and not is_repeated


def _seed_from_afar(facts: Facts, run: Run) -> str:
    """A number, unless a seed that the user can set would then no longer move the split. Lightning exports its own."""
    gates = [gate.effect.site for gate in run.trace.of(Gate)]
    number = str(free_number(facts, run))
    if any("seed_everything(" in gate.statement.text for gate in gates) and "lightning" in gates[0].file.text:
        return code('int({os.getenv}("PL_GLOBAL_SEED", {number}))', number=number)
    return "" if gates or roots_of(facts, run).has_seed else number


def _risk_at(facts: Facts, run: Run, place: Place, rank: str, lines: list[str]) -> str:
    file = place.site.file
    if any("tensorflow" in line for line in lines):
        before = " ".join(site.text for site in loaded_libraries.statements_before(place.site, inclusive=place.after))
        if "enable_eager_execution(" not in before and any(
            f in facts.files_of(run) for f in facts.program.modules.matching(_EAGER)
        ):
            return "`enable_eager_execution()` raises once TensorFlow has been seeded"
    if "environ" in rank or "getenv" in rank:
        if risk := ranks.unknown_rank(facts, run):
            return risk
    if place.site.parent is file.tree and run.entry and file is run.entry.file:
        if any(other.entry and other.entry.file is not file and file in facts.files_of(other) for other in facts.runs):
            return f"another script imports `{file.path.name}`, and would be seeded by it"
    return ""


def _draws_of(gaps: list[Gap]) -> list[Visit[Any]]:
    return sorted((draw for gap in gaps for draw in gap.draws), key=lambda draw: draw.index)


def _may_be_old(facts: Facts, place: Place) -> bool:
    """Whether the program may run on TensorFlow 1, though nothing pins it."""
    file = place.site.file
    return file.path in facts.tables.vintage.old_files or "tensorflow.compat.v1" in file.text


def _is_installed(*modules: str) -> bool:
    return all(module.isidentifier() and find_spec(module) for module in modules)


def _is_usable(seed: Visit[Seed], argument: Site) -> bool:
    """Whether another library would take the same seed, and the expression can be evaluated twice."""
    source = seed.effect.source
    assert source is not None
    if type(source) is Const and not (type(source.value) is int and 0 <= source.value < 2**32):
        return False
    is_number = kind_of(source) in ("int", "") and taint_of(source) in (None, PER_WORKER)
    calls = [node for node in ast.walk(argument.node) if isinstance(node, ast.Call)]
    return is_number and all(ast.unparse(call.func).endswith(("int", "get", "getenv", "rank")) for call in calls)


def _is_one_call(run: Run, visit: Visit[Any], process: Worker) -> bool:
    """Whether a worker's function runs only there, and once for each number that it is given."""
    spawn, stack = process.spawn, visit.context.stack[len(process.parent.stack) :]
    numbers_tasks = spawn.many or "map" in dotted(getattr(spawn.site.node, "func", spawn.site.node))
    if process.parent.loops > (0 if numbers_tasks else 1) or not stack or not isinstance(frame := stack[0], Call):
        return False
    if (process.is_one_of_several or spawn.pooled) and not spawn.number:
        return False
    return all(call.context.worker is process for call in run.trace.of(Call) if call.effect.function is frame.function)
