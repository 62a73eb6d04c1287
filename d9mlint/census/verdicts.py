"""What the results of a case say about the tables and the guard."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from d9m._host import Array, Call, Case, Outcome
from d9mlint.census.claims import claims, is_substituted
from d9mlint.census.workers import Machine, Measurement, Results
from d9mlint.tables.schema import Row

_GUARDS = {"guard": "the guard", "no-substitute": "the guard with `substitute=False`"}
_FAILURES = (Outcome.ERROR, Outcome.CRASHED)


class Finding(NamedTuple):
    kind: Literal["tables", "guard", "failed", "unconfirmed"]  # The last is no fault.
    text: str


def judge(measurement: Measurement) -> Iterator[Finding]:
    machine, case, results = measurement
    default, strict = results["default"], results["strict"]
    if default.outcome in _FAILURES:
        yield Finding("failed", f"it fails in the default mode: {default.detail}")
        return
    if strict.outcome in _FAILURES and strict.outcome is not case.on_cuda:
        yield Finding("failed", f"it fails in strict mode: {strict.detail}")

    rows = claims(case, machine)
    if case.is_tabled and strict.outcome in (Outcome.STABLE, Outcome.VARIES, Outcome.RAISES):
        yield from _against_tables(case, rows, results, machine)
    known_to_vary = any(row.strict == "varies" for row in rows)
    known_to_vary |= machine.device == "cuda" and case.on_cuda is Outcome.VARIES
    yield from (Finding("guard", text) for text in _against_guard(results, known_to_vary))


def _against_tables(case: Case, rows: list[Row], results: Results, machine: Machine) -> Iterator[Finding]:
    """A stable run contradicts only a row that says `raises`: a race need not show at this size."""
    strict = results["strict"]
    claim = rows[0].strict if rows else None
    said = f"{rows[0].library.library}.toml says `{claim}` for `{rows[0].op}`" if rows else "no row covers it"
    if strict.outcome is not Outcome.STABLE and strict.outcome.value != claim:
        yield Finding("tables", f"it {strict.outcome} in strict mode, but {said}")
    elif strict.outcome is Outcome.STABLE and claim == "raises":
        yield Finding("tables", f"it is stable in strict mode, but {said}")
    elif strict.outcome is Outcome.STABLE and claim == "varies":
        yield Finding("unconfirmed", f"it was stable in strict mode at this size, and {said}")
    elif claim is None and results["default"].outcome is Outcome.VARIES:
        yield Finding("tables", f"it varies by default and strict mode fixes it, but {said}")
    elif strict.phase == "forward" and all(row.phase == "backward" for row in rows) and _takes_gradient(case.call):
        yield Finding("tables", f"it {strict.outcome} in the forward pass, but {said} in the backward pass only")

    if rows and results["guard"].outcome is Outcome.RAISES and all(is_substituted(row, machine) for row in rows):
        yield Finding("tables", f"the guard refuses it, but {rows[0].library.library}.toml says that it is substituted")


def _against_guard(results: Results, known_to_vary: bool) -> Iterator[str]:
    """`known_to_vary` is for an op that varies in strict mode elsewhere, which a stable run here does not disprove."""
    strict = results["strict"].outcome
    for mode, who in _GUARDS.items():
        outcome, _, detail = results[mode]
        if outcome is Outcome.VARIES:
            yield f"{who} lets it vary" + (f", and warns: {detail}" if detail else " silently")
        elif outcome is Outcome.RAISES and strict is Outcome.STABLE and not known_to_vary:
            yield f"{who} refuses it, though it is stable in strict mode"
        elif outcome in _FAILURES and strict is not Outcome.ERROR:
            yield f"{who} breaks it: {detail}"
        elif outcome is Outcome.STABLE and mode == "no-substitute" and strict in (Outcome.RAISES, Outcome.VARIES):
            yield f"{who} lets it run, though it {strict} in strict mode"


def _takes_gradient(call: Call) -> bool:
    return any(isinstance(each, Array) and each.tracked for each in (*call.args, *call.kwargs.values()))
