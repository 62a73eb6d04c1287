"""A loop or a search that stops after a length of time."""

from collections.abc import Iterator

from d9mlint.checks.finding import Finding
from d9mlint.checks.shared.benchmarks import only_measures_time
from d9mlint.checks.shared.facts import Facts

_HELP = "Stop after a number of steps or trials. To keep a time limit as a safeguard, raise when it is reached"


def check(facts: Facts) -> Iterator[Finding]:
    for run in facts.runs:
        for visit in run.trace.marks("time-budget"):
            if not only_measures_time(run):
                row = visit.effect.row
                message = "The clock decides when this stops, so each run does another amount of work"
                yield Finding(visit.effect.site, message, (row and row.remedy) or _HELP).concerning(run, visit)
