"""Put a difference into words: its kind, its reason and its remedy."""

import re
import shlex
from dataclasses import replace

from d9mlint.verify import comparison, sources
from d9mlint.verify.comparison import Parting
from d9mlint.verify.kernels import Kernel
from d9mlint.verify.origins import DRAWN, Origin, Place
from d9mlint.verify.runner import Run
from d9mlint.verify.traces import STAGES, Event
from d9mlint.verify.verdicts import Difference

_WORDS = re.compile(r"(?<![\w/.-])[A-Za-z]+(?:[ _][A-Za-z]+)*(?![\w/])")  # Not those of a path.
_STREAMS = {
    "random": ("Python's `random`", "random.seed(seed)"),
    "numpy": ("NumPy's global generator", "np.random.seed(seed)"),
    "torch": ("PyTorch's generator", "torch.manual_seed(seed)"),
    "cuda": ("PyTorch's CUDA generator", "torch.manual_seed(seed)"),
    "keras": ("the generators of Keras's layers", "keras.utils.set_random_seed(seed)"),
    "tensorflow": ("TensorFlow's generator", "tf.random.set_seed(seed)"),
}
_REASONS = {
    "unseeded-rng": (
        "This line draws from {stream}, which nothing had seeded.",
        "Call `{seed}` at the start of the program, or `d9m.seed(seed)` for every generator.",
    ),
    "late-seed": ("This line draws from {stream} before {seeded_at} seeds it.", "Move the seed call before this line."),
    "entropy-seed": ("This line sets a seed that is different in every run.", "Give it a fixed seed."),
    "unseeded-generator": (
        "The generator on this line starts differently in every run. No global seed reaches it.",
        "Give the generator a seed of its own.",
    ),
    "worker-rng": (
        "Several threads draw from {stream}, so timing decides which of them gets which number.",
        "Give each thread a generator of its own.",
    ),
    "unordered-iteration": (
        "This line depends on a hash or on the order of a set, which changes from one process to the next.",
        "Keep the items in a list or in `dict.fromkeys(items)`, which hold their order, and use `hashlib` in place of "
        "`hash()`. `sorted()` serves for strings and numbers only.",
    ),
    "unsorted-listing": ("This line lists a folder, and gets another listing in each run.", "Wrap it in `sorted()`."),
    "completion-order": ("This line takes results in the order in which they finish.", "Take them in a fixed order."),
    "unseeded-worker": (
        "This line draws from {stream} in a worker process, which no seed has reached.",
        "Seed each task from a number that the parent sends with it.",
    ),
    "xla-draw": (
        "XLA compiles this draw to a generator of its own, which ignores TensorFlow's seeds.",
        "Use a `tf.random.stateless_*` op or a seeded `tf.random.Generator`.",
    ),
    "parallel-draws": (
        "Parallel calls of this function share state, so timing may decide which element gets which draw.",
        "Use `tf.random.stateless_*` ops keyed by the element, or call `d9m.enable()` first.",
    ),
}
_BY_STAGE = {"initial": "initial-weights", "order": "data-order", "batch": "data", "inputs": "data"}
_BY_CAUSE = {
    "clock": (
        "This line reads the clock, and the result depends on it.",
        "Count steps in place of time. If the time is only reported, print its unit, as in `1.5 s`, or `--ignore` it.",
    ),
    "identifier": (
        "This line makes an id that is new in every run, and the result depends on it.",
        "Where an id is sorted, hashed or saved, number the items or draw it from a seeded generator.",
    ),
    "memory": (
        "This line leaves memory unfilled, and what that held reaches the result.",
        "Fill it: use `zeros` in place of `empty`, initialise the parameter, or give a call with `where=` an `out=`.",
    ),
    "threads": (
        "This line gives unequal results for equal inputs. It runs threads, whose timing varies.",
        "Have it use one thread, or combine the threads' results in a fixed order.",
    ),
    "workers": (
        "This line gives unequal results for equal inputs. It starts worker processes, which no seed here reaches.",
        "Send a seed with each task, or call `d9m.enable(seed=seed)` at the start of the program.",
    ),
}
# Ops that deterministic mode does not put right.
_OWN_REMEDIES = {
    "aten::linalg_lstsq": (
        'Pass `driver="gelsd"`. The default CPU driver reads unfilled memory, and deterministic mode only freezes its '
        "wrong answers for a matrix that lacks full rank."
    ),
}
_TRY_THE_GUARD = (
    "Run it under `d9mlint run --seed 0`, which seeds every generator that Python can reach. If the runs still differ, "
    "the cause is in a library's compiled code, or is timing."
)
_OWN_FOLDER = "Write `{run}` in the command where it names its output folder, so that each run has its own."


def bare(parting: Parting, first: Run, second: Run) -> Difference:
    """What the two traces say by themselves."""
    found = Difference(
        (first.name, second.name),
        parting.stage,
        _BY_STAGE.get(parting.stage, "unknown"),
        "The replays did not show where the difference comes from.",
        _TRY_THE_GUARD,
        parting.step,
        parting.track.rank if parting.track else None,
        site=next(iter(sites(parting)), None),
        file=parting.file,
        losses=comparison.losses(parting),
    )
    if parameter := _parameter(parting):
        found.parameter = parameter["name"]
    found.printed = parting.lines
    if parting.file is not None:
        writers = (
            run.details.writer(run.details.written[parting.file])
            for run in (second, first)
            if parting.file in run.details.written
        )
        found.site = next(writers, None)
        found.help += f" If the file holds no result, leave it out with `--ignore {shlex.quote(parting.file)}`."
    elif words := _WORDS.findall((parting.lines or ("", ""))[0] or ""):
        pattern = shlex.quote(max(words, key=len))
        found.help += f" If the line holds no result, as with memory in use, leave it out with `--ignore {pattern}`."
    if parting.streams and found.cause == "unknown":
        found.cause = "random-draw"
        names = " and ".join(map(stream_name, parting.streams))
        found.why = f"This step draws from {names}, whose state differs."
    elif parting.stage == "steps":
        ours, theirs = (track.length if track else 0 for track in parting.tracks)
        found.why = f"Every step that both take is identical, but {first.name} takes {ours} and {second.name} {theirs}."
        found.help = "Look at what ends the training, such as a time limit or an early stop on a score that varies."
    elif parting.stage == "weights" and "gradients" in parting.records[0]:
        found.why = (
            "The gradients are equal, so the update differs: look at the learning rate and the optimizer's state."
        )
    return found


def stream_name(stream: str) -> str:
    return _STREAMS.get(stream, (stream,))[0]


def sites(parting: Parting) -> list[Place]:
    """The lines at which the stage that differs, and those after it, were recorded. The run just made knows best."""
    record = parting.records[1] or parting.records[0]
    stages = STAGES[STAGES.index(parting.stage) :] if parting.stage in STAGES else ("weights",)
    if parting.stage == "gradients":  # They are read at the step, and made by the backward pass.
        stages = ("loss", *stages)
    found = [(_parameter(parting) or {}).get("site"), *map(record.get("sites", {}).get, stages)]
    return list(dict.fromkeys((site[0], site[1]) for site in found if site))


def by_origin(found: Difference, origin: Origin) -> Difference:
    found = replace(found, site=origin.site, path=origin.path, rule=origin.rule, library=origin.library, origin=origin)
    if origin.library:
        found.why = f"`{origin.library}` draws from a generator of its own, which starts differently in every run."
        everywhere = "all `d9m.enable(seed=seed)` at the start of the program, which seeds such generators."
        found.help = f"Pass `{origin.keyword}=` on this line, or c{everywhere}" if origin.keyword else f"C{everywhere}"
    elif reason := _REASONS.get(origin.hazard or "") or _REASONS.get(origin.rule or ""):
        stream, seed = _STREAMS.get(origin.stream or "", ("", ""))
        seeded_at = sources.shown(origin.seeded_at) if origin.seeded_at else ""
        found.why, found.help = (text.format(stream=stream, seed=seed, seeded_at=seeded_at) for text in reason)
    elif origin.cause:
        found.why, found.help = _BY_CAUSE[origin.cause]
    else:
        found.why = "This is the first line whose result differs. The replays did not show why."
    if cause := origin.cause or (
        "workers" if origin.hazard == "unseeded-worker" else "threads" * (origin.rule == "worker-rng")
    ):
        found.cause = cause
    elif found.stage not in ("initial", "order"):
        is_data = found.stage in ("batch", "inputs")
        if is_data and origin.loading and not (origin.orders and origin.hazard):
            found.cause = "augmentation"
        elif found.step and origin.orders:
            found.cause = "data-order"
        elif origin.rule in DRAWN:
            found.cause = "random-draw"
        elif origin.rule is not None:
            found.cause = "data-order"
    return found


def by_kernel(found: Difference, kernel: Kernel) -> Difference:
    op = kernel.op
    of = f" ({op['backward']})" if op["backward"] not in (None, op["op"]) else ""
    where = f"in the backward pass of this line{of}" if op["backward"] else "on this line"
    remedy = _OWN_REMEDIES.get(op["op"])
    if remedy is None and "::" in op["op"] and not op["op"].startswith(("aten::", "torchvision::")):
        remedy = "It is not the framework's op, so deterministic mode may not reach it. Use its library's own switch."
    elif remedy is None and op["strict"]:
        remedy = "Deterministic mode is on, and does not cover this op. `d9m.enable()` replaces it, or names a remedy."
    return replace(
        found,
        cause="kernel",
        why=f"`{op['op']}`, {where}, gave unequal outputs for equal inputs.",
        help=remedy or "Call `d9m.enable()` at the start of the program.",
        rule="nondeterministic-op" if remedy else "determinism-off",
        site=(op["site"][0], op["site"][1]) if op["site"] else found.site,
        rank=kernel.rank,
        op=op["op"],
        phase="backward" if op["backward"] else "forward",
    )


def by_hash_order(found: Difference, origin: Origin | None) -> Difference:
    found = replace(found, cause="hash-order", rule="unordered-iteration")
    agree = "Runs with one `PYTHONHASHSEED` agree, and runs with two do not."
    if origin is not None:
        found.site, found.path, found.origin = origin.site, origin.path, origin
    if origin is not None and origin.rule == "unordered-iteration":
        found.why = f"{_REASONS['unordered-iteration'][0]} {agree}"
        found.help = _REASONS["unordered-iteration"][1]
    else:
        found.why = f"{agree} The order of a set, perhaps inside a library, reaches the result."
        found.help = "Set `PYTHONHASHSEED=0` in the environment that starts Python. To set it from within is too late."
    return found


def by_resume(found: Difference, leftover: Event | None, evidence: str) -> Difference:
    name = found.runs[1].capitalize()
    why = f"{name} took up where an earlier run left off: {evidence}.{_reading(leftover)}"
    return _by_leftover(replace(found, cause="resume", why=why, help=_OWN_FOLDER, losses=[]), leftover)


def by_first_run(found: Difference) -> Difference:
    why = "The later runs agree. The first may have filled a cache that they found warm, or lost a rare race."
    return replace(found, cause="first-run", why=why, help="Verify again, with `--runs 5`.")


def by_cache(found: Difference, leftover: Event | None) -> Difference:
    why = f"A run that finds an earlier run's files gives another result than one that does not.{_reading(leftover)}"
    remedy = (
        "If it is a cache, seed again after the code that fills it, so that a run draws the same numbers with it and "
        f"without it. If it is a checkpoint: {_OWN_FOLDER[0].lower()}{_OWN_FOLDER[1:]}"
    )
    return _by_leftover(replace(found, cause="first-run", why=why, help=remedy), leftover)


def by_change(found: Difference, has_machine_changed: bool) -> Difference:
    """A command that repeats here, and differs from a saved trace."""
    what = "the code, the data, or what is listed below" if has_machine_changed else "the code or the data"
    why = f"The command repeats on this machine, so something has changed since the trace was saved: {what}."
    return replace(found, cause="change", why=why, help="If the change is intended, save a new trace with `--save`.")


def _by_leftover(found: Difference, leftover: Event | None) -> Difference:
    if leftover is not None:
        found.file = leftover["file"]
        found.site = (leftover["site"][0], leftover["site"][1]) if leftover["site"] else found.site
    return found


def _reading(leftover: Event | None) -> str:
    return f" This line reads `{leftover['file']}`, which an earlier run wrote." if leftover else ""


def _parameter(parting: Parting) -> Event | None:
    one, other = (record.get("parameters", ()) for record in parting.records)
    return next((theirs for ours, theirs in zip(one, other, strict=False) if ours["digest"] != theirs["digest"]), None)
