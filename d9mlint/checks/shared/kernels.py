"""What the rules about kernels share: which ops run on which device, and what the switches say there."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from d9mlint.analysis.effects import Mendable, Op, Switch
from d9mlint.analysis.flow import SUBSTITUTE, UNKNOWN, Status, Visit
from d9mlint.analysis.names import dotted
from d9mlint.analysis.program import Run
from d9mlint.checks.finding import Edit, Fix, Replace
from d9mlint.checks.shared.availability import is_supported
from d9mlint.checks.shared.burden import assumed_ops
from d9mlint.checks.shared.facts import Facts
from d9mlint.checks.shared.gradients import is_harmless
from d9mlint.checks.shared.seed_fixes import argument_of, set_argument
from d9mlint.source.files import Site, SourceFile
from d9mlint.tables.schema import Row

_TO_CPU = re.compile(r"""\.cpu\(\)|\.to\(["']cpu["']\)""")
_BACK = re.compile(r"""\.cuda\(|\.to\((?!["']cpu)""")
TITLES = {"torch": "PyTorch", "tensorflow": "TensorFlow", "jax": "JAX"}


def uses_gpu(facts: Facts, run: Run, framework: str) -> bool:
    if facts.settings.device:
        return facts.settings.device == "cuda"
    if any(not mark.context.arms for mark in run.trace.marks("no-gpu")):
        return False
    if framework == "jax" or framework == keras_backend(facts, run) == "torch":  # They take a GPU unasked.
        return True
    if framework == "tensorflow":  # It takes a GPU unasked.
        builds = {name for name in facts.program.project.requirements if name in ("tensorflow", "tensorflow-gpu")}
        return "tensorflow-cpu" not in facts.program.project.requirements or bool(builds)
    runs = [run] if run.entry else facts.runs
    return any(mark.effect.detail == framework for other in runs for mark in other.trace.marks("gpu"))


def live_ops(facts: Facts, run: Run) -> list[Visit[Op]]:
    """The ops that go wrong on a device that this run can use, given whether it takes their gradient.

    Those that `d9m` substitutes where they run are left out.
    """
    if run not in facts.live_ops:
        facts.live_ops[run] = [op for op in _on_their_device(facts, run) if not _is_substituted(facts, run, op)]
    return facts.live_ops[run]


def can_substitute(facts: Facts, row: Row) -> bool:
    return row.substituted and is_supported(facts, row)


def _is_substituted(facts: Facts, run: Run, op: Visit[Op]) -> bool:
    row = op.effect.row
    return row.substituted and switch_at(run, op, SUBSTITUTE).kind in ("on", UNKNOWN) and is_supported(facts, row)


def _on_their_device(facts: Facts, run: Run) -> list[Visit[Op]]:
    trains = any(other.trace.marks("gradient") for other in ([run] if run.entry else facts.runs))
    on_gpu = {framework: uses_gpu(facts, run, framework) for framework in TITLES}
    backend = keras_backend(facts, run)
    found = []
    for visit in run.trace.of(Op):
        row, scopes = visit.effect.row, visit.context.scopes
        if row.phase == "backward" and (
            not trains or "pipeline" in scopes or ("no-grad" in scopes and not is_layer(visit))
        ):
            continue
        is_for_another_backend = row.library.library == "keras" and row.library.framework != backend
        if is_for_another_backend or (row.unless and run.trace.marks(row.unless)):
            continue
        gpu = on_gpu.get(row.library.framework, False) and not _is_in_pipeline(visit)
        site = visit.effect.site
        gpu = gpu and not (facts.once(_mentions_cpu, site.file) and facts.once(_is_moved_to_cpu, site))
        threads = visit.state.get("torch.threads", Status(""))
        if row.device == "any" or (gpu if row.device == "cuda" else not gpu and threads.kind != "off"):
            if not is_harmless(facts, run, visit):
                found.append(visit)
    return found + [op for op in assumed_ops(facts.program, run) if on_gpu[op.effect.row.library.framework]]


def keras_backend(facts: Facts, run: Run) -> str:
    """The framework whose kernels Keras runs. The empty string for one that has no GPU kernels."""
    for other in [run] if run.entry else facts.runs:
        for mark in other.trace.marks("keras-backend"):
            return mark.effect.detail * (mark.effect.detail != "tensorflow")
    declared = facts.program.project.requirements
    if "keras" in declared and not any("tensorflow" in name for name in declared):
        return next((name for name in ("jax", "torch") if name in declared), "tensorflow")
    return "tensorflow"


def is_layer(op: Visit[Op]) -> bool:
    """A layer is seen where it is made, and runs later."""
    return op.effect.name.rpartition(".")[2][:1].isupper() or op.effect.name.endswith(
        ("from_pretrained", "from_config")
    )


def switch_at(run: Run, op: Visit[Any], switch: str) -> Status:
    """A switch as it stands when the op runs: for a layer or a backward kernel, at the next gradient."""
    state = op.state
    if isinstance(op.effect, Op) and (op.effect.row.phase == "backward" or is_layer(op)):
        gradient = run.trace.next_in_process("gradient", op)
        if gradient is None and switch.endswith(("mode", SUBSTITUTE)) and is_ever_on(run, switch):
            callers = {frame.site for frame in op.context.stack}  # A trainer's `fit` runs the op and its gradient.
            if not any(mark.effect.site in callers for mark in run.trace.marks("gradient")):
                return Status(UNKNOWN)
        state = gradient.state if gradient else state
    return state.get(switch, Status(""))


def is_ever_on(run: Run, switch: str) -> bool:
    return any(v.effect.switch == switch and v.effect.position in ("on", UNKNOWN) for v in run.trace.of(Switch))


def settings_of(effect: Mendable) -> str:
    """The row's `mend`, for a message."""
    settings = ((name.rpartition(".")[2], text) for name, text in effect.row.mend.items())
    return ", ".join(f"`{text}`" if name == "value" else f"`{name}={text}`" for name, text in settings)


def mend(effect: Mendable, note: str = "", *, risk: str = "") -> Fix | None:
    site, statement = effect.site, effect.site.statement.node
    edits: list[Edit] = []
    if effect.direct:
        for name, text in effect.row.mend.items():
            if argument_of(site, effect.row, [name]):
                edits.append(set_argument(site, effect.row, name, text))
            elif literal := effect.literals.get(name):  # It comes through `**settings`.
                edits.append(Replace(literal, text))
        edits = edits or list(_added(site, effect.row))
    elif isinstance(statement, ast.Assign) and statement.targets == [site.node] and "value" in effect.row.mend:
        edits.append(Replace(site.at(statement.value), effect.row.mend["value"]))
    return Fix(f"Use {settings_of(effect)}", tuple(edits), note, risk) if edits else None


def _added(site: Site, row: Row) -> Iterator[Edit]:
    """The row's `mend` for a call that leaves it to a default. `params.key` is an entry of a dict that is passed."""
    call = site.node
    if not isinstance(call, ast.Call) or any(keyword.arg is None for keyword in call.keywords):
        return
    for name, text in row.mend.items():
        parameter, _, key = name.partition(".")
        if not key:
            yield set_argument(site, row, name, text)
        elif given := argument_of(site, row, [parameter]):
            entries = zip(given.node.keys, given.node.values, strict=True) if isinstance(given.node, ast.Dict) else ()
            old = next((value for k, value in entries if isinstance(k, ast.Constant) and k.value == key), None)
            yield Replace(site.at(old), text) if old else Replace(given, f'{{**{given.text}, "{key}": {text}}}')


def _mentions_cpu(facts: Facts, file: SourceFile) -> bool:
    return file in facts.program.modules.matching(_TO_CPU)


def _is_moved_to_cpu(facts: Facts, site: Site) -> bool:
    """As in `F.ctc_loss(log_probs.cpu(), ...)`, the usual way round a GPU kernel."""
    node = site.node
    if not isinstance(node, ast.Call):
        return False
    inputs = [*node.args[:1], *([node.func.value] if isinstance(node.func, ast.Attribute) else [])]
    block = getattr(site.statement.parent, "body", [])
    earlier = [s for s in block if isinstance(s, ast.Assign) and s.lineno < node.lineno]
    latest = {dotted(target): statement.value for statement in earlier for target in statement.targets}
    values = (latest.get(value.id, value) if isinstance(value, ast.Name) else value for value in inputs)
    pieces = (_TO_CPU.split(site.at(value).text) for value in values)
    return any(len(parts) > 1 and not _BACK.search(parts[-1]) for parts in pieces)


def _is_in_pipeline(op: Visit[Op]) -> bool:
    """`tf.data` runs its functions on the CPU."""
    return "pipeline" in op.context.scopes or any(w.spawn.kind in ("map", "loader") for w in op.context.workers())
