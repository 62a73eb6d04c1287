"""Showing a run's outcome in the format that was asked for."""

import argparse
import importlib
import io
from typing import TextIO

from d9mlint.report.outcome import Outcome
from d9mlint.report.terminal import Terminal
from d9mlint.source.errors import InputError

_FOR_PEOPLE = ("full", "concise")


def require_format(options: argparse.Namespace) -> None:
    """A flag that cannot be honoured is an error. A setting gives way."""
    chosen = options.output_format
    if chosen and options.diff and chosen not in _FOR_PEOPLE:
        raise InputError(f"--diff prints a diff, and cannot be used with --output-format {chosen}")
    if chosen and options.statistics and chosen not in (*_FOR_PEOPLE, "json"):
        raise InputError(f"--statistics cannot be used with --output-format {chosen}")


def show(outcome: Outcome, output_format: str, options: argparse.Namespace, stream: TextIO) -> None:
    if options.diff or output_format in _FOR_PEOPLE or (options.statistics and output_format != "json"):
        _show_text(outcome, Terminal(stream), options, full=output_format == "full" and not options.diff)
    else:
        writer = importlib.import_module(f"d9mlint.report.{output_format}_format")  # Most runs need none of them.
        if isinstance(stream, io.TextIOWrapper):  # Programs read these formats as UTF-8, whatever the locale.
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
        stream.write(writer.render_statistics(outcome) if options.statistics else writer.render(outcome))


def _show_text(outcome: Outcome, terminal: Terminal, options: argparse.Namespace, *, full: bool) -> None:
    if options.statistics:
        terminal.statistics(outcome.tallies())
    else:
        for finding, _, is_fixable in outcome.left:
            terminal.finding(finding, full=full, is_fixable=is_fixable)
    if outcome.left or outcome.mended or (outcome.checked and not outcome.errors):
        terminal.summary(outcome, written=options.fix)
