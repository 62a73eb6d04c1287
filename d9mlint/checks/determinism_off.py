"""Code that reaches an op which varies on its device, while the deterministic mode is off or weakened."""

from collections.abc import Iterator
from typing import Any

from d9mlint.analysis.effects import Misuse, Op, Switch
from d9mlint.analysis.flow import UNKNOWN, Visit
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import Finding, Fix, Replace, code, shown, some
from d9mlint.checks.shared.availability import can_import_d9m
from d9mlint.checks.shared.benchmarks import only_measures_time
from d9mlint.checks.shared.burden import is_assumed
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.gradients import is_frozen
from d9mlint.checks.shared.guard_fixes import SLOWER, awaiting, draws_in_maps, enable, lacks_tensorflow_seed, refused
from d9mlint.checks.shared.kernels import TITLES, can_substitute, is_ever_on, live_ops, mend, settings_of, switch_at
from d9mlint.checks.shared.phrases import called
from d9mlint.checks.shared.placement import start_of_program
from d9mlint.checks.shared.settings import in_settings
from d9mlint.source.files import Site

_RULE = "determinism-off"


def check(facts: Facts) -> Iterator[Finding]:
    for run in facts.runs:
        if run.entry is None or only_measures_time(run):  # The mode is the program's to set, not a library's.
            continue
        ops = live_ops(facts, run)
        for framework in TITLES:
            own = [op for op in ops if op.effect.row.library.framework == framework]
            yield from _for_framework(facts, run, framework, own)


def _for_framework(facts: Facts, run: Run, framework: str, ops: list[Visit[Op]]) -> Iterator[Finding]:
    mode = f"{framework}.mode"
    stops = (
        [op for op in refused(facts, run) if op.row.library.framework == framework] if ops or run.trace.workers else []
    )
    varying: list[Visit[Any]] = []
    for op in ops:
        row = op.effect.row
        if row.cudnn and (benchmark := switch_at(run, op, "torch.benchmark")).kind == "on" and benchmark.cause:
            yield _weakened(benchmark.cause.effect, op, []).concerning(run, op, benchmark.cause)
        if is_frozen(run, op.effect):
            continue
        status = switch_at(run, op, mode)
        is_mended = status.kind in ("on", UNKNOWN) or (status.kind == "warn" and _survives_warn_only(op))
        if is_mended or (row.cudnn and switch_at(run, op, "torch.cudnn").kind in ("on", UNKNOWN)):
            continue
        if status.cause and status.cause.effect.row.mend:
            finding = _weakened(status.cause.effect, op, stops)
            if not finding.fixes and can_import_d9m(facts, framework):  # It keeps the mode on.
                finding.fixes += some(enable(facts, run, op.context.process))
            yield finding.concerning(run, op, status.cause)
        elif row.strict == "mends":
            varying.append(op)
    if framework == "tensorflow" and not is_ever_on(run, mode):
        varying += draws_in_maps(facts, run)
    varying.sort(key=lambda visit: (is_assumed(visit.effect), visit.index))
    if shown_at := facts.from_first_unsuppressed(run, varying, _RULE) if varying else []:
        finding = _never_set(facts, run, framework, shown_at, stops).concerning(run, shown_at[0])
        yield facts.standing_for(finding, shown_at, _RULE)


def _survives_warn_only(op: Visit[Op]) -> bool:
    """`warn_only` still picks the deterministic kernel where there is one, except for attention."""
    return op.effect.row.strict != "raises" and "attention" not in op.effect.row.op


def _weakened(switch: Switch, op: Visit[Op], stops: list[Op]) -> Finding:
    if switch.switch == "torch.benchmark":
        message = "`cudnn.benchmark` picks convolution kernels by timing, so the choice varies between runs"
    else:
        state = "only warns" if switch.position == "warn" else "is turned off"
        message = f"Deterministic mode {state} here, so {called(op.effect)} at {op.effect.site.place} may vary"
    fixes = [awaiting(fix, stops) for fix in some(mend(switch, SLOWER))]
    for name, literal in switch.literals.items():
        if in_settings(literal):
            return _at_setting(literal, switch.row.mend[name], message, stops)
    return Finding(switch.site, message, f"Use {settings_of(switch)}{_first(stops)}", fixes)


def _at_setting(site: Site, value: str, message: str, stops: list[Op]) -> Finding:
    fix = Fix(f"Set it to {value.lower()}", (Replace(site, value),), SLOWER)
    return Finding(site, message, f"{fix.title}{_first(stops)}", [awaiting(fix, stops)])


def _never_set(facts: Facts, run: Run, framework: str, visits: list[Visit[Any]], stops: list[Op]) -> Finding:
    assert run.entry is not None
    effect, title = visits[0].effect, TITLES[framework]
    if not isinstance(effect, Op):
        problem = f"{called(effect)} draws in a parallel `map`, where timing decides which item gets which number"
    elif is_assumed(effect):
        problem = f"{called(effect)} trains a model that could not be seen, whose kernels may vary on a GPU"
    else:
        problem = f"{called(effect)} may vary on {'several CPU threads' if effect.row.device == 'cpu' else 'a GPU'}"
    subject = f"{framework} in {run.entry.name}"
    lines = [code(line) for line in facts.tables.switch(framework)]
    if not lines:
        pinned = ".".join(map(str, facts.tables.version(framework)[:3]))
        bounds = [switch.get("versions", "") for switch in facts.tables.libraries[framework].switch]
        oldest, newest = (bound.partition(",")[0].lstrip(">=") for bound in (bounds[-1], bounds[0]))
        message = f"{problem}, and {title} {pinned}, which the project pins, has no determinism control"
        advice = f"Upgrade {title}: {oldest} has the first switch, for cuDNN only, and {newest} has a full mode"
        return Finding(effect.site, message, advice, subject=subject)
    for mark in run.trace.marks("mode-setting")[:1]:
        value = str(not getattr(mark.effect.site.node, "value", None))
        message = f"This leaves the deterministic mode off, and {problem} ({effect.site.place})"
        return _at_setting(mark.effect.site, value, message, stops)
    message = f"{problem}, and `{run.entry.name}` does not turn on {title}'s deterministic mode"
    unmended = [op for op in stops if not can_substitute(facts, op.row)]
    if stops and not unmended:
        advice = f"Start the program with `d9m.enable()`. The mode alone would raise at {stops[0].site.place}"
    else:
        advice = f"Start the program with `d9m.enable()` or {_switches(lines)}{_first(unmended)}"
    would_raise = framework == "tensorflow" and lacks_tensorflow_seed(run)
    fix = None if would_raise else _turn_on(facts, run, framework, visits, lines, stops)
    return Finding(effect.site, message, advice, some(fix), subject=subject)


def _switches(lines: list[str]) -> str:
    """An old PyTorch has two switches, and needs both. The variable for cuBLAS only goes with the mode."""
    return " and ".join(f"`{shown(line)}`" for line in lines if "CUBLAS" not in line)


def _first(stops: list[Op]) -> str:
    return f", once {called(stops[0])} at {stops[0].site.place} is replaced: the mode raises there" if stops else ""


def _turn_on(
    facts: Facts, run: Run, framework: str, visits: list[Visit[Any]], lines: list[str], stops: list[Op]
) -> Fix | None:
    for misuse in run.trace.of(Misuse):
        site = misuse.effect.site
        if f"{framework}.mode" in misuse.effect.row.sets:
            call = f"{site.text}({'True' if misuse.effect.row.positional else ''})"
            return awaiting(Fix(f"Call `{site.text}`", (Replace(site.statement, call),), SLOWER), stops)
    if can_import_d9m(facts, framework):
        return enable(facts, run, visits[0].context.process)
    if not (place := start_of_program(facts, run, sorted(visits, key=lambda visit: visit.index))):
        return None
    risk = "the mode may raise in code that could not be seen" * any(is_assumed(visit.effect) for visit in visits)
    return awaiting(Fix(f"Add {_switches(lines)}", (place.insert(*lines),), SLOWER, risk), stops)
