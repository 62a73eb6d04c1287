"""What a result depends on, and the analysis could not see."""

import ast
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from d9mlint.analysis.doubts import Reason
from d9mlint.analysis.effects import Call, Doubt, Draw, Op, Seed, Switch
from d9mlint.analysis.entries import Entry
from d9mlint.analysis.flow import PARTIAL, SEEDED, UNKNOWN, UNSEEDED, Status, Visit
from d9mlint.analysis.names import SEED, dotted
from d9mlint.analysis.program import Run
from d9mlint.analysis.values import Data, Method, spread
from d9mlint.checks.finding import Finding
from d9mlint.checks.shared.burden import lost_model, trains
from d9mlint.checks.shared.exposure import exposures, fixes_hash_seed
from d9mlint.checks.shared.facts import Cause, Facts, counts
from d9mlint.checks.shared.kernels import live_ops, switch_at, uses_gpu
from d9mlint.source.files import Site, display
from d9mlint.source.settings import UNCHECKED
from d9mlint.tables.schema import Row

_LONGEST = 40
_MESSAGES = {
    Reason.CODE: "`{}` is code that could not be found or followed",
    Reason.LIBRARY: "`{}` has no table, so what it draws and which kernels it runs is not known",
    Reason.SETTINGS: "The settings in `{}` could not be read",
    Reason.SEED: "Whether `{}` gives a fixed seed could not be traced",
    Reason.OPTION: "`{}` could not be read, and decides whether a result varies",
    Reason.ORDER: "`{}` is shuffled or split, and its order varies between runs if its items are strings",
    Reason.BUDGET: "`{}` was not followed here, since the analysis had reached one of its bounds",
}


class _Blind(NamedTuple):
    visit: Visit[Any]
    reason: Reason
    subject: str = ""


def check(facts: Facts) -> Iterator[Finding]:
    """One finding for each subject in a file. The programs that train come first, so that the help names one."""
    programs = sorted((run for run in facts.runs if run.entry), key=lambda run: not trains(run))
    blind = [
        (run, spot) for run in programs for spot in (*_unseen(facts, run), *_seeds(facts, run), *_modes(facts, run))
    ]
    blind += _orders(facts)
    if programs and not trains(programs[0]):
        unreached = (mark for run in facts.runs if not run.entry for mark in run.trace.marks("gradient")[:1])
        blind += [(programs[0], _Blind(mark, Reason.CODE)) for mark in unreached if _is_imported(facts, programs, mark)]
    sites: dict[object, Site] = {}
    for run, (visit, reason, subject) in blind:
        assert run.entry is not None
        site = visit.effect.disorder.site if reason is Reason.ORDER else visit.effect.site
        subject = subject or _short(site)
        key = (reason, subject, site.file)
        if key in sites or not facts.is_suppressed(site, UNCHECKED):
            name, *why = subject.split(": ", int(reason is Reason.SETTINGS))
            yield Finding(
                sites.setdefault(key, site),
                ": ".join([_MESSAGES[reason].format(name), *why]),
                f"Run `d9mlint verify -- {_command(run.entry)}` to see whether runs repeat",
                subject=f"{reason.name} {subject}",
                is_minor=not trains(run),
            ).concerning(run, visit)


def _unseen(facts: Facts, run: Run) -> Iterator[_Blind]:
    seen = set()
    is_at_stake = trains(run) or any(run.trace.of(kind) for kind in (Draw, Op, Seed))
    unsaid = (None, Reason.SEED, *([] if is_at_stake else [Reason.SETTINGS]))
    for visit in run.trace.of(Doubt):
        doubt = visit.effect
        if doubt.reason not in unsaid and doubt not in seen:
            if doubt.if_unseeded and (run.trace.of(Seed) or any(gap.run is run for gap in facts.gaps(*Cause))):
                continue
            if doubt.row is None or _could_be_news(facts, run, visit, doubt.row):
                seen.add(doubt)
                yield _of_doubt(visit)
    if model := lost_model(run):
        if not (seen or model.effect.detail):  # Otherwise its source has been named.
            yield _Blind(model, Reason.CODE)


def _could_be_news(facts: Facts, run: Run, visit: Visit[Doubt], row: Row) -> bool:
    """Whether a row, if it held, would give a finding that the run does not have already."""
    if row.op:
        framework = row.library.framework
        is_off = switch_at(run, visit, f"{framework}.mode").kind in ("", "off")
        is_run = row.device == "cuda" and uses_gpu(facts, run, framework)
        mended = (op for op in live_ops(facts, run) if op.effect.row.strict == "mends")
        has_others = any(not op.effect.row.cudnn or switch_at(run, op, "torch.cudnn").kind == "" for op in mended)
        return is_off and is_run and not has_others and (row.phase != "backward" or trains(run))
    stream = facts.tables.streams.get(row.draws)
    if stream is None or visit.state.get(stream.base, Status(UNSEEDED)).kind not in (UNSEEDED, PARTIAL):
        return False
    return not any(gap.run is run and gap.stream is stream.base for gap in facts.gaps(*Cause))


def _seeds(facts: Facts, run: Run) -> Iterator[_Blind]:
    """What stands between a draw and a known seed."""
    settled: set[Visit[Any]] = set()
    for draw in run.trace.of(Draw):
        kind, cause, conditions = draw.status.kind, draw.status.doubt or draw.status.cause, draw.status.conditions
        if cause is None or cause in settled or kind not in (SEEDED, UNKNOWN):
            continue
        spot = _behind(cause, conditions if kind == UNKNOWN else frozenset())
        if spot is None or (counts(run, draw) and facts.matters(draw)):
            settled.add(cause)
            yield from filter(None, [spot])


def _behind(cause: Visit[Any], conditions: frozenset[str]) -> _Blind | None:
    effect = cause.effect
    if type(effect) is Doubt:
        return _of_doubt(cause) if effect.reason else None
    if type(effect) is Call:
        return _Blind(cause, Reason.BUDGET)
    if type(effect) is Seed and (any(map(SEED.search, conditions)) or _is_unread(cause)):
        return _Blind(cause, Reason.SEED)
    return None


def _is_unread(seed: Visit[Seed]) -> bool:
    """Whether nothing is known of a seed, not even that it is a number. A worker's is its starter's to choose."""
    effect = seed.effect
    if effect.source is None or not effect.row.seed or "initializer" in seed.context.scopes or seed.context.worker:
        return False
    call = effect.site.node
    if isinstance(call, ast.Call) and call.args and isinstance(call.args[0], ast.BinOp):
        return False
    options = spread(effect.source)
    return any(
        type(option) is Method or (type(option) is Data and not (option.kind or option.taint)) for option in options
    )


def _modes(facts: Facts, run: Run) -> Iterator[_Blind]:
    """What may have set the switches under which a varying op runs."""
    seen = set()
    for op in live_ops(facts, run):
        row = op.effect.row
        for switch in (f"{row.library.framework}.mode", *(["torch.cudnn", "torch.benchmark"] if row.cudnn else [])):
            status = switch_at(run, op, switch)
            kind, cause = status.kind, status.doubt or status.cause
            if kind == UNKNOWN and cause and cause not in seen:
                seen.add(cause)
                if type(cause.effect) is Doubt:
                    yield _of_doubt(cause)
                elif type(cause.effect) is Switch and cause.effect.is_unread:
                    yield _Blind(cause, Reason.OPTION)


def _orders(facts: Facts) -> Iterator[tuple[Run, _Blind]]:
    """A set whose items are not known decides a split. It repeats if they are numbers."""
    drawn = {(run, draw.effect.site.node) for run in facts.runs for draw in run.trace.of(Draw)}
    for run, visit in exposures(facts, "set"):
        disorder, node = visit.effect.disorder, visit.effect.site.node
        is_cut = isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice)
        if run.entry and disorder.name == "unknown" and (is_cut or (run, node) in drawn):
            if not (fixes_hash_seed(run) or facts.is_suppressed(disorder.site, "unordered-iteration")):
                yield run, _Blind(visit, Reason.ORDER)


def _of_doubt(visit: Visit[Doubt]) -> _Blind:
    assert visit.effect.reason is not None
    return _Blind(visit, visit.effect.reason, visit.effect.subject)


def _is_imported(facts: Facts, programs: list[Run], visit: Visit[Any]) -> bool:
    return any(run.entry and visit.effect.site.file.path in facts.program.files_of(run.entry) for run in programs)


def _short(site: Site) -> str:
    node = site.node
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Call):  # As in `find(name)(**options)`.
        node = node.func
    if isinstance(node, ast.Call) and (name := dotted(node.func).lstrip(".")) and site.file.is_verbatim(node.lineno):
        return f"{name}()"
    text = site.file.line(node.lineno).text.strip() if not site.file.is_verbatim(node.lineno) else site.text
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."


def _command(entry: Entry) -> str:
    path = shlex.quote(display(entry.file.path))
    if entry.function:
        return "COMMAND"
    return f"jupyter execute {path}" if entry.file.path.suffix == ".ipynb" else f"python {path}"
