"""What a run reports once its training is over, such as a test score, set beside what a resumed run reports.

A resumed run has other logs. So only the files and the kinds of line that a stopped run never got to are compared.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from d9mlint.verify.masks import Masks, split_numbers
from d9mlint.verify.mismatches import Mismatch
from d9mlint.verify.runner import Run

# Where the run began, or a mean or a sum since then, as `Trainer` reports. The steps themselves agree.
_SINCE_THE_START = re.compile(
    r"(?i)(train(ing)?[ _/-]?loss|total_flos|(?<![a-z])(start|resum)\w*( [a-z]+){0,2})\W{1,40}[\d.]+(e[-+]?\d+)?"
)
_Key = tuple[str, str, str]  # The kind of output, its masked name, and the shape of a line.


def unlike(whole: Run, other: Run, stopped: Run) -> dict[_Key, Mismatch]:
    """For each shape of line that both runs have equally often, the first pair that differs."""
    masks = Masks(whole.trace.outputs.evidence | other.trace.outputs.evidence | stopped.trace.outputs.evidence)
    logs = {masks.apply(each.name) for each in stopped.trace.outputs.items if each.kind == "file"}
    logged = {key for key, _, _ in _lines(stopped, masks, logs)}
    theirs: defaultdict[_Key, list[str]] = defaultdict(list)
    ours: defaultdict[_Key, list[tuple[str, str]]] = defaultdict(list)
    for key, _, line in _lines(other, masks, logs):
        theirs[key].append(line)
    for key, name, line in _lines(whole, masks, logs):
        ours[key].append((name, line))
    # A resumed run may take the next free name for its folder, and say where its results are.
    folders = [each for each in other.trace.outputs.evidence.folders - whole.trace.outputs.evidence.folders if each[2:]]
    found: dict[_Key, Mismatch] = {}
    for key in (key for key in ours if key not in logged and len(ours[key]) == len(theirs[key])):
        for (name, one), again in zip(ours[key], theirs[key], strict=True):
            left = {masks.apply(_SINCE_THE_START.sub("", line)) for line in (one, again)}
            if len(left) > 1 and not any(each in again for each in folders):
                found.setdefault(key, Mismatch(key[0], name, (one, again)))
    return found


def _lines(run: Run, masks: Masks, logs: set[str]) -> Iterator[tuple[_Key, str, str]]:
    """Of the files, those that the user's code saves. A library's own hold its counts since the last start."""
    saved = {each["path"] for each in run.details.files if each.get("own")}
    for output in run.trace.outputs.items:
        name = masks.apply(output.name)
        if output.kind == "file" and (name in logs or str(run.details.written[output.name]) not in saved):
            continue
        for line in (each for each in output.lines() if "/data.pkl: " not in each):  # As a checkpoint does.
            yield (output.kind, name, split_numbers(masks.apply(line))[0]), output.name, line
