"""A draw that comes before the seed call."""

import ast
from collections.abc import Iterator

from d9mlint.analysis.effects import Call, Seed
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.names import SEED, dotted
from d9mlint.checks.facts import Cause, Facts, Gap
from d9mlint.checks.finding import Finding, Fix, Insert, Remove, some
from d9mlint.checks.seeding import REPEATS, at_start
from d9mlint.checks.wording import called, seed_call
from d9mlint.source.files import Site


def check(facts: Facts) -> Iterator[Finding]:
    for gap in facts.gaps(Cause.LATE):
        entry, draw, seed = gap.run.entry, gap.first, gap.evidence
        assert entry is not None and seed is not None
        yield Finding(
            draw.effect.site,
            f"{called(draw.effect)} draws from {gap.seeder.title} before {called(seed.effect)} seeds it "
            f"at {seed.effect.site.place}",
            f"Call {seed_call(gap.seeder)} before this line runs in `{entry.name}`",
            some(_move(facts, gap, seed), at_start(facts, [gap])),
            subject=f"{gap.stream.name} in {entry.name}",
        ).concerning(gap.run, draw, seed)


def _move(facts: Facts, gap: Gap, seed: Visit[Seed]) -> Fix | None:
    """Move the seed call up its block. Where that cannot be done, an earlier call gets a seed of its own."""
    others = [v for v in gap.run.trace.of(Seed) if v is not seed and set(v.effect.streams) & set(seed.effect.streams)]
    if seed.effect.row.implicit or others or not facts.is_once(seed.effect.site.node):
        return None
    first = gap.first
    seed_path = [*(frame.site for frame in seed.context.stack), seed.effect.site]
    draw_path = [*(frame.site for frame in first.context.stack), first.effect.site]
    depth = next((i for i, pair in enumerate(zip(seed_path, draw_path, strict=False)) if pair[0] != pair[1]), None)
    if depth is None or not all(isinstance(frame, Call) for frame in first.context.stack[depth:]):
        return None
    call, statement = seed_path[depth], seed_path[depth].statement
    if not (isinstance(call.node, ast.Call) and call.parent is statement.node and isinstance(statement.node, ast.Expr)):
        return None
    block: list[ast.stmt] = getattr(statement.parent, "body", [])
    target = next((n for n in (draw_path[depth].node, *call.file.ancestors(draw_path[depth].node)) if n in block), None)
    if statement.node not in block or not isinstance(target, ast.stmt) or not SEED.search(dotted(call.node.func)):
        return None
    passed = block[block.index(target) : block.index(statement.node)]
    if not passed or _needs(call, passed):
        return None
    return Fix(f"Move `{call.text}` up", (Insert(call.at(target), (call.text,)), Remove(statement)), REPEATS)


def _needs(call: Site, passed: list[ast.stmt]) -> bool:
    """Whether the call reads a name that these statements may set, or change through an attribute or a method."""
    function = call.node.func if isinstance(call.node, ast.Call) else call.node
    callee = dotted(function).partition(".")[0]
    reads = {node.id for node in ast.walk(call.node) if isinstance(node, ast.Name)}
    for node in (node for statement in passed for node in ast.walk(statement)):
        if isinstance(node, ast.alias | ast.FunctionDef | ast.ClassDef):
            if (getattr(node, "asname", None) or node.name).partition(".")[0] in reads:
                return True
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in reads:
            return True
        elif isinstance(node, ast.Attribute | ast.Subscript):
            is_change = isinstance(node.ctx, ast.Store) or isinstance(call.file.parents[node], ast.Call)
            if is_change and dotted(node.value).partition(".")[0] in reads - {callee}:
                if isinstance(node.ctx, ast.Store) or getattr(call.file.parents[node], "func", None) is node:
                    return True
    return False
