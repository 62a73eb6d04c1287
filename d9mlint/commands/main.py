"""Arguments and exit codes."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from d9mlint import __version__
from d9mlint.commands.parser import Parser, names, seed
from d9mlint.report.text import plain
from d9mlint.source.errors import InputError, did_you_mean
from d9mlint.source.settings import OUTPUT_FORMATS

_COMMANDS = ("check", "rule", "run", "verify", "census")
_EPILOG = """\
other commands:
  d9mlint rule [NAME]            print a rule's page, or list the rules
  d9mlint run SCRIPT [ARG ...]   run an unedited script, or -m MODULE, under the guard
  d9mlint verify -- COMMAND ...  run a command twice, and say where the runs part
  d9mlint census                 measure which ops vary on this machine

Exit status: 0 if nothing is found or left, 1 for findings, 2 for wrong usage or a file that cannot be read."""


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    _prepare_streams()
    try:
        status = _run(arguments)
        sys.stdout.flush()
        return status
    except InputError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        _drop_unwritten_output()
        return 1
    except OSError as error:  # Such as a full disk under the output. A traceback would exit 1, as findings do.
        _drop_unwritten_output()
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))


def _prepare_streams() -> None:
    sys.stdout, sys.stderr = (s or io.TextIOWrapper(io.BytesIO()) for s in (sys.stdout, sys.stderr))  # None if closed.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _fail(message: str) -> int:
    print(f"error: {plain(message)}", file=sys.stderr)
    return 2


def _drop_unwritten_output() -> None:
    """Or Python complains again as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(arguments: list[str]) -> int:
    if arguments[:1] in (["run"], ["verify"], ["census"]) and not _names_a_folder(*arguments):
        status: int = importlib.import_module(f"d9mlint.commands.{arguments[0]}").main(arguments[1:])
        return status
    if arguments[:1] == ["rule"]:
        parser = Parser(prog="d9mlint rule", description="Print a rule's page, or list the rules.")
        parser.add_argument("name", nargs="?", metavar="NAME")
        name = parser.parse_args(arguments[1:]).name
        from d9mlint.commands.rule import show_rule

        return show_rule(name)
    options = _check_options(arguments)
    from d9mlint.commands.check import check

    return check(options)


def _names_a_folder(first: str, *rest: str) -> bool:
    """A folder with a command's name is checked if it stands alone, or before a flag that only a check takes."""
    is_check = not rest or rest[0].partition("=")[0] in ("--fix", "--diff", "--unsafe-fixes", "--select", "--ignore")
    names_a_program = "--" in rest or any(each.endswith(".ipynb") for each in rest)
    return is_check and os.path.isdir(first) and not (first == "verify" and names_a_program)


def _check_options(arguments: list[str]) -> argparse.Namespace:
    first = arguments[0] if arguments else ""
    if first == "check":
        arguments = arguments[1:]
    elif first.isalpha() and not os.path.lexists(first) and (hint := did_you_mean(first, _COMMANDS)):
        raise InputError(f"{first}: no such file or command; {hint}")
    end = arguments.index("--") if "--" in arguments else len(arguments)  # Intermixed parsing mishandles it.
    options = _check_parser().parse_intermixed_args(arguments[:end])
    options.paths += arguments[end + 1 :]
    return options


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
    add("paths", nargs="*", metavar="PATH", help="files or folders to report on and to fix, or - (default: .)")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--fix", action="store_true", help="rewrite the files")
    action.add_argument("--diff", action="store_true", help="print what --fix would change")
    action.add_argument("--write-baseline", action="store_true", help="record today's findings in the baseline")
    add("--unsafe-fixes", action="store_true", default=None, help="also make fixes that may change or stop a run")
    add("--strict", action="store_true", default=None, help="make a finding of all that could not be checked")
    add("--seed", type=seed, metavar="N", help="the seed that fixes write (default: 42)")
    rules = names("a rule's name")
    add("--select", type=rules, action="extend", metavar="RULE,..", help="check these rules only")
    add("--ignore", type=rules, action="extend", metavar="RULE,..", help="leave these rules out")
    add("--output-format", choices=OUTPUT_FORMATS, help="default: full")
    add("--statistics", action="store_true", help="count the findings by rule")
    add("--baseline", type=_path, metavar="FILE", help="neither report nor fix the findings that this file lists")
    add("--report-unused-suppressions", action="store_true", default=None, help="report comments that suppress nothing")
    add("--stdin-filename", type=_path, metavar="PATH", help="the file whose text comes on standard input")
    add("--no-cache", action="store_true", default=None, help="neither read nor write the cache")
    add("--version", action="version", version=f"d9mlint {__version__}")
    return parser


def _path(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("needs a path")
    return text
