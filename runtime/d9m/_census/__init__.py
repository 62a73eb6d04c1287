"""Measure which ops vary on this machine.

`main` is the worker process, which alone imports a framework. It reads a pickled `Job` on standard input, and writes a
line of JSON for each result.
"""

import faulthandler
import importlib
import itertools
import json
import os
import pickle
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import metadata
from typing import Any, NamedTuple

import d9m
from d9m._core.cases import Array, Call, Case, Outcome, Scaled

MODES = ("default", "strict", "guard", "no-substitute")
_PHASES = ("forward", "backward")
_COMPANIONS = {"torch": ("torchvision", "transformers", "torch_geometric"), "tensorflow": ("keras",)}


class Result(NamedTuple):
    outcome: Outcome
    phase: str = ""  # The first pass that varied or failed.
    detail: str = ""


class _Absent(Exception):
    """This installation lacks a library or a function."""


def mode_named(name: str, backend: Any) -> AbstractContextManager[Any]:
    if name in ("guard", "no-substitute"):
        return d9m.guard(substitute=name == "guard")
    return backend.strict() if name == "strict" else nullcontext()


def measure(case: Case, backend: Any, mode: AbstractContextManager[Any], runs: int, size: str) -> Result:
    if case.gpu_only and backend.device != "cuda":
        return Result(Outcome.SKIPPED, detail="needs a GPU")
    phase = "setup"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", d9m.NondeterminismWarning)
        try:
            make, args, kwargs = Builder(backend, size).parts(case)
            with mode:
                step = backend.stepper(make, args, kwargs)
                first: list[Any] = []
                differing = set()
                for run in range(runs):
                    phase = "forward"
                    for index, bits in enumerate(step()):
                        phase = "backward"
                        if run == 0:
                            first.append(bits)
                        elif not backend.same(first[index], bits):
                            differing.add(index)
                    if differing:
                        break
        except (_Absent, ModuleNotFoundError) as error:
            return Result(Outcome.SKIPPED, detail=f"needs {getattr(error, 'name', None) or error}")
        except Exception as error:
            return _failure(error, phase, guarded=isinstance(mode, d9m.guard))
    told = [_headline(each.message) for each in caught if each.category is d9m.NondeterminismWarning]
    detail = " ".join(dict.fromkeys(told))
    return Result(Outcome.VARIES, _PHASES[min(differing)], detail) if differing else Result(Outcome.STABLE, "", detail)


def _failure(error: Exception, phase: str, guarded: bool) -> Result:
    """A framework's refusal that the guard lets out unconverted is the guard's fault, and so an error."""
    refusal = next((line for line in str(error).splitlines() if "determinis" in line.lower()), None)
    if isinstance(error, d9m.NondeterminismError):
        return Result(Outcome.RAISES, phase, _headline(error))
    if refusal and not guarded:
        return Result(Outcome.RAISES, phase, _headline(refusal))
    return Result(Outcome.ERROR, phase, f"{type(error).__name__}: {_headline(error)}")


def _headline(message: object) -> str:
    return str(message).strip().partition("\n")[0][:240]


class Builder:
    """Turns a case's description into objects, the same ones each time."""

    def __init__(self, backend: Any, size: str) -> None:
        self._backend = backend
        self._size = size
        self._seeds = itertools.count(2)

    def parts(self, case: Case) -> tuple[Callable[[], Any], list[Any], dict[str, Any]]:
        call, through = case.call, case.through
        _resolve(call.name)  # Before any input is made, and outside the mode, where an import may take long.

        def make() -> Any:
            self._backend.seed()
            function = self._callee(call)
            return self._value(Call(through.callee, (function, *through.args))) if through else function

        return make, self._value(list(call.args)), self._value(call.kwargs)

    def _callee(self, call: Call) -> Any:
        return _resolve(call.callee) if isinstance(call.callee, str) else self._value(call.callee)

    def _value(self, value: Any) -> Any:
        match value:
            case Scaled():
                return value.at(self._size)
            case Array():
                return self._backend.array(
                    value, self._value(list(value.shape)), self._value(value.high), next(self._seeds)
                )
            case Call():
                return self._backend.place(self._callee(value)(*self._value(value.args), **self._value(value.kwargs)))
            case list() | tuple():
                return type(value)(map(self._value, value))
            case dict():
                return {name: self._value(item) for name, item in value.items()}
        return value


def _resolve(name: str) -> Any:
    library, *attributes = name.split(".")
    try:
        found = importlib.import_module(library)
    except ModuleNotFoundError:
        raise
    except Exception as error:
        raise _Absent(f"{library}, whose import failed: {_headline(error)}") from error
    for count, attribute in enumerate(attributes, 1):
        try:
            found = getattr(found, attribute)
        except AttributeError:
            path = ".".join([library, *attributes[:count]])
            try:
                found = importlib.import_module(path)
            except ModuleNotFoundError as error:
                missing = error.name if error.name and not error.name.startswith(library) else path
                raise _Absent(missing) from error
    return found


class Job(NamedTuple):
    framework: str
    cases: list[Case]
    device: str | None = None
    size: str | None = None
    runs: int = 20
    timeout: float = 600  # For one case in one mode.


def _backend(job: Job) -> Any:
    if job.framework == "torch":
        from d9m._adapters.torch import census as torch_census

        return torch_census.Backend(job.device)
    from d9m._adapters.tf import census as tf_census

    return tf_census.Backend(job.device)


def main() -> None:
    job: Job = pickle.load(sys.stdin.buffer)
    channel = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
    os.dup2(2, 1)  # Libraries print.

    try:
        backend = _backend(job)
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
