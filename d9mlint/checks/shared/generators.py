"""Fixes that give one seed call, or one generator, a seed in place of entropy."""

import ast
import re
from collections import Counter

from d9mlint.analysis.effects import Call, Draw, Gate, Seed
from d9mlint.analysis.flow import SEEDED, Context, State, Visit, is_fixed
from d9mlint.analysis.names import RANDOMNESS, dotted
from d9mlint.analysis.program import Run
from d9mlint.analysis.values import PER_WORKER, Const, taint_of
from d9mlint.checks.finding import REPEATS, Edit, Fix, Insert, Replace, SetArgument, code
from d9mlint.checks.shared import ranks
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.placement import path_of
from d9mlint.checks.shared.resets import is_same_again
from d9mlint.checks.shared.roots import Root, free_number, keyed, roots_of
from d9mlint.checks.shared.seed_fixes import argument_of, is_taken, kinds_of, set_argument
from d9mlint.checks.shared.settings import in_settings
from d9mlint.source.files import Site
from d9mlint.tables.schema import Stream

REWINDS = "the call runs repeatedly, and would give the same numbers each time"
_TAKES_KEYS = re.compile(r"(numpy)\.random\.(?!Generator)|(random)\.")
SAME_ON_RANKS = "every rank would get this seed, and draw the same noise"
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.DictComp, ast.SetComp)


def seed_for(facts: Facts, run: Run, seed: Visit[Seed], site: Site | None = None) -> str | None:
    """Code for a seed at this call that no other stream has, and that follows the program's one seed.

    That is the seed itself, a key made from it, or else a draw from a global stream. None where each worker needs a
    seed of its own and there is none to be had.
    """
    effect, context = seed.effect, seed.context
    site, roots = site or effect.site, roots_of(facts, run)
    named = [stream.base for stream in effect.streams if stream.name]
    is_once = facts.is_once(effect.site.node)
    if in_settings(site):
        made = [other for other in run.trace.of(Seed) if other.effect.site == effect.site]
        is_alone = len(made) == 1 and not (context.loops or context.worker or ranks.is_distributed(facts, run))
        return _in_settings(facts, run, effect) if is_alone else None
    if effect.row.does == "seeder":
        # It tells the ranks apart by itself, and needs the same seed on all of them.
        is_on_ranks = context.process and context.process.spawn.kind == "rank" and not context.loops
        root = roots.at(site, [seed])
        return (root.text if root else str(free_number(facts, run, site.node))) if is_once or is_on_ranks else None
    if is_once and run.entry and not _is_in_method(seed):
        root, rank = roots.at(site, [seed]), facts.once(ranks.rank_code, run)
        if named:  # It is the program's own seed call, so there is no earlier stream to draw from.
            root = root or Root(str(number := free_number(facts, run, site.node)), number, site)
            text = _from_root(facts, run, effect, root, as_number=bool(rank))
            return f"{text} + {rank}" if text and rank else text
        if root and not rank and (text := _from_root(facts, run, effect, root)):
            return text
    stream = named[0] if named else facts.tables.streams[effect.row.derive_from]
    for source in (stream, facts.tables.streams["random"]):
        if not is_rewound(facts, run, seed, source):
            return drawn_seed(facts, run, context, seed.state, source)
    return None


def is_rewound(facts: Facts, run: Run, seed: Visit[Seed], stream: Stream) -> bool:
    """Whether a global stream may be back at the same point when this seed call, or another that takes entropy, runs.

    A call that reseeds the stream itself is there to undo an earlier seed, whatever that seed's value.
    """
    is_own, is_once = stream in seed.effect.streams, facts.is_once(seed.effect.site.node)
    passes = sorted([seed.index, *(other.index for other in run.trace.of(Seed) if not is_fixed(other.effect))])
    earlier: dict[object, Visit[Seed]] = {}
    for other in run.trace.of(Seed):
        effect, there = other.effect, other.context
        if stream not in effect.streams or not is_fixed(effect) or there.excludes(seed.context):
            continue
        if there.process is not seed.context.process or (is_once and other.index > seed.index):
            continue
        argument = argument_of(effect.site, effect.row, effect.row.seed) if effect.direct else None
        is_constant = type(effect.source) is Const or (argument and is_same_again(facts, argument))
        if is_constant or (is_own and effect.site != seed.effect.site):
            first = earlier.setdefault(getattr(effect.source, "value", effect.site), other)
            is_between = first is not other and passes[0] < other.index < passes[-1]
            is_in_same_loop = there.loops > len(_loops_around(other) - _loops_around(seed))
            if is_in_same_loop or (is_between and not first.context.excludes(there)):
                return True
    return False


def _loops_around(seed: Visit[Seed]) -> set[ast.AST]:
    return {node for site in path_of(seed) for node in site.file.ancestors(site.node) if isinstance(node, _LOOPS)}


def _in_settings(facts: Facts, run: Run, seed: Seed) -> str:
    """A settings file can refer to the program's seed, but cannot key it. A second stream of one kind gets a number."""
    roots, drawn = roots_of(facts, run), {draw.effect.stream.base.name for draw in run.trace.of(Draw)}
    for mark in run.trace.marks("settings-seed")[:1]:
        if all(kind not in drawn and roots.claims_plain(kind, seed.site.node) for kind in kinds_of(seed)):
            return f'"${{{mark.effect.detail}}}"'
    return str(free_number(facts, run, seed.site.node))


def _from_root(facts: Facts, run: Run, seed: Seed, root: Root, *, as_number: bool = False) -> str | None:
    roots, owner, kinds = roots_of(facts, run), (seed.site.node, seed.attribute), kinds_of(seed)
    is_global = any(stream.name for stream in seed.streams)
    drawn = set() if is_global else {draw.effect.stream.base.name for draw in run.trace.of(Draw)}
    if not any(kind in drawn or is_taken(run, root, kind) for kind in kinds):
        if all(roots.claims_plain(kind, owner) for kind in kinds):
            return root.text
    form = _TAKES_KEYS.match(seed.name) if seed.direct and not as_number else None
    return keyed(root.text, roots.key_for(owner), form[1] or form[2] if form else "") if form or is_global else None


def drawn_seed(facts: Facts, run: Run, context: Context, state: State, stream: Stream) -> str | None:
    """A draw from a global stream, where that gives another number each time, in an order that timing cannot change."""
    for worker in context.workers():
        is_process = worker is context.process
        is_shared = worker.is_one_of_several if is_process else worker.many
        if is_shared and worker.spawn.kind != "loader" and not (worker.spawn.number and is_process):
            return None
    status = state.get(stream)
    if status and status.kind == SEEDED and status.cause:
        cause, process = status.cause.effect, context.process
        there = status.cause.context
        functions = (frame.function.node for frame in there.stack if isinstance(frame, Call))
        if type(cause.source) is Const and (there.loops or there.worker or not all(map(facts.is_once, functions))):
            return None  # The stream is rewound.
        has_ranks = process.spawn.kind == "rank" if process else ranks.is_distributed(facts, run)
        if has_ranks and taint_of(cause.source) is not PER_WORKER and not ranks.is_read_in(cause.site):
            rank = "" if process or ranks.unknown_rank(facts, run) else facts.once(ranks.rank_code, run)
            return f"{code(stream.derive)} + {rank}" if stream.derive and rank else None  # All ranks draw alike.
    return code(stream.derive) or None


def _is_in_method(seed: Visit[Seed]) -> bool:
    """Protocols and `getattr` call methods in ways that are not counted, so any but a constructor may run again."""
    functions = (frame.function for frame in seed.context.stack if isinstance(frame, Call))
    return any(function.owner and not function.name.endswith("init__") for function in functions)


def give_seed(visit: Visit[Seed], text: str) -> Edit | None:
    """The edit that passes a seed to a call which has none."""
    seed = visit.effect
    row, site = seed.row, seed.site
    if "after" in row.seed_with and not (row.seed and seed.direct):
        return _after_assignment(visit, text)
    if "instead" in row.seed_with and seed.direct:
        return Replace(site, code(row.seed_with["instead"], seed=text))
    if "keyword" in row.seed_with and seed.direct:
        return SetArgument(site, row.seed_with["keyword"], None, code(row.seed_with["code"], seed=text))
    if row.seed and seed.direct:
        return set_argument(site, row, row.seed[0], text)
    parent = site.parent
    if row.seed and isinstance(parent, ast.keyword) and (parent.arg or "").endswith("factory"):
        argument = text if row.positional[:1] == row.seed[:1] else f"{row.seed[0]}={text}"
        return Replace(site, f"lambda: {site.text}({argument})")
    return None


def fixed_default(facts: Facts, run: Run, value: Const) -> Fix | None:
    """Give a number to the option or constant that is None, or negative, for want of a seed."""
    option = value.option
    number = free_number(facts, run, option.site.node if option else value.site and value.site.node)
    text = f'"{number}"' if option and option.textual else str(number)
    edit: Edit
    if value.site and isinstance(value.site.node, ast.Constant | ast.UnaryOp):
        edit = Replace(value.site, text)
    elif option and isinstance(option.site.node, ast.Call):
        edit = SetArgument(option.site, option.keyword, 1 if option.textual else None, text, bare=option.textual)
    else:
        return None
    return Fix(f"Make the seed {number} by default", (edit,), REPEATS, _shared_by(facts, run, value))


def _shared_by(facts: Facts, run: Run, value: Const) -> str:
    """Why streams that differ while this seed is None would be alike once it is a number."""
    fed = [
        seed for seed in run.trace.of(Seed) if type(seed.effect.source) is Const and _is_from(seed.effect.source, value)
    ]
    kinds = Counter(kind for seed in fed for kind in kinds_of(seed.effect))
    if any(seed.context.loops or seed.context.worker for seed in fed) or any(n > 1 for n in kinds.values()):
        return "several generators take this seed, and would give the same numbers"
    holder = value.site.statement.node if value.site else None
    name = value.option.name if value.option else dotted(holder.targets[0]) if isinstance(holder, ast.Assign) else ""
    takers: list[Site] = []
    for file in facts.files_of(run) if name else ():
        for call in (node for node in file.nodes_near(name) if isinstance(node, ast.Call)):
            given = [("", argument) for argument in call.args] + [(k.arg or "", k.value) for k in call.keywords]
            keywords = [key for key, node in given if dotted(node).endswith(f".{name}" if name.islower() else name)]
            if keywords and re.search(f"{RANDOMNESS.pattern}|Random ", f"{dotted(call.func)} {keywords[0]}", re.I):
                takers.append(Site(file, call))
    if any(isinstance(node, _LOOPS) for site in takers for node in site.file.ancestors(site.node)):
        return "a loop passes on this seed, and each pass would get the same numbers"
    blocks = Counter(
        (site.statement.parent, dotted(site.node.func)) for site in takers if isinstance(site.node, ast.Call)
    )
    if any(count > 1 for count in blocks.values()):
        return "several generators take this seed, and would give the same numbers"
    if ranks.is_distributed(facts, run) and not any(ranks.is_read_in(s.effect.site) for s in fed):
        if not any(ranks.is_read_in(site) for site in _sums_with(facts, run, name)):
            return SAME_ON_RANKS
    return ""


def _sums_with(facts: Facts, run: Run, name: str) -> list[Site]:
    nodes = ((file, node) for file in facts.files_of(run) if name for node in file.nodes_near(name))
    return [Site(file, node) for file, node in nodes if isinstance(node, ast.BinOp) and name in file.segment(node)]


def _is_from(source: Const, value: Const) -> bool:
    return source is value or (source.option is value.option if value.option else source.site == value.site)


def accept_zero(facts: Facts, gate: Gate) -> Fix | None:
    """`if seed:` becomes `if seed is not None:`."""
    site, parent = gate.site, gate.site.parent
    match site.node:
        case ast.UnaryOp(ast.Not(), ast.Name() | ast.Attribute() | ast.Subscript() | ast.Call() as seed):
            edit = Replace(site, f"{site.at(seed).text} is None")
        case ast.Compare(left, [ast.Gt() | ast.LtE() as op], [ast.Constant(0)]):
            edit = Replace(site, f"{site.at(left).text} {'>=' if isinstance(op, ast.Gt) else '<'} 0")
        case ast.Name() | ast.Attribute() | ast.Subscript() | ast.Call():
            edit = Replace(site, f"{site.text} is not None")
            is_test = isinstance(site.statement.node, ast.If) and site.statement.node.test is parent
            if isinstance(parent, ast.BoolOp) and not is_test:
                if isinstance(parent.op, ast.And) or len(parent.values) != 2:
                    return None
                other = site.at(parent.values[1]).text
                edit = Replace(site.at(parent), f"{site.text} if {site.text} is not None else {other}")
        case _:
            return None
    return Fix("Accept 0 as a seed", (edit,), REPEATS, "" if facts.is_once(gate.site.node) else REWINDS)


def _after_assignment(visit: Visit[Seed], text: str) -> Edit | None:
    """Seed an object where it gets its name, following it up through `return` statements and lambdas."""
    seed = visit.effect
    for site in (seed.site, *(frame.site for frame in reversed(visit.context.stack))):
        value: ast.AST = site.node
        while isinstance(outer := site.file.parent(value), ast.Call) and outer.args[:1] == [value]:
            value = outer  # Each wrapper takes the object as its first argument.
        if isinstance(outer, ast.Return | ast.Lambda):
            continue
        match site.statement.node:
            case ast.Assign([ast.Tuple(names)], ast.Tuple(values)) if value in values and len(names) == len(values):
                name = names[values.index(value)]
            case ast.Assign([name, *_], made) | ast.AnnAssign(name, _, made) if made is value:
                pass
            case _:
                return None
        if not isinstance(name, ast.Name | ast.Attribute):
            return None
        target = ".".join(filter(None, (site.at(name).text, seed.attribute)))
        return Insert(site.statement, (code(seed.row.seed_with["after"], target=target, seed=text),), after=True)
    return None


def seed_each(facts: Facts, run: Run, seed: Visit[Seed]) -> tuple[Edit, ...]:
    """Seed what a call makes for each of its callers. Nothing, unless that can be done for them all."""
    effect = seed.effect
    visits = [s for s in run.trace.of(Seed) if s.effect.site == effect.site and s.effect.attribute == effect.attribute]
    drawn = {draw.status.cause for draw in facts.draws(run)}
    texts = [(visit, seed_for(facts, run, visit)) for visit in visits if visit in drawn]
    edits = [give_seed(visit, text) if text else None for visit, text in texts]
    return tuple(dict.fromkeys(filter(None, edits))) if all(edits) else ()
