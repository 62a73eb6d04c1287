"""Report a suspect kernel's launch, and keep the audit's own failures from reaching the program."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from d9m import _report
from d9m._audit import images, known, names
from d9m._audit.images import Verdict
from d9m._errors import NondeterminismError, NondeterminismWarning, Offence

WHY = "GPU threads add into the same cells in no fixed order, so rounding varies by run."
REMEDY = (
    "Give each block its own cells and sum those afterwards, or add integers. "
    "A kernel that orders its additions, or adds to each cell once, is safe to allow."
)


@functools.cache
def offence(symbol: str, evidence: str) -> Offence:
    spellings = names.spellings(symbol)
    exemptions = tuple(f"kernel:{each}" for each in spellings)
    return Offence(spellings[0], f"adds floats atomically, with {evidence}", WHY, REMEDY, exemptions)


def is_excused() -> bool:
    """Whether the thread is inside an op that the guard has let through."""
    checks = sys.modules.get("d9m.torch._checks")
    return checks is not None and bool(checks.is_excused())


def launched(symbol: str, evidence: str) -> None:
    if not is_excused():
        _report.offend(offence(symbol, evidence))


def unknown(verdict: Verdict) -> Verdict:
    """Leave out the kernels that are known to be safe."""
    return images.attempt(
        lambda: verdict._replace(
            suspects={name: how for name, how in verdict.suspects.items() if not known.passes(name)}
        )
    )


def enforce(verdict: Verdict, what: str) -> None:
    """Act on the verdict about a kernel that is being launched."""
    if verdict.gap is not None:
        _report.unchecked(what, verdict.gap)
    for symbol, evidence in verdict.suspects.items():
        launched(symbol, evidence)


@contextmanager
def fail_safe(what: str) -> Iterator[None]:
    try:
        yield
    except (NondeterminismError, NondeterminismWarning):
        raise
    except Exception as error:
        _report.unchecked(what, images.reason(error))
