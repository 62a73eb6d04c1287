"""The process that measures. It reads a pickled `Job` on standard input, and writes a line of JSON for each result."""

import faulthandler
import importlib
import json
import os
import pickle
import sys
from contextlib import suppress
from importlib import metadata
from typing import NamedTuple

from d9m._census.measuring import MODES, measure, mode_named
from d9m._census.model import Case, Outcome

_BACKENDS = {"torch": "d9m._census.torch_backend", "tensorflow": "d9m._census.tf_backend"}
_COMPANIONS = {"torch": ("torchvision", "transformers", "torch_geometric"), "tensorflow": ("keras",)}


class Job(NamedTuple):
    framework: str
    cases: list[Case]
    device: str | None = None
    size: str | None = None
    runs: int = 20
    timeout: float = 600  # For one case in one mode.


def main() -> None:
    job: Job = pickle.load(sys.stdin.buffer)
    channel = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
    os.dup2(2, 1)  # Libraries print.

    try:
        backend = importlib.import_module(_BACKENDS[job.framework]).Backend(job.device)
    except LookupError as error:
        sys.exit(str(error))
    size = job.size or ("full" if backend.device == "cuda" else "small")
    versions = {job.framework: str(sys.modules[job.framework].__version__)}
    for name in _COMPANIONS[job.framework]:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    machine = {"device": backend.device, "hardware": backend.hardware, "size": size, "versions": versions}
    print(json.dumps(machine), file=channel)

    for case in job.cases:
        failed = False
        for mode in MODES:
            faulthandler.dump_traceback_later(job.timeout, exit=True)  # It also ends a call that never returns.
            result = measure(case, backend, mode_named(mode, backend), job.runs, size)
            print(json.dumps(result), file=channel)
            failed |= result.outcome is Outcome.ERROR
        faulthandler.cancel_dump_traceback_later()
        if failed:
            try:
                backend.check_device()
            except Exception:
                return  # A new worker takes the next case.
