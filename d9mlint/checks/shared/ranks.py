"""Programs that run once per rank or array job: they differ in their noise, and agree on a split."""

import ast
import re
from typing import Any

from d9mlint.analysis.effects import Draw
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import code
from d9mlint.checks.shared.facts import Facts
from d9mlint.source.files import Site

_JOBS = ("SLURM_ARRAY_TASK_ID", "PBS_ARRAYID", "SGE_TASK_ID", "JOB_COMPLETION_INDEX")
_VARIABLES = (*_JOBS, "RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")
_READ = re.compile("|".join(rf"""[\[(]["']{name}["']""" for name in _VARIABLES))
# In the order in which Lightning reads them.
_ANY_LAUNCHER = 'int({os.getenv}("RANK") or {os.getenv}("LOCAL_RANK") or {os.getenv}("SLURM_PROCID") or 0)'
_SPLITS = re.compile(r"split|Fold")
_REORDERS = re.compile(r"\.(shuffle|permutation|randperm|sample|choice)$")
_HELD_OUT = re.compile(r"(\b|_)(val|valid|validation|test|eval|dev|held_?out)(_\w+)?\b[\w, ]*=[^=]")


def rank_mark(run: Run) -> Visit[Any] | None:
    return next((m for m in run.trace.marks("distributed") if m.effect.row and not m.context.process), None)


def rank_code(facts: Facts, run: Run) -> str:
    """Code for the number that tells the copies of a script apart, or the empty string if it runs alone."""
    mark = rank_mark(run)
    if mark and mark.effect.row.rank_code:
        return code(mark.effect.row.rank_code)
    if mark:
        return code(_ANY_LAUNCHER)
    files = [file for file in facts.program.modules.matching(_READ) if file in facts.files_of(run)]
    read = [
        name for file in files for name in _VARIABLES if re.search(rf"""[\[(]["']{name}["'](?!\] *=[^=])""", file.text)
    ]
    name = next((name for name in _VARIABLES if name in read), "").removeprefix("LOCAL_")
    return code(
        _ANY_LAUNCHER if "LOCAL_RANK" in read and name == "RANK" else name and f'int({{os.environ}}.get("{name}", 0))'
    )


def is_distributed(facts: Facts, run: Run) -> bool:
    return bool(run.trace.marks("distributed") or (run.entry and facts.once(rank_code, run)))


def is_read_in(site: Site) -> bool:
    return bool(re.search(r"rank|environ|getenv|process_index", site.text, re.IGNORECASE))


def is_split(draw: Visit[Draw]) -> bool:
    """Whether a draw decides which rows are held out."""
    effect = draw.effect
    if _SPLITS.search(effect.name.rpartition(".")[2]):
        return True
    statement = effect.site.statement
    block: list[ast.stmt] = getattr(statement.parent, "body", [])
    if not (_REORDERS.search(effect.name) and statement.node in block):
        return False
    following = block[block.index(statement.node) :][:5]
    is_named = "split" in getattr(statement.parent, "name", "")
    return is_named or any(_HELD_OUT.search(statement.at(node).text) for node in following)
