"""The gate that every rule's fix passes through. A fix that fails a condition needs `--unsafe-fixes`."""

import ast
import re
from collections.abc import Callable
from dataclasses import replace

from d9mlint.analysis.effects import Seed
from d9mlint.analysis.names import dotted
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import Edit, Finding, Fix, Replace, SetArgument, texts_of
from d9mlint.checks.shared import launches, loaded_libraries, variety
from d9mlint.checks.shared.availability import runnable_fixes
from d9mlint.checks.shared.benchmarks import only_measures_time
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.roots import roots_of

_PARALLELISM = re.compile(r"(\w+_)?(workers?|jobs|n?threads?|proc|parallel_calls)")
_OUTER_SEED = re.compile(r"--[\w-]*[sS]eed|argv\[|environ|getenv")
_SERIAL = "This work is no longer done in parallel, so it may take longer."


def vet(facts: Facts, finding: Finding) -> None:
    """Complete the finding's fixes, and give each the reason why it is not shown to be safe, if there is one."""
    finding.fixes = [_vetted(facts, finding, fix) for fix in runnable_fixes(facts, finding)]
    if finding.fixes and all(fix.risk for fix in finding.fixes):
        finding.help += f". The fix is unsafe: {finding.fixes[0].risk}"


def _vetted(facts: Facts, finding: Finding, fix: Fix) -> Fix:
    if finding.run and finding.run.entry and fix.path == finding.run.entry.file.path:
        fix = _with_its_seed(facts, finding.run, fix)
    if fix.pins:
        for run in _runs_served(facts, finding, fix):
            fix = variety.with_ids_set_apart(facts, run, fix)
    if any(map(_ends_parallelism, fix.edits)):
        fix = replace(fix, note=f"{fix.note}\n{_SERIAL}".strip())
    risk = fix.risk or next(filter(None, (condition(facts, finding, fix) for condition in CONDITIONS)), "")
    return replace(fix, risk=risk, also=tuple(_vetted(facts, finding, other) for other in fix.also))


def _with_its_seed(facts: Facts, run: Run, fix: Fix) -> Fix:
    """Add the option or constant that the fix reads, if the program does not have it yet."""
    for root in roots_of(facts, run).setup_for(" ".join(text for edit in fix.edits for text in texts_of(edit))):
        fix = replace(fix, edits=(*fix.edits, *root.setup), note=f"{root.note}\n{fix.note}".strip())
    return fix


def _names(facts: Facts, finding: Finding, fix: Fix) -> str:
    """No library comes to be loaded sooner, or more surely, than it was. `fixes.spelling` binds the names."""
    risks = (loaded_libraries.risk_of(facts, finding.run, edit) for edit in fix.edits)
    return next(filter(None, risks), "")


def _streams(facts: Facts, finding: Finding, fix: Fix) -> str:
    """No two launches of a script come to share a stream. Within one, `roots` and `generators` keep them apart."""
    return _in_any_run(facts, finding, fix, launches.launched_alike)


def _must_vary(facts: Facts, finding: Finding, fix: Fix) -> str:
    return _in_any_run(facts, finding, fix, variety.must_vary)


def _values(facts: Facts, finding: Finding, fix: Fix) -> str:
    """A seed from outside may be an integer only by default, and most libraries refuse anything else."""
    code = " ".join(text for edit in fix.edits for text in texts_of(edit))
    for name, spelling in facts.once(_unconverted_seeds, finding.run).items() if finding.run and fix.pins else ():
        if re.search(rf"(?<!int\()(?<![\w.]){spelling}[ ,)\]]", f"{code} ") and not code.startswith(f"{name} = "):
            return f"`{name}` is not read as an `int`, so a seed that is given would make the new call raise"
    return ""


def _unconverted_seeds(facts: Facts, run: Run) -> dict[str, str]:
    """Each such option or variable, with a pattern for the code that reads it."""
    found = {}
    for file in (file for file in facts.program.modules.matching(_OUTER_SEED) if file in facts.files_of(run)):
        for node in file.nodes_near("seed", "Seed", "SEED"):
            match node:
                case ast.Call(ast.Attribute(_, "add_argument"), flags, keywords):
                    flag = re.search(r"--([\w-]*[sS]eed)[\"']", " ".join(map(file.segment, flags)))
                    given = {keyword.arg: dotted(keyword.value) for keyword in keywords}
                    if flag and given.get("type", "str") in ("str", "float") and not given.keys() & {"action", None}:
                        found[f"--{flag[1]}"] = rf"[\w.]+\.{flag[1].replace('-', '_')}"
                case ast.Assign([ast.Name(name)], value) if "seed" in name.lower():
                    if re.search(r"argv\[|environ|getenv", text := file.segment(value)) and "int(" not in text:
                        found[name] = name
    return found


def _cost(facts: Facts, finding: Finding, fix: Fix) -> str:
    is_benchmark = finding.run is not None and facts.once(_is_benchmark, finding.run)
    return "the script measures time, which the fix may change" if is_benchmark else ""


# Each returns why a fix may do harm, or the empty string.
CONDITIONS: tuple[Callable[[Facts, Finding, Fix], str], ...] = (_names, _streams, _must_vary, _values, _cost)


def _in_any_run(facts: Facts, finding: Finding, fix: Fix, question: Callable[[Facts, Run], str]) -> str:
    runs = _runs_served(facts, finding, fix) if fix.pins else []
    return next(filter(None, (facts.once(question, run) for run in runs)), "")


def _runs_served(facts: Facts, finding: Finding, fix: Fix) -> list[Run]:
    """The finding's entry point. A seed in a shared file also serves the others that seed there."""
    runs = [finding.run] if finding.run and finding.run.entry else []
    if not runs or runs[0].entry is None or fix.path != runs[0].entry.file.path:
        for run in facts.runs:
            if run.entry and any(seed.effect.site.file.path == fix.path for seed in run.trace.of(Seed)):
                runs.append(run)
    return list(dict.fromkeys(runs))


def _is_benchmark(facts: Facts, run: Run) -> bool:
    return only_measures_time(run)


def _ends_parallelism(edit: Edit) -> bool:
    if not isinstance(edit, SetArgument | Replace) or edit.code not in ("0", "1"):
        return False
    parent = edit.site.parent
    if isinstance(edit, SetArgument):
        name = edit.keyword
    elif isinstance(parent, ast.Dict) and edit.site.node in parent.values:
        name = str(getattr(parent.keys[parent.values.index(edit.site.node)], "value", ""))
    else:
        name = getattr(parent, "arg", "") or ""
    return bool(_PARALLELISM.fullmatch(name))
