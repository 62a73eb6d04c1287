"""`d9mlint verify`."""

import argparse
import sys
import tempfile
from pathlib import Path

from d9mlint.commands.parsing import Parser
from d9mlint.source.errors import InputError
from d9mlint.verify import processes, reporting, storing
from d9mlint.verify.logs import Details
from d9mlint.verify.progress import Progress
from d9mlint.verify.running import Run, RunFailed, Runner
from d9mlint.verify.verifying import verify

_EPILOG = """\
`{run}` in the command or in --output stands for an empty folder, another for each run, which is removed afterwards.

Exit status: 0 if the runs are identical, 1 if they differ, 2 if the command fails or there is nothing to compare."""


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    if options.save is not None:
        storing.require_writable(options.save)
    with (
        processes.interruptible(),
        tempfile.TemporaryDirectory(prefix="d9mlint-verify-", ignore_cleanup_errors=True) as scratch,
    ):
        saved = None
        if options.against is not None:
            saved = Run(str(options.against), storing.load(options.against, Path(scratch, "saved")), Details())
            options.steps = options.steps or saved.trace.stopped_at
        runner = Runner(options.command, options.output, Path(scratch), Progress(sys.stderr))
        try:
            verdict = verify(runner, options.runs or (1 if saved else 2), options.steps, options.save, saved)
        except RunFailed as failure:
            if failure.shown:
                print(failure.shown, file=sys.stderr)
            hint = "; if an earlier run left something in its way, give each a folder with `{run}`"
            raise InputError(f"{failure}{hint * (runner.count > 1)}") from None
    (reporting.write_json if options.output_format == "json" else reporting.write_text)(verdict, sys.stdout)
    return verdict.status


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        prog="d9mlint verify",
        usage="d9mlint verify [options] -- COMMAND [ARG ...]",
        description="Run a command twice, as it is, and say where the runs part.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--steps", type=_positive, metavar="N", help="end each run after N optimizer steps")
    add("--runs", type=_positive, metavar="N", help="how many runs to compare (default: 2, or 1 with --against)")
    add("--output", action="append", default=[], metavar="PATH", help="also compare this file or folder; may repeat")
    add("--save", type=Path, metavar="FILE", help="write the first run's trace")
    add("--against", type=Path, metavar="FILE", help="compare with a saved trace")
    add("--output-format", choices=("full", "json"), default="full", help="default: full")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command or not options.command[0]:
        parser.error("give the command after `--`, as in `d9mlint verify -- python train.py`")
    if options.runs == 1 and options.save is None and options.against is None:
        parser.error("one run has nothing to be compared with: `--runs 1` needs `--save` or `--against`")
    if options.steps and options.output:
        parser.error("`--steps` ends a run before it has written its `--output`; give only one of them")
    if "" in options.output:
        parser.error("`--output` needs a path")
    return options


def _positive(text: str) -> int:
    if not text.isdecimal() or len(text) > 15 or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)
