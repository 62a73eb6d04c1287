"""An environment's `reset` that does not hand its seed on."""

import ast
import re

from d9mlint.analysis.effects import DropsSeed, Seed
from d9mlint.analysis.flow import Visit
from d9mlint.analysis.names import dotted
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import Edit, Finding, Fix, Insert, SetArgument
from d9mlint.checks.shared.facts import Facts
from d9mlint.source.files import Site

_SEEDED_RESET = re.compile(r"\.reset\(\s*seed\s*=")
_REPEATS_EPISODES = "a caller passes `reset` one seed many times, so its episodes would become alike"


def dropped_seed(facts: Facts, run: Run, seed: Visit[Seed]) -> Finding | None:
    """The finding for an environment's generator, if no seed could reach it through `reset`."""
    if ".reset(" not in seed.effect.row.seed_with.get("after", ""):
        return None
    drops = (visit.effect for visit in run.trace.of(DropsSeed) if visit.effect.stream in seed.effect.streams)
    if (drop := next(drops, None)) is None:
        return None
    method = drop.site.node
    assert isinstance(method, ast.FunctionDef)
    call = "self.env.reset" if drop.is_wrapper else "super().reset"
    message = "This `reset` passes no seed on, so the environment's generator takes fresh entropy"
    if any(parameter.arg == "seed" for parameter in (*method.args.args, *method.args.kwonlyargs)):
        text = "seed"
    elif method.args.kwarg:
        text = f'{method.args.kwarg.arg}.get("seed")'
    else:
        return Finding(drop.site, message, f"Give it a `seed` parameter for `{call}(seed=seed)`, and pass a seed once")
    edit, risk = _pass_on(drop, method, text), _REPEATS_EPISODES if _is_given_one_seed_again(facts) else ""
    fixes = [Fix("Pass the seed on", (edit,), risk=risk)] if edit else []
    return Finding(drop.site, message, f"Call `{call}(seed={text})` before anything draws", fixes)


def _pass_on(drop: DropsSeed, method: ast.FunctionDef, text: str) -> Edit | None:
    for statement in method.body:
        for node in ast.walk(statement):
            if isinstance(node, ast.Call) and dotted(node.func) in (".reset", "self.env.reset"):
                is_plain = not node.args and isinstance(statement, ast.Expr | ast.Assign | ast.Return)
                return SetArgument(drop.site.at(node), "seed", None, text) if is_plain else None
    body = method.body[1:] if ast.get_docstring(method) else method.body
    return Insert(drop.site.at(body[0]), (f"super().reset(seed={text})",)) if body and not drop.is_wrapper else None


def _is_given_one_seed_again(facts: Facts) -> bool:
    for file in facts.program.modules.matching(_SEEDED_RESET):
        for node in file.nodes:
            if isinstance(node, ast.Call) and dotted(node.func).endswith(".reset"):
                if any(k.arg == "seed" and is_same_again(facts, Site(file, k.value)) for k in node.keywords):
                    return True
    return False


def is_same_again(facts: Facts, seed: Site) -> bool:
    """Whether the nearest loop or function around an expression runs it again, and binds none of its names."""
    used = {node.id for node in ast.walk(seed.node) if isinstance(node, ast.Name)}
    for node in seed.file.ancestors(seed.node):
        if isinstance(node, ast.For | ast.While | ast.ListComp):
            names = (name for name in ast.walk(node) if isinstance(name, ast.Name))
            return used.isdisjoint(name.id for name in names if isinstance(name.ctx, ast.Store))
        if isinstance(node, ast.FunctionDef) and not facts.is_once(node):
            return used.isdisjoint({arg.arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg)} - {"self"})
    return False
