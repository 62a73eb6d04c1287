"""A verdict for a person, and as JSON."""

import json
import math
import os
import textwrap
from importlib.resources import files
from typing import Any, TextIO

from d9mlint.report import patch
from d9mlint.report.terminal import Terminal
from d9mlint.report.text import counted, excerpts, plain
from d9mlint.verify import sources
from d9mlint.verify.origins import Place
from d9mlint.verify.traces import RESULTS
from d9mlint.verify.verdicts import Difference, Edits, Verdict

_STAGES = {
    "initial": "initial weights",
    "order": "sample order",
    "batch": "batches",
    "inputs": "model inputs",
    "loss": "losses",
    "gradients": "gradients",
    "weights": "weights",
    "buffers": "buffers",
    "state": "optimizer state",
    "steps": "numbers of steps",
    "stdout": "standard output",
    "stderr": "standard error",
    "file": "files",
    "outside": "files outside the project",
}
_CAUSES = {
    "initial-weights": "the initial weights",
    "data-order": "the order of the data",
    "augmentation": "augmentation",
    "data": "the data",
    "random-draw": "a random draw",
    "kernel": "a kernel",
    "hash-order": "hash order",
    "resume": "a run resumed from a checkpoint",
    "first-run": "the first run alone differs",
    "checkpoint": "the checkpoint is incomplete",
    "clock": "the clock",
    "memory": "uninitialised memory",
    "threads": "threads",
    "workers": "worker processes",
    "identifier": "a made-up id",
    "library-generator": "a library's own generator",
    "change": "a change since the trace was saved",
}
_LONGEST_PATH = 5


def write_text(verdict: Verdict, stream: TextIO) -> None:
    headline, colour = _headline(verdict)
    is_coloured = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    lines = [f"\x1b[1;{colour}m{headline}\x1b[0m" if is_coloured else headline]
    if verdict.edits is not None:
        _write_edits(verdict.edits, stream)
    if verdict.difference is not None:
        lines += _difference(verdict.difference)
    elif verdict.blindness:
        lines.append(_field("help", verdict.blindness[1]))
    else:
        lines.append(_field("recorded" if verdict.name == "recorded" else "compared", _compared(verdict)))
        lines += [_field("masked", ", ".join(verdict.masked))] * bool(verdict.masked)
    if verdict.machine:
        rows = [(name, *(value or "-" for value in pair)) for name, pair in verdict.machine.items()]
        lines += ["", *_table([("", "saved", "here"), *rows])]
    if verdict.notes:
        lines += ["", *(_field("note", note) for note in verdict.notes)]
    print("\n".join(lines), file=stream)


def _write_edits(edits: Edits, stream: TextIO) -> None:
    for old, new in edits.files:
        Terminal(stream).diff(old, new)
    stream.flush()
    lines = [_field("fixed", f"{change.place}: {change.title}") for change in edits.changes]
    notes = dict.fromkeys(note for change in edits.changes for note in change.note.splitlines())
    lines += [_field("changes", note) for note in notes]
    print("\n".join(["", *lines, ""]) if lines else "No edit was made.", file=stream)


def write_json(verdict: Verdict, stream: TextIO) -> None:
    found = verdict.difference
    document = {
        "verdict": verdict.name,
        "message": _headline(verdict)[0],
        "command": verdict.command,
        "runs": verdict.runs,
        "against": verdict.against,
        "steps": verdict.steps,
        "stopped": verdict.stopped,
        "ranks": verdict.ranks,
        "compared": verdict.compared,
        "masked": verdict.masked,
        "resumed_from": verdict.resumed_from,
        "difference": found and _difference_json(found),
        "machine": {name: {"saved": saved, "here": here} for name, (saved, here) in verdict.machine.items()},
        "notes": verdict.notes,
    }
    if (edits := verdict.edits) is not None:
        document["fixes"] = [{"place": each.place, "title": each.title, "note": each.note} for each in edits.changes]
        document["diff"] = "".join(
            line for old, new in edits.files for line in (*patch.header(old.path), *patch.hunks(old, new))
        )
    print(json.dumps(document, indent=2, allow_nan=False), file=stream)


def _difference_json(found: Difference) -> dict[str, Any]:
    return {
        "runs": found.runs,
        "step": found.step,
        "rank": found.rank,
        "stage": found.stage,
        "cause": found.cause,
        "why": found.why,
        "help": found.help,
        "rule": found.rule,
        "rule_page": found.rule and _page(found.rule),
        "location": found.site and _location(found.site),
        "path": [_location(site) for site in found.path],
        "op": found.op,
        "phase": found.phase,
        "parameter": found.parameter,
        "file": found.file,
        "library": found.library,
        "settings": found.settings and _location(found.settings),
        "lacks": found.lacks,
        "printed": found.printed,
        "losses": [
            {"step": step, "first": _finite(one), "second": _finite(other), "gap": _finite(abs(one - other))}
            for step, one, other in found.losses
        ],
    }


def _headline(verdict: Verdict) -> tuple[str, int]:
    if verdict.blindness:
        return f"{verdict.name.replace('-', ' ').capitalize()}: {plain(verdict.blindness[0])}.", 33
    if (found := verdict.difference) is not None:
        where = f" at step {found.step}" if found.step else f" in {plain(found.file or _STAGES[found.stage])}"
        rank = "" if found.rank is None else f", first on rank {found.rank}"
        return f"Different{where}{rank}" + (f": {_CAUSES[found.cause]}." if found.cause in _CAUSES else "."), 31
    runs = counted(verdict.runs, "run") + (f" and {plain(verdict.against)}" if verdict.against else "")
    steps = f" over {'the first ' * verdict.stopped}{counted(verdict.steps, 'step')}" if verdict.steps else ""
    ranks = f" on {counted(verdict.ranks, 'rank')}" if verdict.ranks else ""
    if verdict.name == "recorded":
        return f"Recorded {runs}{steps}{ranks}. Nothing was compared.", 33
    if verdict.resumed_from is not None:
        return (
            f"Identical: a run resumed after step {verdict.resumed_from} agrees with an unbroken one{steps}{ranks}.",
            32,
        )
    return f"Identical: {runs} agree{steps}{ranks}.", 32


def _compared(verdict: Verdict) -> str:
    text = ", ".join(_STAGES[stage] for stage in verdict.compared)
    return text if verdict.steps else f"{text} (no optimizer step was seen)"


def _difference(found: Difference) -> list[str]:
    lines = [""]
    if found.site is not None:
        lines += [
            f"  {plain(sources.shown(found.site))}",
            f"    {plain(sources.line(found.site)[2].strip())}".rstrip(),
            "",
        ]
    what = _STAGES[found.stage] + (f", from `{found.parameter}` on" if found.parameter else "")
    before = f" They agree up to step {found.step - 1}." if found.step and found.step > 1 else ""
    if found.step is None and found.stage in RESULTS:
        before = " They agree at every step, and part after the last."
    elif found.stage == "file" and found.printed is None:
        before = " Only one of them writes a file of this name."
    elif found.stage in ("buffers", "state"):
        before = " These are not read at every step, so they may part earlier."
    lines.append(_field("what", f"{found.runs[0]} and {found.runs[1]} first differ in their {what}.{before}"))
    one, other = found.printed or (None, None)
    for name, line, part in zip(found.runs, (one, other), excerpts(one or "", other or "", 150), strict=True):
        lines += [] if line is None else [f"{'':12}{plain(name)}: {plain(part)}"]
    lines.append(_field("why", found.why))
    if found.path:
        shown = list(map(sources.shown, found.path[:_LONGEST_PATH]))
        lines.append(_field("then", ", ".join(shown + ["..."] * (len(found.path) > _LONGEST_PATH))))
    if found.settings:
        lines.append(_field("settings", sources.shown(found.settings)))
    lines.append(_field("help", found.help))
    if found.rule:
        lines.append(_field("rule", f"`d9mlint rule {found.rule}`, or {_page(found.rule)}"))
    if found.losses:
        rows = [(str(step), f"{a:.9g}", f"{b:.9g}", f"{abs(a - b):.2g}") for step, a, b in found.losses]
        lines += ["", *_table([("step", *(f"loss in {name}" for name in found.runs), "gap"), *rows])]
    return lines


def _field(name: str, text: str) -> str:
    return textwrap.fill(
        plain(text),
        118,
        initial_indent=f"  {name + ':':<10}",
        subsequent_indent=" " * 12,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [plain("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


def _location(site: Place) -> dict[str, Any]:
    cell, row, _ = sources.line(site)
    return {"filename": os.path.abspath(site[0]), "row": row} | ({} if cell is None else {"cell": cell})


def _page(rule: str) -> str:
    return str(files("d9mlint_rules").joinpath(f"{rule}.md"))


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None
