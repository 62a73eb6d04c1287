"""A seed that differs between runs: the clock, a process id, `hash(str)`, None, or an option that defaults to one."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from d9mlint.analysis.effects import Gate, Seed
from d9mlint.analysis.flow import SEEDED, Visit, entropy_in
from d9mlint.analysis.names import dotted
from d9mlint.analysis.program import Run
from d9mlint.analysis.values import Const, Entropy, Value
from d9mlint.checks.finding import REPEATS, Edit, Finding, Fix, Remove, Replace, code, some
from d9mlint.checks.shared import ranks
from d9mlint.checks.shared.facts import Cause, Facts, gate_of, is_parameter_default, seed_expression
from d9mlint.checks.shared.generators import fixed_default, give_seed, is_rewound, seed_for
from d9mlint.checks.shared.groups import seed_in_group
from d9mlint.checks.shared.hashes import stable_hash
from d9mlint.checks.shared.phrases import called
from d9mlint.checks.shared.placement import runs_at_most_once
from d9mlint.checks.shared.resets import is_same_again
from d9mlint.checks.shared.roots import free_number
from d9mlint.checks.shared.seed_fixes import argument_of, at_start, kinds_of
from d9mlint.checks.shared.settings import written_at
from d9mlint.source.files import Site

_HELP = "Use a fixed seed by default, and pass another one for a run that should differ"


def check(facts: Facts) -> Iterator[Finding]:
    for gap in facts.gaps(Cause.SKIPPED):
        assert gap.evidence is not None
        gate: Gate = gap.evidence.effect
        if gate.seed.value != 0:
            default = fixed_default(facts, gap.run, gate.seed) if facts.is_once(gate.site.node) else None
            message = f"The seed {_default(gate.seed)}, so seeding is skipped and {called(gap.first.effect)} varies"
            skipped = [other for other in facts.gaps(Cause.SKIPPED) if other.evidence is gap.evidence]
            fixes = some(default) if default and default.path in facts.program.project.named else []
            fixes = some(facts.once(seed_in_group, gap.run)) or fixes
            if not (written_at(gate.seed) or (fixes and not fixes[0].risk)):  # A second seed would hide the setting.
                fixes += some(at_start(facts, skipped))
            finding = _at_setting(facts, gate.seed, Finding(gate.site, message, _HELP, fixes), "seeding is skipped")
            yield finding.concerning(gap.run, gap.first, gap.evidence)
    for gap in facts.gaps(Cause.DRAWN_SEED):
        assert gap.evidence is not None
        draw = gap.first.effect
        if not (draw.gate and draw.gate.seed.value == 0):
            fixes = _mend_origin(facts, gap.run, gap.evidence, draw.site, draw.gate)
            message = f"The seed is drawn by {called(draw)}, which nothing has seeded"
            if draw.gate and written_at(draw.gate.seed):
                message = f"The seed {_default(draw.gate.seed)}, so {called(draw)} draws one from an unseeded stream"
            yield Finding(draw.site, message, _HELP, fixes).concerning(gap.run, gap.first, gap.evidence)
    for run, seed, visit in (*facts.entropy_seeds, *_in_libraries(facts)):
        gate_taken = gate_of(seed.effect)
        is_plain_generator = seed.effect.made and seed.effect.source is None
        if not is_plain_generator and not (gate_taken and gate_taken.seed.value == 0):
            yield _from_entropy(facts, run, seed).concerning(run, seed, visit)


def _in_libraries(facts: Facts) -> Iterator[tuple[Run, Visit[Seed], None]]:
    """A library's caller draws next, so there a global stream's seed is wrong with no draw in sight."""
    for run in facts.runs:
        for seed in run.trace.of(Seed) if run.entry is None else ():
            source = seed.effect.source
            if not seed.effect.made and source and entropy_in(source) and not gate_of(seed.effect):
                yield run, seed, None


def _at_setting(facts: Facts, seed: Value | None, finding: Finding, result: str) -> Finding:
    """A seed that a settings file gives is reported there. JSON has no comments, so one in the code counts too."""
    site = written_at(seed)
    if site is None or facts.is_suppressed(finding.site, "entropy-seed"):
        return finding
    assert type(seed) is Const
    message = f"The seed {_in_file(seed)}, so {result} at {finding.site.place}"
    return replace(finding, site=site, message=message, related={finding.site.file.path})


def _in_file(seed: Const) -> str:
    if seed.site is None:
        return f"`{seed.option.name if seed.option else 'seed'}` is missing"
    return f"is `{seed.site.text}`" if seed.site.text else "is empty"


def _default(value: Const) -> str:
    if written := written_at(value):
        return f"{_in_file(value)} ({written.place})"
    site = value.option.site if value.option else value.site
    return f"{'defaults to' if value.option else 'is'} {value.value}" + (f" ({site.place})" if site else "")


def _from_entropy(facts: Facts, run: Run, seed: Visit[Seed]) -> Finding:
    effect, source = seed.effect, seed.effect.source
    entropy = entropy_in(source) if source else None
    if effect.row.entropy:
        message = f"{called(effect)} reseeds from entropy; it does not read the seed"
        return Finding(effect.site, message, "Seed with a fixed number", _mend_reseed(facts, run, seed))
    if entropy:
        fixes = _mend_hash(entropy) if entropy.hashed else _mend_origin(facts, run, seed, entropy.site, entropy.gate)
        message = f"The seed of {called(effect)} comes from `{entropy.site.text}`, which differs between runs"
        return Finding(effect.site, message, _HELP, fixes)
    lapse = (
        f"The seed of {called(effect)} {_default(source)}" if type(source) is Const else f"{called(effect)} has no seed"
    )
    finding = Finding(effect.site, f"{lapse}, so it takes fresh entropy", _HELP, _mend_none(facts, run, seed))
    return _at_setting(facts, source, finding, f"{called(effect)} takes fresh entropy")


def _fix(edit: Edit | None) -> list[Fix]:
    return [Fix("Use a fixed seed", (edit,), REPEATS)] if edit else []


def _mend_origin(facts: Facts, run: Run, seed: Visit[Seed], origin: Site, gate: Gate | None) -> list[Fix]:
    effect = seed.effect
    is_once = facts.is_once(effect.site.node)
    if gate and is_once and (default := fixed_default(facts, run, gate.seed)):
        return [default]
    expression = seed_expression(origin, effect)
    argument = argument_of(effect.site, effect.row, effect.row.seed) if effect.direct else None
    if expression and expression != argument and (is_once or runs_at_most_once(origin)):
        # The variable or default that takes this value is the program's seed: it only has to be fixed.
        if not (seed.context.process or (seed.context.loops and run.entry)):
            rank = facts.once(ranks.rank_code, run) if run.entry and not ranks.is_read_in(effect.site) else ""
            number = str(free_number(facts, run, origin.node))
            is_alone = isinstance(expression.parent, ast.Assign | ast.AnnAssign | ast.keyword | ast.Return | ast.Call)
            ranked = f"{number} + {rank}" if is_alone else f"({number} + {rank})"
            return _fix(Replace(expression, ranked if rank else number))
    if expression and not is_once and runs_at_most_once(origin) and not seed.context.process:
        return _fix(Replace(expression, str(free_number(facts, run, origin.node))))
    if removal := _without_reseeding(facts, run, seed) if expression == argument else None:
        return [removal]
    target = expression or argument
    text = seed_for(facts, run, seed, target) if target else None
    if not (target and text):
        return []
    is_shared = not expression and _is_shared(facts, run, effect, target)
    risk = f"calls that share `{target.text}` would get different seeds" if is_shared else ""
    return [replace(fix, risk=risk) for fix in _fix(Replace(target, text))]


def _is_shared(facts: Facts, run: Run, seed: Seed, argument: Site) -> bool:
    """Whether a stored number gives several streams, or one stream several times, the same draws."""
    if dotted(argument.node)[:1] in ("", ".") or isinstance(argument.node, ast.Call):
        return False
    others = (other.effect for other in run.trace.of(Seed) if other.effect.site != seed.site)
    is_given_twice = any(other.source is seed.source and kinds_of(other) == kinds_of(seed) for other in others)
    return is_given_twice or is_same_again(facts, argument)


def _without_reseeding(facts: Facts, run: Run, seed: Visit[Seed]) -> Fix | None:
    """A global stream that is reseeded again and again can as well go on. Seeds drawn from it would come to cycle."""
    effect, statement = seed.effect, seed.effect.site.statement
    is_global = (
        effect.direct and all(stream.name for stream in effect.streams) and isinstance(effect.site.parent, ast.Expr)
    )
    if not is_global or facts.is_once(effect.site.node) or seed.context.worker or run.entry is None:
        return None
    block = getattr(statement.parent, "body", [])
    if statement.node not in block or len(block) < 2 or any(is_rewound(facts, run, seed, s) for s in effect.streams):
        return None
    return Fix(f"Remove `{statement.text}`", (Remove(statement),), REPEATS)


def _mend_hash(entropy: Entropy) -> list[Fix]:
    stable = stable_hash(entropy.site, is_text=False)
    return [Fix("Use a checksum, which is not salted", (Replace(entropy.site, stable),), REPEATS)] if stable else []


def _mend_reseed(facts: Facts, run: Run, seed: Visit[Seed]) -> list[Fix]:
    effect = seed.effect
    stream = effect.streams[0]
    was_seeded = stream in seed.state and seed.state[stream].kind == SEEDED
    if (method := effect.row.seed_with.get("method")) and effect.direct:
        text = seed_for(facts, run, seed) if isinstance(effect.site.parent, ast.Expr) else None
        return _fix(Replace(effect.site, f"{effect.site.text.rpartition('.')[0]}.{method}({text})")) if text else []
    if effect.direct and (was_seeded or not isinstance(effect.site.parent, ast.Expr)):
        return _fix(give_seed(seed, ""))
    text = seed_for(facts, run, seed) if effect.direct and stream.seed_code else None
    return _fix(Replace(effect.site, code(stream.seed_code, seed=text))) if text else []


def _mend_none(facts: Facts, run: Run, seed: Visit[Seed]) -> list[Fix]:
    effect, source = seed.effect, seed.effect.source
    argument = argument_of(effect.site, effect.row, effect.row.seed) if effect.direct else None
    is_once = facts.is_once(effect.site.node)
    fixes = []
    if (
        type(source) is Const
        and is_once
        and (not is_parameter_default(source) or source.option or _may_change_default(facts, source))
    ):
        fixes += some(fixed_default(facts, run, source))
    is_written = source is None or (argument and isinstance(argument.node, ast.Constant))
    if removal := _without_reseeding(facts, run, seed):
        if is_written:
            return [removal]
        if argument and dotted(argument.node)[:1] not in ("", ".") and (guarded := _only_if_given(argument)):
            return [*fixes, Fix(f"Seed only if `{argument.text}` is given", guarded, REPEATS)]
    if text := seed_for(facts, run, seed):
        if is_written:
            fixes += _fix(give_seed(seed, text))
        elif argument and isinstance(argument.node, ast.Name | ast.Attribute | ast.Subscript):
            fixes += _fix(Replace(argument, f"{text} if {argument.text} is None else {argument.text}"))
    return fixes


def _only_if_given(seed: Site) -> tuple[Edit, ...]:
    """Put the seed call under a test, together with those next to it that take the same seed."""
    statement, lines = seed.statement, seed.file.lines
    block: list[ast.stmt] = getattr(statement.parent, "body", [])

    def is_alike(node: ast.stmt) -> bool:
        return lines[node.lineno - 1].strip().partition("  #")[0] == (text := seed.at(node).text) and bool(
            re.fullmatch(rf"[\w.]*seed\w*\({re.escape(seed.text)}\)", text)
        )

    calls = next(
        (run for alike, group in groupby(block, is_alike) if statement.node in (run := list(group)) and alike), []
    )
    indent = lines[statement.node.lineno - 1][: statement.node.col_offset]
    step = "\t" if "\t" in indent else "    "
    texts = [f"{step}{seed.at(call).text}" for call in calls]
    if not texts:
        return ()
    texts[0] = f"if {seed.text} is not None:\n{indent}{texts[0]}"
    return tuple(Replace(seed.at(call), text) for call, text in zip(calls, texts, strict=True))


def _may_change_default(facts: Facts, default: Const) -> bool:
    """A parameter's default may change if it is a seed by name, and no caller outside the project can rely on it."""
    assert default.site is not None
    file, (start, _) = default.site.file, default.site.file.span(default.site.node)
    is_seed = re.search(
        r"(seed|random_state)\w*(:[^=]*)?\s*=\s*$", file.text[max(start - 80, 0) : start], re.IGNORECASE
    )
    return bool(is_seed) and not facts.program.modules.is_package(file.path.parent)
