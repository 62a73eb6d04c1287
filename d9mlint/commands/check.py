"""`d9mlint check`."""

import argparse
import gc
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path

from d9mlint.analysis.tables import Tables
from d9mlint.checks import RULES
from d9mlint.checks.finding import Finding
from d9mlint.commands.selection import Selection
from d9mlint.report.json_format import to_json
from d9mlint.report.location import range_of
from d9mlint.report.terminal import Terminal, plain
from d9mlint.source.disk import write_source
from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile
from d9mlint.source.project import Project, open_projects
from d9mlint.source.settings import require_rules

_OVERRIDES = ("select", "ignore", "seed", "unsafe_fixes", "output_format", "no_cache")
_STACK_BYTES, _RECURSION_LIMIT = 255 * 2**20, 30_000


@dataclass
class _Outcome:
    left: list[tuple[Finding, Project]] = field(default_factory=list)
    mended: list[Finding] = field(default_factory=list)
    failed: bool = False
    checked: int = 0

    def complain(self, error: InputError) -> None:
        self.failed = True
        print(f"error: {plain(str(error))}", file=sys.stderr)


def check(options: argparse.Namespace) -> int:
    for flag in ("select", "ignore"):
        require_rules(getattr(options, flag) or (), RULES, f"--{flag}")
    if options.diff and options.output_format == "json":
        raise InputError("--diff prints a diff, and cannot be used with --output-format json")
    return _with_deep_stack(lambda: _check(options))


def _check(options: argparse.Namespace) -> int:
    overrides = {name: value for name in _OVERRIDES if (value := getattr(options, name)) is not None}
    outcome, output_format = _Outcome(), options.output_format
    for project in open_projects(options.paths or ["."], overrides, RULES, outcome.complain):
        output_format = output_format or project.settings.output_format
        try:
            _check_project(project, options, outcome)
        except InputError as error:
            outcome.complain(error)
        except Exception as error:  # A traceback would exit 1, which passes for findings.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{Path(frame.filename).name}:{frame.lineno}"
            outcome.complain(InputError(f"{project.root}: not checked: a bug in d9mlint ({where}: {error!r})"))
    outcome.left.sort(key=lambda pair: (pair[0].site.file.path, range_of(pair[0].site), pair[0].rule))
    _report(outcome, "concise" if options.diff else output_format or "full", options)
    return 2 if outcome.failed else int(bool(outcome.left or (options.diff and outcome.mended)))


def _check_project(project: Project, options: argparse.Namespace, outcome: _Outcome) -> None:
    selection = Selection(project, outcome.complain)
    findings = selection.findings(project)
    outcome.checked += len(project.named - project.unreadable)
    if (options.fix or options.diff) and any(finding.fixes for finding in findings):
        findings = _fix(project, findings, selection, outcome, _print_diff if options.diff else write_source)
    outcome.left += [(finding, project) for finding in findings]


def _fix(
    project: Project,
    findings: list[Finding],
    selection: Selection,
    outcome: _Outcome,
    save: Callable[[SourceFile, SourceFile], None],
) -> list[Finding]:
    """Returns the findings that are left in the files as they were saved."""
    from d9mlint.fixes.rounds import fix_project  # libcst is slow to import, and a clean run has no need of it.

    fixed = fix_project(project, findings, selection.findings)
    unsaved = {}
    for path, new in fixed.project.files.items():
        if new.content != project.files[path].content:
            try:
                save(project.files[path], new)
            except InputError as error:
                outcome.complain(error)
                unsaved[path] = project.files[path]
    outcome.mended += [finding for finding in fixed.mended if finding.fixes[0].path not in unsaved]
    return selection.findings(replace(project, files=fixed.project.files | unsaved)) if unsaved else fixed.remaining


def _print_diff(old: SourceFile, new: SourceFile) -> None:
    Terminal(sys.stdout).diff(old, new)


def _report(outcome: _Outcome, output_format: str, options: argparse.Namespace) -> None:
    if output_format == "json":
        projects = {project.root: project for _, project in outcome.left}
        tables = {root: Tables(project) for root, project in projects.items()}
        print(to_json([(finding, tables[project.root]) for finding, project in outcome.left]))
        return
    terminal = Terminal(sys.stderr if options.diff else sys.stdout)  # A diff must be fit to pipe into `patch`.
    fixable = unsafe = 0
    for finding, project in outcome.left:
        is_fixable = any(not fix.unsafe or project.settings.unsafe_fixes for fix in finding.fixes)
        is_fixable = is_fixable and not (options.fix or options.diff)
        fixable += is_fixable
        unsafe += not project.settings.unsafe_fixes and bool(finding.fixes) and all(fix.unsafe for fix in finding.fixes)
        terminal.finding(finding, full=output_format == "full", is_fixable=is_fixable)
    if not (outcome.checked or outcome.failed):
        print("warning: no Python files found", file=sys.stderr)
    elif outcome.left or outcome.mended or not outcome.failed:
        terminal.summary(outcome.mended, len(outcome.left), fixable, unsafe, written=options.fix)


def _with_deep_stack(action: Callable[[], int]) -> int:
    """The interpreter nests as deeply as the program's imports and calls do, which is beyond Python's default.

    The collector is paused meanwhile: syntax trees hold no garbage, and scanning them is slow.
    """
    result: Future[int] = Future()

    def work() -> None:
        try:
            result.set_result(action())
        except BaseException as error:
            result.set_exception(error)

    limit, size, was_collecting = sys.getrecursionlimit(), threading.stack_size(_STACK_BYTES), gc.isenabled()
    sys.setrecursionlimit(_RECURSION_LIMIT)
    gc.disable()
    try:
        threading.Thread(target=work, daemon=True).start()
        return result.result()
    finally:
        threading.stack_size(size)
        sys.setrecursionlimit(limit)
        if was_collecting:
            gc.freeze()  # Or the first collection scans all that the run has made.
            gc.enable()
