"""Arguments and exit codes."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from d9mlint import __version__
from d9mlint.commands.parsing import Parser, seed
from d9mlint.source.errors import InputError
from d9mlint.source.settings import OUTPUT_FORMATS

_EPILOG = """\
other commands:
  d9mlint rule [NAME]            print a rule's page, or list the rules
  d9mlint run SCRIPT [ARG ...]   run an unedited script, or -m MODULE, under the guard
  d9mlint verify -- COMMAND ...  run a command twice, and say where the runs part
  d9mlint census                 measure which ops vary on this machine

Exit status: 0 if nothing is found or left, 1 for findings, 2 for wrong usage or a file that cannot be read."""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        status = _run(arguments)
        sys.stdout.flush()
        return status
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python complains again as it exits.
        return 1


def _run(arguments: list[str]) -> int:
    if arguments[:1] in (["run"], ["verify"], ["census"]):
        status: int = importlib.import_module(f"d9mlint.commands.{arguments[0]}").main(arguments[1:])
        return status
    if arguments[:1] == ["rule"]:
        parser = Parser(prog="d9mlint rule", description="Print a rule's page, or list the rules.")
        parser.add_argument("name", nargs="?", metavar="NAME")
        name = parser.parse_args(arguments[1:]).name
        from d9mlint.commands.rule import show_rule

        return show_rule(name)
    options = _check_parser().parse_intermixed_args(arguments[1:] if arguments[:1] == ["check"] else arguments)
    from d9mlint.commands.check import check

    return check(options)


def _check_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="d9mlint",
        usage="d9mlint [check] [PATH ...] [options]",
        description="Find and fix what makes two runs of a training script differ.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="files or folders to report on and to fix (default: .)")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--fix", action="store_true", help="rewrite the files")
    action.add_argument("--diff", action="store_true", help="print what --fix would change")
    add("--unsafe-fixes", action="store_true", default=None, help="also make fixes that may change or stop a run")
    add("--seed", type=seed, metavar="N", help="the seed that fixes write (default: 42)")
    add("--select", type=_names, action="extend", metavar="RULE,..", help="check these rules only")
    add("--ignore", type=_names, action="extend", metavar="RULE,..", help="leave these rules out")
    add("--output-format", choices=OUTPUT_FORMATS, help="default: full")
    add("--no-cache", action="store_true", default=None, help="neither read nor write the cache")
    add("--version", action="version", version=f"d9mlint {__version__}")
    return parser


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise argparse.ArgumentTypeError("needs a rule's name")
    return names
