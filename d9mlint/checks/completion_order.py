"""Results that are taken in the order in which they finish."""

import ast
import re
from collections.abc import Iterator

from d9mlint.analysis.effects import Reorder
from d9mlint.analysis.names import dotted
from d9mlint.analysis.values import Disorder
from d9mlint.checks.finding import Edit, Finding, Fix, Insert, Replace, SetArgument, some
from d9mlint.checks.shared.exposure import exposures, reaching
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.kernels import is_ever_on, mend, settings_of
from d9mlint.checks.shared.phrases import called

_NOTE = "Results now come in the order that the work was given, so one slow task holds up those after it."
_ONE_THREAD = "The forest now predicts on one thread, and so does any later fit of it."
_MAY_SKIP = (ast.Lambda, ast.IfExp, ast.BoolOp, ast.ListComp, ast.DictComp, ast.SetComp, ast.GeneratorExp)


def check(facts: Facts) -> Iterator[Finding]:
    for run, visit in exposures(facts, "completion"):
        disorder = visit.effect.disorder
        name = disorder.name.rpartition(".")[2]
        if not name and not any(worker.many and worker.spawn.site == disorder.site for worker in run.trace.workers):
            continue  # One worker at a time keeps its own order.
        subject = f"`{name}()` gives results" if "." in disorder.name else "These workers add their results"
        edit = _in_order(disorder)
        yield Finding(
            disorder.site,
            f"{subject} in the order that they finish{reaching(visit.effect)}",
            "Take the results in the order that the work was given, or sort them",
            [Fix("Take the results in order", (edit,), _NOTE)] if edit else [],
        ).concerning(run, visit)
    for run in facts.runs:
        estimators = set()
        for reorder in run.trace.of(Reorder):
            effect = reorder.effect
            if effect.row.why:
                estimator = (effect.site.file, called(effect).rpartition(".")[0])
                yield from [] if estimator in estimators else [_summed_in_threads(effect).concerning(run, reorder)]
                estimators.add(estimator)
            elif not (effect.row.library.framework == "tensorflow" and is_ever_on(run, "tensorflow.mode")):
                subject = called(effect) if effect.direct else f"`{effect.site.text}`"
                yield Finding(
                    effect.site,
                    f"{subject} lets results come in the order that they finish",
                    f"Use {settings_of(effect)}",
                    some(mend(effect, _NOTE)),
                ).concerning(run, reorder)


def _summed_in_threads(effect: Reorder) -> Finding:
    """An estimator's method, whose threads are a setting of the estimator."""
    site, fixes = effect.site, []
    match site.node:
        case ast.Call(ast.Attribute(estimator)) if dotted(estimator)[:1] not in ("", "."):
            is_in_place = not any(isinstance(n, _MAY_SKIP) for n in site.file.ancestors(estimator))
            if is_in_place and isinstance(site.statement.node, ast.Assign | ast.Expr | ast.Return):
                edit = Insert(site.statement, (f"{site.at(estimator).text}.set_params(n_jobs=1)",))
                fixes.append(Fix("Predict on one thread", (edit,), _ONE_THREAD))
    return Finding(site, f"{called(effect)} {effect.row.why}", effect.row.remedy, fixes)


def _in_order(disorder: Disorder) -> Edit | None:
    site = disorder.site
    match site.node:
        case ast.Call(ast.Attribute(pool, "imap_unordered") as method):
            return Replace(site.at(method), site.at(method).text.removesuffix("_unordered")) if pool else None
        case ast.Call(_, [futures], []) if disorder.name == "concurrent.futures.as_completed":
            is_ordered = disorder.source is not None and disorder.source.kind in ("list", "tuple", "dict")
            # `result()` waits for its future, but `done()` and the like would now find it running.
            only_waits = not any(word in site.file.text for word in (".done()", ".running()", ".cancel()"))
            if is_ordered and only_waits and not disorder.stepped:
                text = site.at(futures).text
                is_changed = re.search(rf"{re.escape(text)}(\.(pop|remove|append)|\[.*\] =)|del ", site.statement.text)
                return Replace(site, f"list({text})" if is_changed else text)
        case ast.Call() if disorder.name == "joblib.Parallel":
            return SetArgument(site, "return_as", None, '"generator"')
    return None
