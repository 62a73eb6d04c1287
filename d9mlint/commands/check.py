"""`d9mlint check`."""

import argparse
import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from d9mlint.checks import RULES
from d9mlint.checks.finding import Finding
from d9mlint.commands.baselines import Baselines
from d9mlint.commands.output import require_format, show
from d9mlint.commands.selection import Selection
from d9mlint.commands.stdin import Pipe
from d9mlint.engine.analyser import Analyser
from d9mlint.engine.stack import with_deep_stack
from d9mlint.report.outcome import Outcome, Reported
from d9mlint.report.terminal import Terminal
from d9mlint.report.text import plain
from d9mlint.source.disk import write_source
from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile
from d9mlint.source.location import range_of
from d9mlint.source.project import Project, open_projects
from d9mlint.source.settings import require_rules

_OVERRIDES = (
    "strict",
    "select",
    "ignore",
    "seed",
    "unsafe_fixes",
    "output_format",
    "no_cache",
    "report_unused_suppressions",
)
_MOST_PASSES = 4


def check(options: argparse.Namespace) -> int:
    for flag in ("select", "ignore"):
        require_rules(getattr(options, flag) or (), RULES, f"--{flag}")
    require_format(options)
    return with_deep_stack(_Check(options).run)


class _Check:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._is_fixing: bool = options.fix or options.diff
        self._outcome = Outcome()
        self._pipe = Pipe(options) if "-" in options.paths or options.stdin_filename is not None else None
        self._baselines = Baselines(is_writing=options.write_baseline)
        self._overrides = {name: value for name in _OVERRIDES if (value := getattr(options, name)) is not None}
        if options.baseline is not None:
            self._overrides["baseline"] = os.path.abspath(options.baseline)
        self._written: set[Path] = set()
        self._has_code = False  # A hook may name only a settings file that the code does not read.

    def run(self) -> int:
        for _ in range(_MOST_PASSES):  # In a monorepo, a fix in one project may change what another one finds.
            self._written.clear()
            projects = self._open()
            output_format = projects[0].settings.output_format if projects else self._options.output_format or "full"
            self._check_all(projects, Analyser(trees=self._is_fixing or output_format in ("json", "sarif")))
            if all(self._written.isdisjoint(p.files.keys() - p.named) for p in projects):
                break
        return self._report(output_format)

    def _report(self, output_format: str) -> int:
        """Returns the exit status."""
        options, outcome = self._options, self._outcome
        if self._pipe and options.fix:
            self._pipe.echo()
        if not (outcome.checked or outcome.errors or self._has_code):
            print("warning: no Python files found, or all are excluded", file=sys.stderr)
        if options.write_baseline:
            self._baselines.write(self._complain)
            return 2 * bool(outcome.errors)
        is_stdout_taken = options.diff or (self._pipe and options.fix)  # By a patch, or by an editor's text.
        show(outcome, output_format, options, sys.stderr if is_stdout_taken else sys.stdout)
        return 2 if outcome.errors else int(bool(outcome.left or (options.diff and outcome.changes)))

    def _open(self) -> list[Project]:
        paths, piped = ([], self._pipe.piped) if self._pipe else (self._options.paths or ["."], None)
        return list(open_projects(paths, self._overrides, RULES, self._complain, piped))

    def _check_all(self, projects: list[Project], analyser: Analyser) -> None:
        """A finding in a file that several projects read is reported once, by the file's own project if it can be."""
        outcome, found = self._outcome, []
        outcome.checked, outcome.unchecked = 0, []
        self._baselines.forget_findings()
        self._has_code = any(project.files and project.named.isdisjoint(project.files) for project in projects)
        analyser.prepare(projects)
        for project in projects:
            with self._reporting_errors(project):
                found += [Reported(f, project, self._is_fixable(f, project)) for f in self._check(project, analyser)]
        found.sort(key=lambda reported: reported.finding.site.file.path in reported.project.named)
        by_place = {_place(reported.finding): reported for reported in found}
        outcome.left = [by_place[place] for place in sorted(by_place)]
        outcome.unchecked = list({_place(doubt): doubt for doubt in outcome.unchecked}.values())
        outcome.known, outcome.gone = self._baselines.counts()

    def _check(self, project: Project, analyser: Analyser) -> list[Finding]:
        selection = Selection(project, analyser, self._baselines.of(project), self._complain)
        findings = selection.findings(project)
        if self._is_fixing and any(finding.fixes for finding in findings):
            findings = self._fix(project, findings, selection)
        self._baselines.record(project.settings, selection.checked, findings, selection.known)
        self._outcome.unchecked += selection.unchecked
        self._outcome.checked += len(selection.checked)
        return findings

    def _fix(self, project: Project, findings: list[Finding], selection: Selection) -> list[Finding]:
        """Returns the findings that are left in the files as they were saved."""
        from d9mlint.fixes.rounds import fix_project  # libcst is slow to import, and a clean run has no need of it.

        fixed = fix_project(project, findings, selection.findings)
        unsaved = {}
        for path, new in fixed.project.files.items():
            if new is not (old := project.file(path)) and new.content != old.content:
                try:
                    self._save(old, new)
                except InputError as error:
                    self._complain(error)
                    unsaved[path] = old
        self._outcome.mended += (f for f in fixed.mended if not any(fix.path in unsaved for fix in f.fixes))
        self._outcome.changes += (change for change in fixed.changes if change.path not in unsaved)
        return selection.findings(replace(project, files=fixed.project.files | unsaved)) if unsaved else fixed.remaining

    def _save(self, old: SourceFile, new: SourceFile) -> None:
        if self._options.diff:
            Terminal(sys.stdout).diff(old, new)
        elif self._pipe:
            self._pipe.save(old, new)
        else:
            write_source(old, new)
            self._written.add(old.path)

    def _is_fixable(self, finding: Finding, project: Project) -> bool:
        is_allowed = any(not fix.unsafe or project.settings.unsafe_fixes for fix in finding.fixes)
        return is_allowed and not self._is_fixing

    def _complain(self, error: InputError) -> None:
        if str(error) not in self._outcome.errors:
            self._outcome.errors.append(str(error))
            print(f"error: {plain(str(error))}", file=sys.stderr)

    @contextlib.contextmanager
    def _reporting_errors(self, project: Project) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._complain(error)
        except BrokenPipeError:
            raise
        except Exception as error:  # A traceback would exit 1, which passes for findings.
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{Path(frame.filename).name}:{frame.lineno}"
            self._complain(InputError(f"{project.root}: not checked: a bug in d9mlint ({where}: {error!r})"))


def _place(finding: Finding) -> tuple[Path, tuple[int, ...], str, str, str]:
    return finding.site.file.path, range_of(finding.site), finding.rule, finding.subject, finding.message
