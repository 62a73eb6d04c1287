"""A draw that comes before the seed call."""

import ast
from collections.abc import Iterator

from d9mlint.analysis.effects import Call, Seed, SeedVariable
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.names import SEED, dotted
from d9mlint.analysis.values import Const
from d9mlint.checks.finding import REPEATS, Finding, Fix, Insert, Remove, some
from d9mlint.checks.shared.facts import Cause, Facts, Gap
from d9mlint.checks.shared.phrases import called, seed_call
from d9mlint.checks.shared.seed_fixes import at_start
from d9mlint.source.files import Site


def check(facts: Facts) -> Iterator[Finding]:
    for gap in facts.gaps(Cause.LATE):
        if not (reported := facts.as_reported(gap, "late-seed")):
            continue
        entry, draw, seed = gap.run.entry, reported.first, gap.evidence
        assert entry is not None and seed is not None
        finding = Finding(
            draw.effect.site,
            f"{called(draw.effect)} draws from {reported.title} before {called(seed.effect)} seeds it "
            f"at {seed.effect.site.place}",
            f"Call {seed_call(gap.seeder)} before this line runs in `{entry.name}`",
            some(_move(facts, gap, seed), at_start(facts, [gap])),
            subject=f"{gap.stream.name} in {entry.name}",
        ).concerning(gap.run, draw, seed)
        yield facts.standing_for(finding, reported.draws, "late-seed")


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
    if not passed or not _can_run_earlier(gap, seed, call, passed):
        return None
    return Fix(f"Move `{call.text}` up", (Insert(call.at(target), (call.text,)), Remove(statement)), REPEATS)


def _can_run_earlier(gap: Gap, seed: Visit[Seed], call: Site, passed: list[ast.stmt]) -> bool:
    """Its arguments are constants or already hold their value, and nothing that it names is bound on the way."""
    assert isinstance(call.node, ast.Call)
    source = seed.effect.source
    earlier = (visit.effect for visit in gap.run.trace.of(SeedVariable) if visit.index < gap.first.index)
    ready = {variable.text for variable in earlier if type(source) is Const and variable.value == source.value}
    arguments = (*call.node.args, *(keyword.value for keyword in call.node.keywords))
    if not all(isinstance(argument, ast.Constant) or call.at(argument).text in ready for argument in arguments):
        return False
    helpers = [frame.function.node for frame in seed.context.stack if isinstance(frame, Call)]
    helpers = [node for node in helpers if node not in call.file.ancestors(call.node)]
    reads = {node.id for code in (call.node, *helpers) for node in ast.walk(code) if isinstance(node, ast.Name)}
    bound = set()
    for node in (node for statement in passed for node in ast.walk(statement)):
        if isinstance(node, ast.alias | ast.FunctionDef | ast.ClassDef):
            bound.add((getattr(node, "asname", None) or node.name).partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bound.add(node.id)
    # A helper with no arguments may read its seed from state that the statements passed over fill in.
    return reads.isdisjoint(bound) and bool(arguments)
