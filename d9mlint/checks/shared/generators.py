"""Fixes that give one seed call, or one generator, a seed in place of entropy."""

import ast

from d9mlint.analysis.effects import Call, Gate, Seed, SeedVariable
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.program import Run
from d9mlint.analysis.values import Const
from d9mlint.checks.finding import Edit, Fix, Insert, Replace, SetArgument, code
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.placement import Place, with_variable
from d9mlint.checks.shared.seeding import REPEATS, fresh_seed, is_seeded_alike, seed_text, set_argument
from d9mlint.source.files import Site

REWINDS = "the call runs repeatedly, and would give the same numbers each time"


def seed_for(facts: Facts, run: Run, seed: Visit[Seed], site: Site | None = None) -> str | None:
    """Code for a seed at this call: a number if it runs once, else a draw from a global stream.

    None where each worker needs a seed of its own and there is none to be had.
    """
    effect, context = seed.effect, seed.context
    site = site or effect.site
    if effect.row.does == "seeder":
        # It tells the ranks apart by itself, and needs the same seed on all of them.
        is_on_ranks = context.process and context.process.spawn.kind == "rank" and not context.loops
        if not (facts.is_once(effect.site.node) or is_on_ranks):
            return None
        return seed_text(facts, run, (site.node, effect.attribute), Place(site.statement))
    named = [stream.base for stream in effect.streams if stream.name]
    is_distributed = bool(run.trace.marks("distributed"))
    if facts.is_once(effect.site.node) and not is_distributed and not _is_in_method(seed):
        place = Place(site.statement)
        moved = with_variable(facts, run, [seed], place) if run.trace.of(SeedVariable) and effect.made else place
        is_in_scope = moved.site == place.site or moved.site.parent is place.site.parent
        return seed_text(facts, run, (site.node, effect.attribute), moved if is_in_scope else place, named)
    for worker in context.workers():
        is_process = worker is context.process
        if (
            (worker.is_one_of_several if is_process else worker.many)
            and worker.spawn.kind != "loader"
            and not (worker.spawn.number and is_process)
        ):
            return None
    stream = named[0] if named else facts.tables.streams[effect.row.derive_from]
    cause = seed.state[stream].cause if stream in seed.state else None
    is_rewound = cause and type(cause.effect.source) is Const and not facts.is_once(cause.effect.site.node)
    return code(stream.derive) if stream.derive and not (is_rewound or is_seeded_alike(run, seed, stream)) else None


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
    number = fresh_seed(facts, run, option.site.node if option else value.site and value.site.node)
    text = f'"{number}"' if option and option.textual else str(number)
    edit: Edit
    if value.site and isinstance(value.site.node, ast.Constant | ast.UnaryOp):
        edit = Replace(value.site, text)
    elif option and isinstance(option.site.node, ast.Call):
        edit = SetArgument(option.site, option.keyword, 1 if option.textual else None, text, bare=option.textual)
    else:
        return None
    return Fix(f"Make the seed {number} by default", (edit,), REPEATS)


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
    """Seed an object where it gets its name, following it up through `return` statements."""
    seed = visit.effect
    for site in (seed.site, *(frame.site for frame in reversed(visit.context.stack))):
        statement = site.statement.node
        value = statement.value if isinstance(statement, ast.Assign | ast.Return) else None
        while value is not site.node and isinstance(value, ast.Call) and value.args:
            value = value.args[0]  # Each wrapper takes the object as its first argument.
        if value is not site.node:
            return None
        if isinstance(statement, ast.Assign):
            if not isinstance(statement.targets[0], ast.Name | ast.Attribute):
                return None
            target = ".".join(filter(None, (site.at(statement.targets[0]).text, seed.attribute)))
            return Insert(site.statement, (code(seed.row.seed_with["after"], target=target, seed=text),), after=True)
    return None
