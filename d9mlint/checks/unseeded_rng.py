"""A draw from a global stream that an entry point never seeds, or seeds on some paths only."""

from collections.abc import Iterator

from d9mlint.checks.finding import Finding
from d9mlint.checks.shared.burden import is_assumed
from d9mlint.checks.shared.facts import Cause, Facts
from d9mlint.checks.shared.phrases import called, draws_from, seed_call
from d9mlint.checks.shared.seed_fixes import seed_fixes


def check(facts: Facts) -> Iterator[Finding]:
    for gap in facts.gaps(Cause.NEVER, Cause.SOME_PATHS):
        if not (reported := facts.as_reported(gap, "unseeded-rng")):
            continue
        entry, draw = gap.run.entry, reported.first
        assert entry is not None
        lapse = "seeds on some paths only" if gap.cause is Cause.SOME_PATHS else "never seeds"
        if entry.is_task:
            lapse = "does not seed for itself"
        via = "runs in workers seeded from" if draw.is_derived else draws_from(draw.effect)
        if is_assumed(draw.effect):
            via = "trains through code that could not be seen, and that may draw from"
        finding = Finding(
            draw.effect.site,
            f"{called(draw.effect)} {via} {reported.title}, which `{entry.name}` {lapse}",
            f"Call {seed_call(gap.seeder)} once, at the start of `{entry.name}`",
            seed_fixes(facts, gap),
            subject=f"{gap.stream.name} in {entry.name}",
        ).concerning(gap.run, draw, gap.evidence)
        yield facts.standing_for(finding, reported.draws, "unseeded-rng")
