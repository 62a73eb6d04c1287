"""Programs that run once per rank or array job: they differ in their noise, and agree on a split."""

import ast
import re
from typing import Any

from d9mlint.analysis.effects import Call, Draw
from d9mlint.analysis.flow import PROCESSES, Visit
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import code
from d9mlint.checks.shared.facts import Facts
from d9mlint.source.files import Site

_JOBS = ("SLURM_ARRAY_TASK_ID", "PBS_ARRAYID", "SGE_TASK_ID", "JOB_COMPLETION_INDEX")
_VARIABLES = (*_JOBS, "RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")
_READ = re.compile("|".join(rf"""[\[(]["']{name}["']""" for name in _VARIABLES))
_FOR_LIGHTNING = ("RANK", "LOCAL_RANK", "SLURM_PROCID")  # In the order in which it reads them.
_HAS_RANKS = re.compile(r"""[\[(]["']WORLD_SIZE["'](?!\] *=[^=])|\.get_rank\(""")
_RANK_OPTION = re.compile(r"""["']--rank["']""")
_SPLITS = re.compile(r"split|Fold")
_REORDERS = re.compile(r"\.(shuffle|permutation|randperm|sample|choice)$")
_HELD_OUT = re.compile(r"(\b|_)(val|valid|validation|test|eval|dev|held_?out)(_\w+)?\b[\w, ]*=[^=]")


def rank_mark(run: Run) -> Visit[Any] | None:
    return next((m for m in run.trace.marks("distributed") if m.effect.row and not m.context.process), None)


def rank_code(facts: Facts, run: Run) -> str:
    """Code for the number that tells the copies of a script apart, or the empty string if it runs alone."""
    mark, names = rank_mark(run), facts.once(variables_read, run)
    if (
        mark
        and mark.effect.row.rank_code
        and (set(names) <= {"RANK", "LOCAL_RANK"} or "environ" not in mark.effect.row.rank_code)
    ):
        return code(mark.effect.row.rank_code)
    if mark and not mark.effect.row.rank_code:
        names = _FOR_LIGHTNING
    elif names and names[0] in _JOBS:
        names = names[:1]
    elif "LOCAL_RANK" in names or mark:  # On several nodes, only `RANK` tells them all apart.
        names = tuple(dict.fromkeys(("RANK", *names)))
    if len(names) == 1:
        return code(f'int({{os.environ}}.get("{names[0]}", 0))')
    return code("int(" + "".join(f'{{os.getenv}}("{name}") or ' for name in names) + "0)") if names else ""


def variables_read(facts: Facts, run: Run) -> tuple[str, ...]:
    """Those that name a rank or a job, and that are read at import or in a function which the script calls."""
    found = set()
    for file in facts.files_with(run, _READ):
        assert run.entry is not None
        called = {call.effect.function.node for call in run.trace.of(Call)}
        for node in file.nodes_near(*_VARIABLES):
            if isinstance(node, ast.Constant) and node.value in _VARIABLES:
                around = list(file.ancestors(node))
                function = next((n for n in around if isinstance(n, ast.FunctionDef)), None)
                is_named = function is None or function in called or f"{function.name}(" in run.entry.file.text
                if is_named and not isinstance(getattr(around[0], "ctx", None), ast.Store):
                    found.add(node.value)
    if (
        not (found or rank_mark(run))
        and run.entry
        and _HAS_RANKS.search(run.entry.file.text)
        and not _spawns_ranks(run)
    ):
        found.add("RANK")  # It joins a group through a call that no table lists.
    return tuple(name for name in _VARIABLES if name in found)


def _spawns_ranks(run: Run) -> bool:
    return any(worker.spawn.kind in PROCESSES for worker in run.trace.workers)


def is_array_job(facts: Facts, run: Run) -> bool:
    return not set(_JOBS).isdisjoint(facts.once(variables_read, run))


def unknown_rank(facts: Facts, run: Run) -> str:
    """Why the environment may not hold the rank, or the empty string."""
    mark = rank_mark(run)
    if mark and re.search(r"num_nodes=(?!1\b)", mark.effect.site.text):
        return "the rank among several nodes is not known this early"
    if mark and re.search(r"\brank=(?!0\b)", mark.effect.site.text) and not facts.once(variables_read, run):
        return f"the rank is not known before {mark.effect.site.place}, so every rank would draw the same noise"
    if mark and re.search(r"\brank=[\w.]+\.rank\b", mark.effect.site.text):
        if not set(facts.program.modules.matching(_RANK_OPTION)).isdisjoint(facts.files_of(run)):
            return "ranks that only `--rank` tells apart would draw the same noise"
    return ""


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
