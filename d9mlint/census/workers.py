"""Measure in worker processes, so that a case which crashes or hangs loses no other."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

from d9m._host import CENSUS_MODES as MODES
from d9m._host import Case, Job, Outcome, Result

# The working directory leaves the path: a file of the user's there may be called `random.py`.
_START = "import sys; sys.path[:] = filter(None, sys.path); from d9m._census import main; main()"
_VARIABLES = {"KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "2", "HF_HUB_OFFLINE": "1"}

Results = dict[str, Result]


class Machine(NamedTuple):
    device: str
    hardware: str
    size: str
    versions: dict[str, str]


class Measurement(NamedTuple):
    machine: Machine
    case: Case
    results: Results


class WorkerError(Exception):
    """A worker has ended. The message completes a sentence about its process."""

    def __init__(self, status: int, log: str) -> None:
        lines = log.strip().splitlines()
        if any(line.startswith("Timeout (") for line in lines):
            super().__init__("timed out")
        elif status < 0:
            super().__init__(f"ended with signal {-status}")
        else:
            super().__init__(f"ended with status {status}" + (f": {lines[-1][:240]}" if lines else ""))
        self.status = status


def run(job: Job) -> Generator[Measurement, None, None]:
    """Give each case as it ends. Raise `WorkerError` only if the framework does not start."""
    done = 0
    while done < len(job.cases):
        for measurement in _run_worker(job._replace(cases=job.cases[done:])):
            done += 1
            yield measurement


def _run_worker(job: Job) -> Iterator[Measurement]:
    """The cases that one worker gets through, which is at least one."""
    with closing(_messages(job)) as messages:
        machine = Machine(**next(messages))
        for index, case in enumerate(job.cases):
            results: Results = {}
            try:
                for mode in MODES:
                    outcome, phase, detail = next(messages)
                    results[mode] = Result(Outcome(outcome), phase, detail)
            except WorkerError as ended:
                if ended.status or results or not index:  # Otherwise it has retired, after the case before.
                    yield Measurement(machine, case, _with_crash(results, ended))
                return
            yield Measurement(machine, case, results)


def _with_crash(results: Results, ended: WorkerError) -> Results:
    crashed, *later = MODES[len(results) :]
    lost = dict.fromkeys(later, Result(Outcome.SKIPPED, detail="an earlier mode crashed"))
    return {**results, crashed: Result(Outcome.CRASHED, detail=f"its process {ended}"), **lost}


def _messages(job: Job) -> Generator[Any, None, None]:
    """What a new worker writes, and then `WorkerError`."""
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as log:
        pickle.dump(job, request)
        request.seek(0)
        command, variables = [sys.executable, "-c", _START], {**os.environ, **_VARIABLES}
        with subprocess.Popen(command, stdin=request, stdout=subprocess.PIPE, stderr=log, env=variables) as worker:
            assert worker.stdout is not None
            try:
                for line in worker.stdout:
                    with suppress(ValueError):  # Python's start-up files may print.
                        yield json.loads(line)
                worker.wait()
            finally:
                worker.kill()
        log.seek(0)
        raise WorkerError(worker.returncode, log.read().decode(errors="replace"))
