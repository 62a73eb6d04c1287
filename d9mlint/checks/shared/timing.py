"""Scripts whose only result is how long something takes, which no seed or mode can make repeat."""

import ast
import re

from d9mlint.analysis.entries import main_guard
from d9mlint.analysis.names import LOGGING, dotted
from d9mlint.analysis.program import Run

_PURPOSE = re.compile(r"(^|_)(bench(marks?)?|profil(e|er|ing)|timing|speed|latency|throughput)(_|$)", re.IGNORECASE)
_CLOCK = re.compile(r"\b(time\.time|perf_counter|monotonic|default_timer|timeit|elapsed_time)\b")
_RESULT = re.compile(
    r"(^|_)(acc|accuracy|top\d|scores?|metrics?|rewards?|auc|psnr|item|save\w*|fit|evaluate|dataset|data_?loader)(_|$)",
    re.IGNORECASE,
)
_COMPLAINT = re.compile(r"\.(error|exception|warn|warning)$")
_VALUE = re.compile(r"loss|error|output|pred")


def only_measures_time(run: Run) -> bool:
    """The script or its main function is named for that, reads a clock, and has no data, score or saved model."""
    if run.entry is None:
        return False
    file = run.entry.file
    guard = main_guard(file)
    calls = [dotted(node.func) for node in ast.walk(guard) if isinstance(node, ast.Call)] if guard else []
    is_named = _PURPOSE.search(file.path.stem) or (len(calls) == 1 and _PURPOSE.search(calls[0]))
    if not (is_named and _CLOCK.search(file.text)):
        return False
    for node in file.nodes:
        if isinstance(node, ast.Name | ast.Attribute) and _RESULT.search(dotted(node).rpartition(".")[2]):
            return False
        if isinstance(node, ast.Call) and (dotted(node.func) == "print" or LOGGING.search(dotted(node.func))):
            shown = (part for argument in node.args for part in ast.walk(argument))
            if not _COMPLAINT.search(dotted(node.func)) and any(_VALUE.search(dotted(part)) for part in shown):
                return False
    return True
