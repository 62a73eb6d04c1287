"""Add what the check knows of a line to what the replays have shown of it."""

import ast
import contextlib
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from d9mlint.checks import RULES
from d9mlint.checks.finding import Finding
from d9mlint.engine.analyser import Analyser
from d9mlint.engine.stack import with_deep_stack
from d9mlint.source.errors import InputError
from d9mlint.source.files import display, first_row
from d9mlint.source.project import open_projects
from d9mlint.source.settings import UNCHECKED
from d9mlint.verify import sources
from d9mlint.verify.runner import Job, Run
from d9mlint.verify.sources import Place
from d9mlint.verify.verdicts import Difference

_SETTLED = ("resume", "first-run", "hash-order", "clock", "identifier")
_CAUSES = {"uninitialised-memory": "memory", "time-budget": "clock"}


def check(job: Job, run: Run) -> list[Finding]:
    """The findings in the code that ran. A project that cannot be checked takes nothing from what the runs show."""
    scripts = [each.resolve() for each in run.details.scripts or job.scripts]
    ran = {*scripts, *(each.resolve() for each in run.details.modules)}
    found: list[Finding] = []
    with contextlib.suppress(InputError, RecursionError):
        for project in open_projects(list(map(str, scripts)), {}, RULES, lambda error: None) if scripts else ():
            files = {path: file for path, file in project.files.items() if path in ran}
            named = project.named & frozenset(files)
            settings = replace(project.settings, no_cache=True, entry_points=sorted(map(str, named)))
            project = replace(project, files=files, named=frozenset(files), settings=settings, console_scripts=[])
            found += with_deep_stack(partial(Analyser(trees=True).analyse, project)).findings
    # A module's own main block did not run.
    return [
        each
        for each in found
        if each.rule != UNCHECKED and (each.entry in (None, *scripts) or each.related & {*scripts})
    ]


def with_findings(found: Difference, findings: list[Finding], settings: list[Path]) -> Difference:
    """`settings` are the files of that kind which the run read."""
    if found.library:
        found.settings = _naming(found.library, settings)
    if found.cause in _SETTLED and found.rule is not None:
        return found
    if found.rule in ("unseeded-rng", "entropy-seed", "unseeded-generator") and not found.settings:
        seeds = (each for each in findings if each.site.file.path in settings and each.rule == "entropy-seed")
        if seed := next(seeds, None):
            found.settings = _place(seed)
            found.help = found.help if found.library else _sentence(seed.help)
            if found.rule == "unseeded-rng" and found.site:  # The program has its seed call, and this line disarms it.
                why = f"{_sentence(seed.message)} So {sources.shown(found.site)} draws from a stream with no seed."
                return replace(found, site=found.settings, path=[found.site, *found.path], why=why)
    if found.site is None:
        return _with_suspects(found, findings)
    if found.rule is not None or found.cause in _SETTLED:
        there = (each for each in findings if _holds(each, found.site) and each.rule == found.rule)
        if found.cause == "kernel" and (same := next(there, None)):
            found.help = _sentence(same.help)
        return found
    if found.origin is None:
        return _with_suspects(found, findings)
    # An estimator is set up on one line and fitted on another.
    finding = next((each for each in findings if _holds(each, found.site)), None) or next(
        (each for each in findings if _makes_what_is_used(each, found.site)), None
    )
    if finding is None or finding.rule == "determinism-off":
        return _with_suspects(found, findings)
    cause = _CAUSES.get(finding.rule, found.cause)
    if cause == "unknown" and finding.rule == "unseeded-generator":
        cause = "library-generator"
    if cause == "unknown" and re.search(r"\bthreads?\b", finding.message):
        cause = "threads"
    return blamed_on(found, finding, cause)


def blamed_on(found: Difference, finding: Finding, cause: str) -> Difference:
    path = [found.site, *found.path] if found.site and not _holds(finding, found.site) else found.path
    why, remedy = _sentence(finding.message), _sentence(finding.help)
    return replace(found, cause=cause, rule=finding.rule, why=why, help=remedy, site=_place(finding), path=path)


def _with_suspects(found: Difference, findings: list[Finding]) -> Difference:
    findings = [each for each in findings if each.entry]  # No script is seen to reach the others.
    if findings and found.rule is None and not (found.origin and found.origin.cause):
        if found.origin is None and len(findings) == 1:
            why = f"{found.why} The check reports this line, so it is the suspect. {_sentence(findings[0].message)}"
            return replace(found, site=_place(findings[0]), why=why, help=_sentence(findings[0].help))
        places = ", ".join(f"{each.site.place} ({each.rule})" for each in findings[:3])
        found.help = f"The check reports {places}. Fix that first: it may be the cause."
    return found


def _holds(finding: Finding, site: Place) -> bool:
    node = finding.site.node
    if isinstance(node, ast.expr) and not hasattr(statement := finding.site.statement.node, "body"):
        node = statement
    is_within = first_row(node) <= site[1] <= (node.end_lineno or node.lineno)
    return is_within and finding.site.file.path == Path(site[0]).resolve()


def _makes_what_is_used(finding: Finding, site: Place) -> bool:
    if finding.site.file.path != Path(site[0]).resolve():
        return False
    names = map(ast.unparse, getattr(finding.site.statement.node, "targets", ()))
    return any(re.search(rf"(?<![\w.]){re.escape(name)}\b", sources.line(site).text) for name in names)


def _naming(library: str, settings: list[Path]) -> Place | None:
    """The line of a settings file that names a library's class."""
    package, _, name = library.partition(".")
    pattern = re.compile(rf"\b{package}\.(\w+\.)*{name}\b")
    for path in settings:
        with contextlib.suppress(OSError):
            for row, line in enumerate(path.read_text(errors="replace").splitlines(), 1):
                if pattern.search(line) and "site-packages" not in path.parts:
                    return display(path), row
    return None


def _place(finding: Finding) -> Place:
    return display(finding.site.file.path), finding.site.node.lineno


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:].removesuffix(".") + "."
