"""Code that is meant to seed a stream, and does not."""

import ast
import re
from collections.abc import Iterator

from d9mlint.analysis.effects import Draw, Gate, Misuse, Seed
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import REPEATS, Finding, Fix, Replace, code, shown, some
from d9mlint.checks.shared.facts import Cause, Facts, Gap, gate_of
from d9mlint.checks.shared.generators import REWINDS, accept_zero
from d9mlint.checks.shared.phrases import called, seed_call
from d9mlint.checks.shared.roots import free_number, roots_of
from d9mlint.checks.shared.seed_fixes import argument_of, at_start, beside_other_seeds


def check(facts: Facts) -> Iterator[Finding]:
    for run in facts.runs:
        for misuse in run.trace.of(Misuse):
            if misuse.effect.row.seeds:
                yield _not_called(facts, run, misuse).concerning(run, misuse)
        yield from _under_xla(facts, run)
    for gap in facts.gaps(Cause.MISTAKEN):
        assert gap.evidence is not None
        if isinstance(gap.evidence.effect, Seed) or gap.evidence.effect.how == "discarded":
            yield _wrong_call(facts, gap).concerning(gap.run, gap.first, gap.evidence)
    for run, gate, draw in _gates(facts):
        if gate.seed.value == 0:
            yield Finding(
                gate.site,
                f"The seed is 0, which `{gate.site.text}` takes for no seed",
                "Test the seed with `is not None`",
                some(accept_zero(facts, gate)),
            ).concerning(run, draw)


def _gates(facts: Facts) -> Iterator[tuple[Run, Gate, Visit[Draw]]]:
    for gap in facts.gaps(Cause.SKIPPED, Cause.DRAWN_SEED):
        gate = gap.evidence.effect if gap.evidence and gap.cause is Cause.SKIPPED else gap.first.effect.gate
        if gate:
            yield gap.run, gate, gap.first
    for run, seed, draw in facts.entropy_seeds:
        if gate := gate_of(seed.effect):
            yield run, gate, draw


def _not_called(facts: Facts, run: Run, visit: Visit[Misuse]) -> Finding:
    misuse = visit.effect
    site, statement = misuse.site, misuse.site.statement
    risk = "" if facts.is_once(site.node) else REWINDS
    if misuse.how == "uncalled":
        root = roots_of(facts, run).at(site, [visit])
        edit = Replace(site, f"{site.text}({root.text if root else free_number(facts, run, site.node)})")
        message = f"`{site.text}` is named but never called, so it seeds nothing"
        return Finding(site, message, "Call it with a seed", [Fix("Call it", (edit,), REPEATS, risk)])
    fixes = []
    if isinstance(statement.node, ast.Assign) and statement.node.targets == [site.node]:
        is_read = len(re.findall(rf"{re.escape(site.text)}\b(?!\()", site.file.text)) > 1
        is_number = not isinstance(statement.node.value, ast.Constant) or type(statement.node.value.value) is int
        if is_read or not is_number:
            risk = "other code reads the value" if is_read else "the value is not a whole number"
        edit = Replace(statement, f"{site.text}({site.at(statement.node.value).text})")
        fixes.append(Fix("Call it", (edit,), REPEATS, risk))
    message = f"Assigning to `{site.text}` replaces the function and seeds nothing"
    return Finding(site, message, f"Call it: `{site.text}(seed)`", fixes)


def _wrong_call(facts: Facts, gap: Gap) -> Finding:
    assert gap.evidence is not None
    effect, draw = gap.evidence.effect, gap.first.effect
    fixes = some(at_start(facts, [gap]))
    if isinstance(effect, Seed):
        fixes[:0] = some(beside_other_seeds(facts, [gap], [gap.evidence]))
        lapse = "does not seed"
    else:
        argument = argument_of(effect.site, effect.row, effect.row.seed)
        if argument and facts.is_once(effect.site.node):
            call = code(gap.seeder.seed_code, seed=argument.text)
            fixes.insert(0, Fix(f"Use `{shown(call)}`", (Replace(effect.site, call),), REPEATS))
        lapse = "makes a generator that is thrown away, and does not seed"
    return Finding(
        effect.site,
        f"{called(effect)} {lapse} {gap.seeder.title}, which {called(draw)} draws from at {draw.site.place}",
        f"Call {seed_call(gap.seeder)}",
        fixes,
    )


def _under_xla(facts: Facts, run: Run) -> Iterator[Finding]:
    reported = set()
    for draw in facts.draws(run):
        row = draw.effect.row
        if "xla" in draw.context.scopes and row.draws == "tensorflow" and row.library.library == "tensorflow":
            function = draw.context.stack[-1:]
            if function not in reported:
                reported.add(function)
                yield Finding(
                    draw.effect.site,
                    f"XLA compiles {called(draw.effect)} to a generator of its own, which ignores TensorFlow's seeds",
                    "Use `tf.random.stateless_*` or a seeded `tf.random.Generator`, or drop `jit_compile`",
                ).concerning(run, draw)
