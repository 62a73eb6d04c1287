"""Run the example project twice, fix it, and run it twice again. It works on a copy, so it can be repeated."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


def run(project: Path, *arguments: str) -> str:
    print("$", *(arguments[1:] if arguments[0] == "-m" else ("python", *arguments)))
    done = subprocess.run([sys.executable, *arguments], cwd=project, capture_output=True, text=True)
    print(done.stdout + done.stderr, end="", flush=True)
    return done.stdout


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(shutil.copytree(Path(__file__).with_name("regression"), Path(scratch, "regression")))
        before = {run(project, "train.py") for _ in range(2)}
        for flags in ((), ("--diff",), ("--fix",)):
            run(project, "-m", "d9mlint", *flags)
        after = {run(project, "train.py") for _ in range(2)}
    is_mended = len(before) == 2 and len(after) == 1 and "" not in after
    print("\nTwo runs differed before the fix, and agree after it." if is_mended else "\nThe fix did not work.")
    return 0 if is_mended else 1


if __name__ == "__main__":
    sys.exit(main())
