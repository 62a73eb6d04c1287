"""A generator, sampler or environment that takes its own entropy and ignores the global seed."""

from collections.abc import Iterator

from d9mlint.analysis.effects import Draw, Import, Seed
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import Finding, Fix, SetArgument, code, shown, some
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.generators import fixed_default, give_seed, seed_for
from d9mlint.checks.shared.seeding import REPEATS
from d9mlint.checks.shared.wording import called


def check(facts: Facts) -> Iterator[Finding]:
    for run, seed, draw in facts.entropy_seeds:
        effect = seed.effect
        if not effect.made or effect.source is not None or (effect.gate and effect.gate.seed.value == 0):
            continue
        if run.entry is None and any(isinstance(frame, Import) for frame in seed.context.stack):
            continue  # A library's module-level generator is its caller's to seed.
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
        elif edit := give_seed(seed, text):
            fixes.append(Fix(f"Seed it with `{shown(text)}`", (edit,), REPEATS))
    return fixes
