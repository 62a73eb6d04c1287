"""`d9mlint census`."""

import argparse
import importlib.util
import re
import sys
from collections.abc import Sequence
from contextlib import closing

from d9m._host import SIZES, Case, Job, tf_cases, torch_cases
from d9mlint.census import report, workers
from d9mlint.census.report import Census, Entry
from d9mlint.census.verdicts import judge
from d9mlint.commands.parser import Parser
from d9mlint.source.errors import InputError

CASES = {"torch": torch_cases.CASES, "tensorflow": tf_cases.CASES}

_EPILOG = """\
Exit status: 0 if all agree, 1 if the tables or the guard disagree with a measurement, 2 for wrong usage or a case that
could not be measured."""


def main(arguments: Sequence[str]) -> int:
    options = _parser().parse_args(arguments)
    selected = _select(options)
    if options.list:
        print(*(case.name for cases in selected.values() for case in cases), sep="\n")
        return 0

    census, is_text = Census(options.runs), options.output_format == "full"
    for framework, cases in selected.items():
        try:
            _measure(
                Job(framework, cases, options.device, options.size, options.runs, options.timeout), census, is_text
            )
        except workers.WorkerError as error:
            census.errors[framework] = str(error)
            print(f"error: cannot measure {framework}: its process {error}", file=sys.stderr)
    if not is_text:
        report.print_json(census)
    elif census.entries:
        report.print_summary(census)
    return census.status


def _measure(job: Job, census: Census, printing: bool) -> None:
    with closing(workers.run(job)) as measurements:
        for measurement in measurements:
            machine, case, results = measurement
            if printing and job.framework not in census.machines:
                report.print_heading(machine, job.runs)
            census.machines[job.framework] = machine
            census.entries.append(Entry(job.framework, case, results, list(judge(measurement))))
            if printing:
                report.print_entry(census.entries[-1])


def _parser() -> argparse.ArgumentParser:
    description = "Measure which ops vary on this machine, and say where the tables or the guard disagree."
    parser = Parser(prog="d9mlint census", description=description, epilog=_EPILOG, allow_abbrev=False)
    add = parser.add_argument
    add("--only", type=_pattern, default="", metavar="REGEX", help="measure the cases whose names match")
    add("--framework", choices=CASES, help="default: each one that is installed")
    add("--device", choices=("cuda", "cpu"), help="default: the GPU, if the framework sees one")
    add("--size", choices=SIZES, help="of the inputs (default: full on a GPU, small on the CPU)")
    add("--runs", type=_runs, default=20, metavar="N", help="runs to compare in each mode (default: 20)")
    add("--timeout", type=_seconds, default=600, metavar="SECONDS", help="for one case in one mode (default: 600)")
    add("--output-format", choices=("full", "json"), default="full", help="default: full")
    add("--list", action="store_true", help="print the names of the cases, and measure nothing")
    return parser


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"is not a regular expression: {error}") from None


def _runs(text: str) -> int:
    if not text.isdecimal() or len(text) > 9 or int(text) < 2:
        raise argparse.ArgumentTypeError(f"must be a whole number, 2 or more, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d{1,6}(\.\d{1,3})?", text) or not float(text):
        raise argparse.ArgumentTypeError(f"must be a positive number below a million, not {text!r}")
    return float(text)


def _select(options: argparse.Namespace) -> dict[str, list[Case]]:
    frameworks = [options.framework] if options.framework else list(CASES)
    matching = {name: [case for case in CASES[name] if options.only.search(case.name)] for name in frameworks}
    matching = {name: cases for name, cases in matching.items() if cases}
    if not matching:
        raise InputError(f"no case matches {options.only.pattern!r} (see `d9mlint census --list`)")
    installed = {name: cases for name, cases in matching.items() if options.list or importlib.util.find_spec(name)}
    if not installed:
        raise InputError(f"the census needs {' or '.join(matching)} in the environment that d9mlint runs in")
    return installed
