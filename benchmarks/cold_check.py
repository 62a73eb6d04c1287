"""How long a cold check takes, as a multiple of the time that one process takes just to parse the same files.

python benchmarks/cold_check.py [PACKAGE_OR_FOLDER ...]
"""

import argparse
import importlib.util
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Each tree is dropped at once, which is the fastest way to parse: keeping them makes the collector scan them.
PARSE = "import ast, pathlib\nfor path in pathlib.Path('.').rglob('*.py'): ast.parse(path.read_bytes())"


def locate(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    spec = importlib.util.find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        sys.exit(f"error: {name} is neither a folder nor an installed package")
    return Path(next(iter(spec.submodule_search_locations)))


def timed(command: list[str], folder: Path, statuses: tuple[int, ...]) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, text=True)
    elapsed = time.perf_counter() - start
    if done.returncode not in statuses or "Traceback" in done.stderr:
        sys.exit(f"error: {' '.join(command)} failed:\n{done.stderr}")
    return elapsed


def measure(source: Path, repeats: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch)
        lines = 0
        for path in source.rglob("*.py"):
            copy = project / source.name / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
            lines += path.read_bytes().count(b"\n")
        pairs = [
            (timed(["-I", "-c", PARSE], project, (0,)), timed(["-I", "-m", "d9mlint"], project, (0, 1)))
            for _ in range(repeats)
        ]
    # Other work on the machine only ever adds time, so the fastest run of each is the best estimate.
    parse, check = (min(times) for times in zip(*pairs, strict=True))
    ratio = check / parse
    return f"| {source.name} | {lines:,} | {parse:.1f} s | {check:.1f} s | {ratio:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("projects", nargs="*", default=["keras", "sklearn", "jax"])
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print("| Project | Lines | `ast.parse` | `d9mlint` | Ratio |\n| --- | --- | --- | --- | --- |")
    for name in options.projects:
        print(measure(locate(name), options.repeats), flush=True)


if __name__ == "__main__":
    main()
