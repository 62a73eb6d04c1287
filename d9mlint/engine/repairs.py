"""The safe fixes for one entry point, and those that a run has shown it to need. Nothing is written here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from d9mlint.analysis.program import Program, Run
from d9mlint.checks import RULES
from d9mlint.checks.finding import Change, Finding, settle_safety
from d9mlint.checks.shared import requests
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.requests import Made
from d9mlint.checks.shared.safety import vet
from d9mlint.engine.analyser import Analyser
from d9mlint.engine.jobs import syntax_errors
from d9mlint.engine.stack import with_deep_stack
from d9mlint.fixes.rounds import fix_project
from d9mlint.source.errors import InputError
from d9mlint.source.files import SourceFile, display
from d9mlint.source.project import Project, open_projects
from d9mlint.source.settings import UNCHECKED
from d9mlint.source.suppressions import Suppressions

_Request = Callable[[Facts, Run], Finding]


@dataclass
class Repair:
    """`before` and `after` hold the files that change. `refused` says of each fix that was not made why not."""

    before: dict[Path, SourceFile]
    after: dict[Path, SourceFile]
    changes: list[Change]
    mended: list[Finding]
    left: list[Finding]
    refused: list[str]


def repair(
    script: Path,
    *,
    seed_entry: bool = False,
    generators: Sequence[Made] = (),
    seeded_guard: bool = False,
    orders: Sequence[Made] = (),
    seed_sweep: bool = False,
    relaunched: frozenset[Path] = frozenset(),
) -> Repair:
    """Raises `InputError` if the script cannot be read. A baseline hides nothing here, but a suppression holds.

    `seed_entry` seeds every global stream that the script does not, and `seeded_guard` adds `d9m.enable(seed=...)`.
    `orders` are the rows at which a set or a listing is walked. `seed_sweep` seeds once for all the jobs of a process.
    """
    asked: list[_Request] = [requests.for_entry] if seed_entry else []
    asked += [requests.for_sweep] * seed_sweep
    asked += (partial(requests.for_generator, made=made._replace(path=made.path.resolve())) for made in generators)
    asked += [requests.for_guard] * seeded_guard
    asked += (partial(requests.for_order, made=made._replace(path=made.path.resolve())) for made in orders)
    return with_deep_stack(partial(_repair, script.resolve(), relaunched, asked))


def _repair(script: Path, relaunched: frozenset[Path], wanted: list[_Request]) -> Repair:
    project, analyser = _project_of(script, relaunched), Analyser(trees=True)

    def check(edited: Project) -> list[Finding]:
        found = [f for f in analyser.analyse(edited).findings if f.rule != UNCHECKED and _concerns(f, script)]
        settle_safety(found)
        return found

    fixed = fix_project(project, check(project), check)
    refused = []
    if wanted:
        launches = relaunched - {script} if wanted == [requests.for_sweep] else relaunched
        asked = _asked(replace(fixed.project, relaunched=launches), script, wanted)
        for finding in (finding for finding in asked if all(fix.risk for fix in finding.fixes)):
            refused.append(finding.help if finding.fixes else f"{finding.help}: there is no edit that does so")
        more = fix_project(fixed.project, asked, check, trusted=True)
        fixed = replace(more, mended=fixed.mended + more.mended, changes=fixed.changes + more.changes)
    refused += (f"{finding.site.place}: {finding.help}" for finding in fixed.remaining if finding.fixes)
    after = {path: new for path, new in fixed.project.files.items() if new.content != project.file(path).content}
    before = {path: project.file(path) for path in after}
    return Repair(before, after, fixed.changes, fixed.mended, fixed.remaining, refused)


def _project_of(script: Path, relaunched: frozenset[Path]) -> Project:
    def complain(error: InputError) -> None:
        raise error

    project = next(open_projects([str(script)], {}, RULES, complain), None)
    if project is None or script not in project.files or not project.files[script].tree.body:
        raise InputError(f"{display(script)}: not a script that can be fixed")
    settings = replace(project.settings, unsafe_fixes=False, no_cache=project.settings.no_cache or bool(relaunched))
    return replace(project, settings=settings, named=project.named | frozenset(project.files), relaunched=relaunched)


def _concerns(finding: Finding, script: Path) -> bool:
    """A finding in shared code belongs to each script that reaches it, unless it is about another one's seeding."""
    return finding.entry == script or (script in finding.related and " in " not in finding.subject)


def _asked(project: Project, script: Path, wanted: list[_Request]) -> list[Finding]:
    project = project.sorted_out()
    broken = frozenset(map(Path, syntax_errors(project.files.values())))
    files = {path: file for path, file in project.files.items() if path not in broken}
    settings = replace(project.settings, entry_points=[str(script)])
    program = Program(replace(project, files=files, unreadable=project.unreadable | broken, settings=settings))
    facts = Facts(program, Suppressions(project.settings, RULES).covers)
    run = next(run for run in program.runs if run.entry and run.entry.file.path == script)
    asked = [request(facts, run) for request in wanted]
    for finding in asked:
        vet(facts, finding)
    return asked
