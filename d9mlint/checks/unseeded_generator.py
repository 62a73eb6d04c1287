"""A generator, sampler or environment that takes its own entropy and ignores the global seed."""

import ast
from collections.abc import Iterator

from d9mlint.analysis.effects import Draw, Import, Seed
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.program import Run
from d9mlint.analysis.values import FunctionNode
from d9mlint.checks.finding import REPEATS, Edit, Finding, Fix, Insert, Replace, SetArgument, code, shown, some
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.generators import fixed_default, seed_each, seed_for
from d9mlint.checks.shared.phrases import called
from d9mlint.checks.shared.resets import dropped_seed
from d9mlint.checks.shared.threads import is_kept_by_pool


def check(facts: Facts) -> Iterator[Finding]:
    for run, seed, draw in facts.entropy_seeds:
        effect = seed.effect
        if not effect.made or effect.source is not None or (effect.gate and effect.gate.seed.value == 0):
            continue
        if run.entry is None and any(isinstance(frame, Import) for frame in seed.context.stack):
            continue  # A library's module-level generator is its caller's to seed.
        if is_kept_by_pool(run, seed):
            continue  # A seed would not help, and `worker-rng` says what does.
        if dropped := dropped_seed(facts, run, seed):
            yield dropped.concerning(run, seed, draw)
            continue
        subject = f"The `{effect.attribute}` of {called(effect)}" if effect.attribute else called(effect)
        yield Finding(
            effect.site,
            f"{subject} has a generator of its own that nothing seeds; a global seed does not reach it",
            _help(effect),
            _fixes(facts, run, seed, draw),
            subject=effect.attribute,
        ).concerning(run, seed, draw)


def _help(seed: Seed) -> str:
    how = seed.row.seed_with
    if template := how.get("after") or how.get("instead"):
        return f"Call `{shown(code(template, target=seed.attribute or 'env', seed='seed'))}`"
    if "keyword" in how:
        return f"Pass `{how['keyword']}={shown(code(how['code'], seed='seed'))}`"
    is_keyword = seed.row.seed and seed.row.seed[:1] != seed.row.positional[:1]
    return f"Pass it `{seed.row.seed[0]}=`" if is_keyword else "Pass it a seed"


def _fixes(facts: Facts, run: Run, seed: Visit[Seed], draw: Visit[Draw]) -> list[Fix]:
    effect = seed.effect
    gate = effect.gate if effect.gate and effect.gate.seed.option and facts.is_once(effect.site.node) else None
    fixes = some(fixed_default(facts, run, gate.seed)) if gate else []
    if text := seed_for(facts, run, seed):
        first = draw.effect
        takes_seed = first.name.endswith(".reset") and ".reset(" in effect.row.seed_with.get("after", "")
        is_first_reset = takes_seed and first.direct and facts.is_once(first.site.node)
        if is_first_reset and not draw.context.arms and first.site.statement.parent is effect.site.statement.parent:
            fixes.append(Fix("Seed the first reset", (SetArgument(first.site, "seed", None, text),), REPEATS))
        elif not facts.is_once(effect.site.node) and (edits := _in_factory(effect, text)):
            fixes.append(Fix(f"Seed it with `{shown(text)}` as it is made", edits, REPEATS))
        elif edits := seed_each(facts, run, seed):
            fixes.append(Fix(f"Seed it with `{shown(text)}`", edits, REPEATS))
    return fixes


def _in_factory(seed: Seed, text: str) -> tuple[Edit, ...]:
    """`return make()` names its object, to seed it for every caller."""
    statement, template = seed.site.statement, seed.row.seed_with.get("after")
    if not (template and isinstance(statement.node, ast.Return) and statement.node.value and not seed.row.seed):
        return ()
    made, value = seed.site.at(statement.node.value), statement.node.value
    while value is not seed.site.node and isinstance(value, ast.Call) and value.args:
        value = value.args[0]  # Each wrapper takes the object as its first argument.
    function = next(node for node in seed.site.file.ancestors(made.node) if isinstance(node, FunctionNode))
    taken = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
    name = next((name for name in ("env", "seeded_env") if name not in taken), None)
    if value is not seed.site.node or name is None:
        return ()
    seeding = code(template, target=".".join(filter(None, (name, seed.attribute))), seed=text)
    return Insert(statement, (f"{name} = {made.text}", seeding)), Replace(made, name)
