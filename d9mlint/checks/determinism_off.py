"""Code that reaches an op which varies on its device, while the deterministic mode is off or weakened."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from d9mlint.analysis.effects import Draw, Misuse, Op, Switch
from d9mlint.analysis.flow import PARTIAL, UNKNOWN, UNSEEDED, Visit
from d9mlint.analysis.program import Run
from d9mlint.checks.facts import Facts
from d9mlint.checks.finding import Finding, Fix, Replace, code, shown, some
from d9mlint.checks.kernels import TITLES, is_ever_on, live_ops, mend, settings_of, switch_at
from d9mlint.checks.placement import start_of_program
from d9mlint.checks.wording import called

_SLOWER = "Deterministic kernels can be slower than the default ones."
_DECLARE = "The code now imports `d9m`: add d9mlint to the project's dependencies."
_OLDEST_FOR_GUARD = {"torch": (1, 13), "tensorflow": (2, 8)}


def check(facts: Facts) -> Iterator[Finding]:
    for run in facts.runs:
        if run.entry is None:  # The mode is the program's to set, not a library's.
            continue
        ops = live_ops(facts, run)
        for framework in TITLES:
            own = [op for op in ops if op.effect.row.library.framework == framework]
            yield from _for_framework(facts, run, framework, own)


def _for_framework(facts: Facts, run: Run, framework: str, ops: list[Visit[Op]]) -> Iterator[Finding]:
    mode = f"{framework}.mode"
    refused = _refused(facts, run, framework, ops) if ops or run.trace.workers else None
    varying: list[Visit[Any]] = []
    for op in ops:
        row = op.effect.row
        if row.cudnn and (benchmark := switch_at(run, op, "torch.benchmark")).kind == "on" and benchmark.cause:
            yield _weakened(benchmark.cause.effect, op, None).concerning(run, op, benchmark.cause)
        status = switch_at(run, op, mode)
        is_mended = status.kind in ("on", UNKNOWN) or (status.kind == "warn" and _survives_warn_only(op))
        if is_mended or (row.cudnn and switch_at(run, op, "torch.cudnn").kind in ("on", UNKNOWN)):
            continue
        if status.cause and status.cause.effect.row.mend:
            yield _weakened(status.cause.effect, op, refused).concerning(run, op, status.cause)
        elif row.strict == "mends":
            varying.append(op)
    if framework == "tensorflow" and not is_ever_on(run, mode):
        varying += [draw for draw in facts.draws(run) if any(w.spawn.kind == "map" for w in draw.context.workers())]
    if varying:
        varying.sort(key=lambda visit: visit.index)
        yield _never_set(facts, run, framework, varying, refused).concerning(run, varying[0])


def _survives_warn_only(op: Visit[Op]) -> bool:
    """`warn_only` still picks the deterministic kernel where there is one, except for attention."""
    return op.effect.row.strict != "raises" and "attention" not in op.effect.row.op


def _refused(facts: Facts, run: Run, framework: str, ops: list[Visit[Op]]) -> Op | None:
    """An op at which the mode would stop the program. Code that is imported and not traced counts too."""
    assert run.entry is not None
    files = facts.program.files_of(run.entry)
    untraced = [op for other in facts.runs if other.entry is None for op in live_ops(facts, other)]
    candidates = (op.effect for op in (*ops, *untraced) if op.effect.site.file.path in files or op in ops)
    return next((op for op in candidates if op.row.strict == "raises" and op.row.library.framework == framework), None)


def _weakened(switch: Switch, op: Visit[Op], refused: Op | None) -> Finding:
    if switch.switch == "torch.benchmark":
        message = "`cudnn.benchmark` picks convolution kernels by timing, so the choice varies between runs"
    else:
        state = "only warns" if switch.position == "warn" else "is turned off"
        message = f"Deterministic mode {state} here, so {called(op.effect)} at {op.effect.site.place} may vary"
    return Finding(
        switch.site,
        message,
        f"Use {settings_of(switch)}{_first(refused)}",
        some(mend(switch, _SLOWER, unsafe=refused is not None)),
    )


def _never_set(facts: Facts, run: Run, framework: str, visits: list[Visit[Any]], refused: Op | None) -> Finding:
    assert run.entry is not None
    effect, title = visits[0].effect, TITLES[framework]
    if not isinstance(effect, Op):
        problem = f"{called(effect)} draws in a parallel `map`, where timing decides which item gets which number"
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
    message = f"{problem}, and `{run.entry.name}` does not turn on {title}'s deterministic mode"
    advice = f"Start the program with `d9m.enable()` or `{shown(lines[-1])}`{_first(refused)}"
    fixes = [] if _would_raise(facts, run, framework) else _turn_on(facts, run, framework, visits, lines, refused)
    return Finding(effect.site, message, advice, fixes, subject=subject)


def _first(refused: Op | None) -> str:
    return f", once {called(refused)} at {refused.site.place} is replaced: the mode raises there" if refused else ""


def _would_raise(facts: Facts, run: Run, framework: str) -> bool:
    """In its deterministic mode, TensorFlow refuses to draw from a stream that is not seeded."""
    draws = (draw for draw in run.trace.of(Draw) if draw.stream and draw.stream.name.startswith("tensorflow"))
    return framework == "tensorflow" and any(draw.status.kind in (UNSEEDED, PARTIAL) for draw in draws)


def _turn_on(
    facts: Facts, run: Run, framework: str, visits: list[Visit[Any]], lines: list[str], refused: Op | None
) -> list[Fix]:
    unsafe, note = refused is not None, _SLOWER
    for misuse in run.trace.of(Misuse):
        site = misuse.effect.site
        if f"{framework}.mode" in misuse.effect.row.sets:
            call = f"{site.text}({'True' if misuse.effect.row.positional else ''})"
            return [Fix(f"Call `{site.text}`", (Replace(site.statement, call),), note, unsafe)]
    if _can_import_d9m(facts, framework):
        lines = [code("{d9m.enable}()")]
        note += "" if "d9mlint" in facts.program.project.requirements else f"\n{_DECLARE}"
    place = start_of_program(facts, run, visits)
    return [Fix(f"Add `{shown(lines[-1])}`", (place.insert(*lines),), note, unsafe)] if place else []


def _can_import_d9m(facts: Facts, framework: str) -> bool:
    """Whether training will find `d9m`. In pre-commit's environment, no framework is installed beside d9mlint."""
    if facts.settings.plain_fixes is not None:
        return not facts.settings.plain_fixes
    program = facts.program
    if "d9mlint" in program.project.requirements or "d9m" in program.modules.imported_names:
        return True
    return facts.tables.version(framework) >= _OLDEST_FOR_GUARD[framework] and find_spec(framework) is not None
