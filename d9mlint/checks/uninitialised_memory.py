"""Memory that is read before anything is written to it."""

import ast
from collections.abc import Iterator

from d9mlint.analysis.effects import Mark
from d9mlint.analysis.names import dotted
from d9mlint.checks.finding import Finding, Fix, Replace, code
from d9mlint.checks.shared.benchmarks import outputs_of
from d9mlint.checks.shared.buffers import first_read
from d9mlint.checks.shared.facts import Facts
from d9mlint.source.files import Site

_MAY_BE_A_SERIES = "an operand may be a pandas object, whose index `np.where` would drop"


def check(facts: Facts) -> Iterator[Finding]:
    for run in facts.runs:
        if "shape" in (outputs := outputs_of(run)) and outputs <= {"shape", "time"}:
            continue
        visits = (*run.trace.marks("allocates"), *run.trace.marks("masks"))
        for visit in {visit.effect.site.node: visit for visit in reversed(visits)}.values():
            mark = visit.effect
            if read := first_read(facts, run, visit):
                yield (_masked if mark.name == "masks" else _allocated)(mark, read).concerning(run, visit)


def _allocated(mark: Mark, read: Site) -> Finding:
    site = mark.site
    assert isinstance(site.node, ast.Call)
    callee = site.at(site.node.func)
    message = f"`{callee.text}()` holds whatever the memory held, and {read.place} reads it before anything fills it"
    if any(isinstance(n, ast.Call) and dotted(n.func).endswith("Parameter") for n in site.file.ancestors(site.node)):
        return Finding(site, message, "Initialise it with one of the functions in `torch.nn.init`")
    zeros = mark.detail.replace("empty", "zeros")
    if isinstance(callee.node, ast.Attribute) and "empty" in callee.node.attr:
        text = f"{site.at(callee.node.value).text}.{callee.node.attr.replace('empty', 'zeros')}"
    else:
        text = code(f"{{{zeros}}}")
    fixes = [Fix("Start from zeros", (Replace(callee, text),))] if zeros != mark.detail else []
    return Finding(site, message, "Start from `zeros`, or fill it first", fixes)


def _masked(mark: Mark, read: Site) -> Finding:
    site = mark.site
    assert isinstance(site.node, ast.Call)
    mask = next((keyword.value for keyword in site.node.keywords if keyword.arg == "where"), None)
    fixes = []
    if mask and not any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(mask)):  # It runs twice.
        edit = Replace(site, code("{numpy.where}({mask}, {call}, 0)", mask=site.at(mask).text, call=site.text))
        fixes.append(Fix("Put zeros in the other cells", (edit,), risk="" if mark.detail else _MAY_BE_A_SERIES))
    reads = "" if read.place == site.place else f", and {read.place} reads them"
    message = f"With `where=` and no `out=`, the other cells hold whatever the memory held{reads}"
    return Finding(site, message, "Pass `out=` an array of zeros of the result's shape", fixes)
