"""`d9mlint verify`."""

import argparse
import contextlib
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from d9mlint.commands.parser import Parser
from d9mlint.commands.run import notebook_command
from d9mlint.source.discovery import project_root
from d9mlint.source.errors import InputError
from d9mlint.verify import processes, report, trace_files
from d9mlint.verify.logs import Details
from d9mlint.verify.progress import Progress
from d9mlint.verify.resume import verify_resume
from d9mlint.verify.runner import Job, Run, RunFailed, Runner
from d9mlint.verify.verdicts import Verdict
from d9mlint.verify.verification import Verification
from d9mlint.verify.workspace import Workspace

_EPILOG = """\
`{run}` in the command, in --output or in --resume-with stands for a folder that is empty when a run starts, and is
removed afterwards.

Exit status: 0 if the runs are identical, 1 if they differ, 2 if the command fails or was not seen whole."""


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    if options.save is not None:
        trace_files.require_writable(options.save)
    with processes.interruptible():
        try:
            verdict = _verify(options)
        except RunFailed as failure:
            if failure.shown:
                print(failure.shown, file=sys.stderr)
            raise InputError(str(failure)) from None
    (report.write_json if options.output_format == "json" else report.write_text)(verdict, sys.stdout)
    return verdict.status


def _verify(options: argparse.Namespace) -> Verdict:
    with _scratch() as scratch:
        saved, steps, ignore = None, options.steps, options.ignore
        if options.against is not None:
            saved = Run(str(options.against), trace_files.load(options.against, scratch / "saved"), Details())
            steps = steps or saved.trace.stopped_at
            ignore = list(dict.fromkeys([*saved.trace.outputs.patterns, *ignore]))
        job = Job(options.command, options.output, ignore, bool(saved and saved.trace.version1), options.notebook)
        with Workspace(_root(), scratch) as workspace:
            runner = Runner(job, workspace, scratch, Progress(sys.stderr))
            if options.resume_at:
                try:
                    return verify_resume(runner, options.resume_at, options.resume_with or ())
                finally:
                    runner.start_over()  # Or the next test would resume from this one's checkpoints.
            verification = Verification(runner, options.runs or (1 if saved else 2), steps, saved)
            if options.fix:
                from d9mlint.verify.proof import Proof  # libcst is slow to import.

                verdict = Proof(verification, sys.stderr).verdict()
            else:
                verdict = verification.verdict()
        if options.save is not None and verdict.status != 2 and not (options.fix and verdict.status):
            if verdict.status and options.save.exists() and options.save.stat().st_size:
                verdict.notes.append(f"`{options.save}` was left as it was. To replace it, use `--runs 1 --save`.")
            else:
                trace_files.save(verification.runs[0].trace, options.save)
        return verdict


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="d9mlint-verify-", ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()


def _root() -> Path:
    """A repository of dotfiles does not make the home folder a project."""
    root = project_root(Path.cwd())
    return Path.cwd() if Path.home().is_relative_to(root) else root


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        prog="d9mlint verify",
        usage="d9mlint verify [options] (-- COMMAND [ARG ...] | NOTEBOOK)",
        description="Run a command twice, and say where the runs part.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--fix", action="store_true", help="edit the program until its runs are identical")
    add("--steps", type=_positive, metavar="N", help="end each run after N optimizer steps")
    add("--runs", type=_positive, metavar="N", help="how many runs to compare (default: 2, or 1 with --against)")
    add("--output", action="append", default=[], metavar="PATH", help="also compare this file or folder; may repeat")
    add("--ignore", action="append", default=[], metavar="PATTERN", help="leave out these files or lines; may repeat")
    add(
        "--resume-at",
        type=_positive,
        metavar="STEP",
        help="stop a run after this step, and check that it resumes exactly",
    )
    add("--resume-with", type=_words, metavar="ARGS", help="the further arguments that make the command resume")
    add("--save", type=Path, metavar="FILE", help="write the first run's trace")
    add("--against", type=Path, metavar="FILE", help="compare with a saved trace")
    add("--output-format", choices=("full", "json"), default="full", help="default: full")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(_with_values_joined(arguments))
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command or not options.command[0]:
        parser.error("give the command after `--`, as in `d9mlint verify -- python train.py`")
    options.notebook = None
    if options.command[0].endswith(".ipynb"):
        if "--" not in arguments:  # A notebook takes no arguments, so those after it are ours.
            options = parser.parse_args(
                _with_values_joined([*arguments[: -len(options.command)], *options.command[1:], options.command[0]])
            )
        options.notebook = Path(options.command[0]).resolve()
        options.command = notebook_command(options.command[0], options.command[1:])
    if options.fix and (options.against or options.resume_at or options.runs == 1):
        parser.error(
            "`--fix` compares runs with each other, so it cannot go with `--against`, `--resume-at` or `--runs 1`"
        )
    if options.runs == 1 and options.save is None and options.against is None:
        parser.error("one run has nothing to be compared with: `--runs 1` needs `--save` or `--against`")
    if options.steps and options.output:
        parser.error("`--steps` ends a run before it has written its `--output`; give only one of them")
    for flag in "output", "ignore":
        if "" in getattr(options, flag):
            parser.error(f"`--{flag}` needs a {'path' if flag == 'output' else 'pattern'}")
    if options.resume_with is not None and not options.resume_at:
        parser.error("`--resume-with` needs `--resume-at`")
    for flag in ("steps", "runs", "output", "save", "against") if options.resume_at else ():
        if getattr(options, flag):
            parser.error(f"`--resume-at` cannot go with `--{flag}`")
    return options


def _with_values_joined(arguments: list[str]) -> list[str]:
    """The value of `--resume-with` is mostly a flag, which argparse would take for one of ours."""
    ours = arguments[: arguments.index("--")] if "--" in arguments else arguments
    if "--resume-with" not in ours[:-1]:
        return arguments
    at = ours.index("--resume-with")
    return [*arguments[:at], f"--resume-with={arguments[at + 1]}", *arguments[at + 2 :]]


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).lower()) from None


def _positive(text: str) -> int:
    if not text.isdecimal() or len(text) > 15 or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)
