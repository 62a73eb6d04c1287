"""Apply a policy to a library's or a kernel's verdict, and keep the audit's own failures from reaching the program."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from d9m._adapters.torch import checks, origins
from d9m._core import report, scopes
from d9m._core.errors import NondeterminismError, NondeterminismWarning, Offence, Place
from d9m._core.scopes import Policy
from d9m._kernels import images, known, machine
from d9m._kernels.images import Verdict

_WHY = "GPU threads add into the same cells in no fixed order, so rounding varies by run."


@dataclass(eq=False)
class Library:
    """A shared library that the process has loaded, and what is known of its GPU code."""

    path: str
    verdict: Verdict = images.UNREAD
    idle: bool = False  # The driver has loaded none of its code, so it will report that before any launch.

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def read(self, generations: list[int], quick: bool = False) -> None:
        # A file that has been deleted is, as a rule, a system library that was upgraded.
        if known.is_covered(self.path) or not os.path.exists(self.path):
            self.verdict = images.CLEAN
        else:
            self.verdict = unknown(images.of_library(self.path, machine.has_nvidia_gpu(), generations, quick))

    def refused(self, policy: Policy) -> Iterator[Offence]:
        offences = (offence(*each) for each in self.verdict.suspects.items())
        return (each for each in offences if not policy.allows(each))

    def worries(self, policy: Policy) -> bool:
        return self.verdict == images.UNREAD or any(self.refused(policy))

    @property
    def worries_any(self) -> bool:
        return any(map(self.worries, scopes.policies()))


@functools.cache
def offence(symbol: str, evidence: str) -> Offence:
    spellings = known.spellings(symbol)
    exemptions = tuple(f"kernel:{each}" for each in spellings)
    return Offence(spellings[0], f"adds floats atomically, with {evidence}", _WHY, known.remedy(symbol), exemptions)


def launched(symbol: str, evidence: str, place: Place | None = None, library: str = "") -> None:
    """Report a launch, unless it is inside an op that the guard has let through."""
    if not checks.is_excused():
        found, node = offence(symbol, evidence), origins.running_node()
        where = [f"in `{library}`"] if library else []
        where += [f"in the backward pass of `{node.name()}`"] if node else []
        report.offend(found._replace(problem=", ".join([found.problem, *where])), place)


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
        report.unchecked(what, verdict.gap)
    for symbol, evidence in verdict.suspects.items():
        launched(symbol, evidence)


@contextmanager
def fail_safe(what: str) -> Iterator[None]:
    try:
        yield
    except (NondeterminismError, NondeterminismWarning):
        raise
    except Exception as error:
        report.unchecked(what, images.reason(error))
