"""How long a check takes beside a bare parse of the same files, and how its time and memory grow.

python benchmarks/check_speed.py [--only speed|growth] [--cpu] [PACKAGE_OR_FOLDER ...]

Growth is measured for copies of the first project, and for the made-up shapes in `check_shapes.py`.
"""

import argparse
import ast
import importlib.util
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from check_shapes import SHAPES

from d9mlint.engine.store import FOLDER

# Each tree is dropped at once, which is the fastest way to parse: keeping them makes the collector scan them.
PARSE = """
import ast, pathlib
for path in pathlib.Path('.').rglob('*.py'):
    try: ast.parse(path.read_bytes())
    except SyntaxError: pass
"""
COMMANDS = {
    "parse": ["-c", PARSE],
    "ruff": ["-m", "ruff", "check", "--isolated", "--no-cache", "--exit-zero", "--silent"],
    "check": ["-m", "d9mlint"],
}
WARM_TARGET = 0.5


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def run(name: str, project: Path, cpu: bool, *, one_core: bool = False) -> Cost:
    """Each run is a new process. Memory is that of its largest process, where the system tells."""
    pin = None
    if one_core and hasattr(os, "sched_setaffinity"):
        pin = partial(os.sched_setaffinity, 0, [min(os.sched_getaffinity(0))])
    start, usage = time.perf_counter(), None
    with tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, "-I", *COMMANDS[name]]
        process = subprocess.Popen(command, cwd=project, stdout=subprocess.DEVNULL, stderr=errors, preexec_fn=pin)
        if hasattr(os, "wait4"):
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        process.wait()
        seconds = time.perf_counter() - start
        errors.seek(0)
        # A real project may hold a file that does not parse. Any other error would make the time meaningless.
        faults = [line for line in errors if line.startswith(("error", "Traceback")) and "syntax" not in line]
    if faults or process.returncode not in (0, 1, 2):
        sys.exit(f"error: {name} failed with status {process.returncode}:\n{''.join(faults)}")
    if usage is None:
        return Cost(seconds, float("nan"))
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return Cost(usage.ru_utime + usage.ru_stime if cpu else seconds, megabytes)


def cold(project: Path, cpu: bool, *, one_core: bool = False) -> Cost:
    for cache in list(project.rglob(FOLDER)):
        shutil.rmtree(cache)
    return run("check", project, cpu, one_core=one_core)


def locate(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name).resolve()
    spec = importlib.util.find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        sys.exit(f"error: {name} is neither a folder nor an installed package")
    return Path(next(iter(spec.submodule_search_locations)))


def copies(source: Path, project: Path, count: int) -> None:
    for path in source.rglob("*.py"):
        for number in range(count):
            copy = project / f"copy{number}" / source.name / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


@contextmanager
def scratch_project(fill: Callable[[Path, int], None], size: int) -> Iterator[tuple[Path, int]]:
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch)
        (project / "pyproject.toml").touch()
        fill(project, size)
        yield project, sum(path.read_bytes().count(b"\n") for path in project.rglob("*.py"))


def edits(project: Path) -> Iterator[None]:
    """Each step adds a statement to a random function of a random file."""
    rng, paths = random.Random(0), sorted(project.rglob("*.py"))
    for path in rng.sample(paths, len(paths)):
        with suppress(SyntaxError):
            lines = path.read_bytes().splitlines(keepends=True)
            functions = (node for node in ast.walk(ast.parse(b"".join(lines))) if isinstance(node, ast.FunctionDef))
            last = (function.body[-1] for function in functions if not hasattr(function.body[-1], "decorator_list"))
            if places := [node for node in last if lines[node.lineno - 1][: node.col_offset].isspace()]:
                node = rng.choice(places)
                lines.insert(node.lineno - 1, lines[node.lineno - 1][: node.col_offset] + b"edited = len(__name__)\n")
                path.write_bytes(b"".join(lines))
                yield


def speed(source: Path, options: argparse.Namespace) -> str:
    with scratch_project(partial(copies, source), 1) as (project, lines):
        timed = partial(run, project=project, cpu=options.cpu)
        rounds = [
            (timed("parse"), timed("ruff"), cold(project, options.cpu), timed("check")) for _ in range(options.repeats)
        ]
        # Other work on the machine only ever adds time, so the fastest run of each is the best estimate.
        parse, *others = (min(costs) for costs in zip(*rounds, strict=True))
        edited = [timed("check").seconds for _ in zip(range(options.edits), edits(project), strict=False)]
    times = (*(cost.seconds for cost in others), statistics.median(edited), max(edited))
    within = f"{sum(seconds <= WARM_TARGET * parse.seconds for seconds in edited)} of {len(edited)}"
    ratios = (f"{seconds / parse.seconds:.2f}" for seconds in times)
    memory = f"{others[1].megabytes / lines * 1000:.2f}"
    return row(source.name, f"{lines:,}", f"{parse.seconds:.1f} s", *ratios, within, memory)


def growth(name: str, fill: Callable[[Path, int], None], size: int, cpu: bool) -> str:
    """On one core, so that one process does all the work and holds all the memory."""
    measured = []
    for factor in (1, 10):
        with scratch_project(fill, size * factor) as (project, lines):
            measured.append(cold(project, cpu, one_core=True))
    small, large = measured
    times, memory = large.seconds / small.seconds, large.megabytes / small.megabytes
    return row(
        name, f"{lines:,}", f"{large.seconds:.1f} s", f"{times:.1f}", f"{large.megabytes:.0f} MB", f"{memory:.1f}"
    )


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def heading(*cells: str) -> str:
    return f"\n{row(*cells)}\n{row(*['---'] * len(cells))}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("projects", nargs="*", default=["keras", "sklearn", "jax", "transformers"])
    parser.add_argument("--only", choices=("speed", "growth"))
    parser.add_argument("--cpu", action="store_true", help="count CPU time, of all processes, for a busy machine")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--edits", type=int, default=11)
    options = parser.parse_args()
    sources = [locate(name) for name in options.projects]
    if options.only != "growth":
        edited = ("One edit, median", "One edit, worst", f"Edits within {WARM_TARGET}")
        print(heading("Project", "Lines", "`ast.parse`", "ruff", "Cold", "Unchanged", *edited, "GB per million lines"))
        for source in sources:
            print(speed(source, options), flush=True)
    if options.only != "speed":
        print(heading("Ten times the size", "Lines", "Time", "Growth", "Memory", "Growth"))
        print(growth(f"Copies of {sources[0].name}", partial(copies, sources[0]), 1, options.cpu), flush=True)
        for name, (fill, size) in SHAPES.items():
            print(growth(name, fill, size, options.cpu), flush=True)


if __name__ == "__main__":
    main()
