"""Qualify a GPU for the guard in under eight minutes, with only PyTorch and torchvision beside the project.

The most important checks come first, and the JSON file is whole after each row. docs/gpu.md describes them.

The file has `version` (1), `qualified`, `seconds` and `stages`: `machine`, `proofs`, `values`, `audit`, `models`, `ops`
and `census`. A stage has a `status` (`done`, `out of time`, `crashed` or `running`) and `rows`, each with a `name` and
any `fault`.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

Rows = Iterator[dict[str, Any]]  # Each has a `name`, and a `fault` if it fails.

TOLERANCE = 5e-3  # In float32 a sample may fall on the other side of a cell's edge.


def machine(options: Any) -> Rows:
    import torch

    found = torch.cuda.is_available()
    versions = {"torch": torch.__version__, "cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    yield {"name": torch.cuda.get_device_name() if found else "CPU", **versions, "fault": "" if found else "no GPU"}


def proofs(options: Any) -> Rows:
    import torch

    from d9m._ops.torch import proofs

    for name in filter(options.wants, proofs.NAMES if torch.cuda.is_available() else ()):
        yield {"name": name, "fault": proofs.prove(name, torch.device("cuda", 0))}


def values(options: Any) -> Rows:
    """Each equivalent and each substitute, against the original on the CPU in float64, and against itself."""
    import torch
    import torch_speed
    from torch_cases import cases

    import d9m

    torch.set_num_threads(1)  # So the last of several writes to one cell wins.
    ways = {"equivalent": (d9m.torch, contextlib.nullcontext), "guard": (torch, torch_speed.training)}
    for case in cases(torch_speed.DEVICE, small=True):
        if options.wants(case.name):
            exact = case.bind(torch, exact=True)()
            for way, (root, mode) in ways.items():
                run = case.bind(root)
                with mode():
                    first = run()
                    repeats = all(all(map(torch.equal, run(), first)) for _ in range(options.repeats - 1))
                error = max(float((a.cpu().to(b) - b).norm() / (b.norm() + 1e-30)) for a, b in _inexact(first, exact))
                fault = "it varies" if not repeats else "" if error < TOLERANCE else "its result is wrong"
                yield {"name": f"{case.name} ({way})", "error": error, "fault": fault}


def _inexact(ours: list[Any], exact: list[Any]) -> Iterator[tuple[Any, Any]]:
    return ((a, b if b.is_complex() else b.double()) for a, b in zip(ours, exact, strict=True))


def audit(options: Any) -> Rows:
    """Real launches of float atomics: Triton's, and torchvision's as if it were an extension that no table knows."""
    import torch
    import torchvision

    import d9m
    from d9m._adapters.cuda.census import triton_bin_sums
    from d9m._adapters.torch import mode
    from d9m._kernels import known

    def refuses(call: Callable[[], object], expected: bool) -> str:
        try:
            call()
        except d9m.NondeterminismError as error:
            return "" if expected and "adds floats atomically" in str(error) else f"it was refused: {error}"
        return "it was not refused" if expected else ""

    def foreign(path: str, is_covered: Callable[[str], bool] = known.is_covered) -> bool:
        return is_covered(path) and not path.startswith(os.path.dirname(torchvision.__file__))

    kernel = torch.library.get_kernel("torchvision::_roi_align_backward", "CUDA")  # The guard judges the op itself.
    with mock.patch.multiple(known, is_covered=foreign, passes=lambda symbol: False), d9m.guard(substitute=False):
        ones, bins = torch.ones(1, 1, 2, 2).cuda(), torch.zeros(4, dtype=torch.long).cuda()
        boxes = torch.tensor([[0.0, 0, 0, 3, 3]]).cuda()
        ones.sin()

        def pool_backward() -> None:
            with mode.relaxed():  # Or PyTorch would refuse it first.
                kernel.call_boxed(
                    torch.DispatchKeySet(torch.DispatchKey.CUDA), ones, boxes, 1.0, 2, 2, 1, 1, 4, 4, 2, False
                )

        checks = {
            "an extension's first launch": (pool_backward, True),
            "an extension's next launch": (pool_backward, True),
            "an extension's launch with no atomics": (lambda: torchvision.ops.roi_pool(ones, boxes, 1), False),
            "Triton, floats": (lambda: triton_bin_sums(ones.flatten(), bins, 2), True),
            "Triton, integers": (lambda: triton_bin_sums(bins.int(), bins, 2), False),
        }
        for name, check in checks.items():
            yield {"name": name, "fault": refuses(*check)}


def models(options: Any) -> Rows:
    import torch_speed

    return map(_judged, torch_speed.model_rows(options))


def ops(options: Any) -> Rows:
    import torch_speed

    return map(_judged, torch_speed.op_rows(options))


def _judged(row: dict[str, Any]) -> dict[str, Any]:
    """A missed target for speed or memory is no fault."""
    return row | {"fault": "it varies, gives NaN or is refused" if "repeat" in row.get("missed", ()) else ""}


def census(options: Any) -> Rows:
    """The cases that varied on another GPU come first."""
    from d9m._census import Job
    from d9m._census.torch_cases import CASES
    from d9mlint.census import verdicts, workers

    cases = sorted((case for case in CASES if options.wants(case.name)), key=lambda case: not case.racy)
    for measurement in workers.run(Job("torch", cases, size="tiny" if options.small else None, runs=options.repeats)):
        faults = [each.text for each in verdicts.judge(measurement) if each.kind != "unconfirmed"]
        outcomes = {mode: result.outcome for mode, result in measurement.results.items()}
        yield {"name": measurement.case.name, **outcomes, "fault": "; ".join(faults)}


# Each stage ends by this share of the time, so what one leaves goes to the next.
STAGES = {machine: 0.1, proofs: 0.25, values: 0.5, audit: 0.58, models: 0.78, ops: 0.92, census: 1}


def run_stage(stage: Callable[[Any], Rows], given: argparse.Namespace) -> None:
    import torch_speed

    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print.
    torch_speed.route()
    for row in stage(torch_speed.Options(given.only, given.small, False, *((1, 2) if given.small else (3, 8)))):
        print(json.dumps(row), file=channel)


def qualify(given: argparse.Namespace) -> bool:
    """Each stage has a process of its own, since a bad kernel leaves CUDA unusable."""
    start, report = time.monotonic(), {"version": 1, "qualified": False, "stages": {}}

    def save() -> None:
        draft = given.file.with_name(f"{given.file.name}.tmp")
        draft.write_text(json.dumps(report | {"seconds": round(time.monotonic() - start)}, indent=1))
        draft.replace(given.file)

    for stage, share in STAGES.items():
        entry = report["stages"][stage.__name__] = {"status": "running", "rows": []}
        save()
        command = [sys.executable, __file__, *sys.argv[1:], "--stage", stage.__name__]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
            timer = threading.Timer(start + share * given.seconds - time.monotonic(), worker.kill)
            timer.daemon = True
            timer.start()
            for line in worker.stdout:
                entry["rows"].append(row := json.loads(line))
                save()
                print(f"{stage.__name__}: {row['name']}: {row['fault'] or 'ok'}", flush=True)
        entry["status"] = "done" if not worker.returncode else "out of time" if timer.finished.is_set() else "crashed"
        timer.cancel()
        print(f"{stage.__name__}: {entry['status']}", flush=True)

    # The speed of the ops and the census may be cut short. The stages before them decide.
    stages = list(report["stages"].values())
    finished = all(each["status"] == "done" for each in stages[:-2]) and all(
        each["status"] != "crashed" for each in stages
    )
    is_whole = not given.only and not given.small
    report["qualified"] = is_whole and finished and not any(row["fault"] for each in stages for row in each["rows"])
    save()
    print(f"{'Qualified' if report['qualified'] else 'Not qualified'}. See {given.file}.")
    return report["qualified"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="the JSON file to write")
    parser.add_argument("--seconds", type=float, default=460, help="the time for all of it (default: 460)")
    parser.add_argument("--only", action="append", default=[], metavar="WORD", help="try the rows that hold this")
    parser.add_argument("--small", action="store_true", help="use small inputs, to try the command")
    parser.add_argument("--stage", choices=(stages := {each.__name__: each for each in STAGES}), help=argparse.SUPPRESS)
    given = parser.parse_args()
    if not given.file.parent.is_dir():
        parser.error(f"the folder {given.file.parent} does not exist")
    if given.stage:
        run_stage(stages[given.stage], given)
        return 0
    return 0 if qualify(given) else 1


if __name__ == "__main__":
    sys.exit(main())
