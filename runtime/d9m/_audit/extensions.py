"""Audit the kernels of C++ extensions.

Each library is read once, when it is loaded. Launches are watched only while one holds a suspect kernel that some
guard does not allow, since CUPTI then calls Python for every launch in the process.
"""

import atexit
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from d9m import _report, _scopes, _settings
from d9m._audit import EXTENSIONS, deferred, images, judging, known, launches, libraries, machine
from d9m._audit.images import Verdict
from d9m._locks import ForkSafeLock
from d9m._policy import Policy

_lock = ForkSafeLock()
_verdicts: dict[str, Verdict] = {}  # By the library's path.


class _State:
    """What lasts until the last guard closes."""

    def __init__(self) -> None:
        self.open = False
        self.busy = False  # Reading a library imports modules, and so loads libraries.
        self.obstacle: str | None = None  # Why launches cannot be watched.
        self.awaits_cuda = False


_state = _State()


def watch(_: ModuleType, undo: ExitStack) -> None:
    global _state
    _state = _State()
    _state.open = True
    undo.callback(_close)
    for path in [path for path, verdict in _verdicts.items() if verdict.gap]:
        del _verdicts[path]  # The missing tool may have been installed since.
    libraries.after_each_load(refresh, undo)
    refresh()


def follow_policy(_: ModuleType, undo: ExitStack) -> None:
    """Look again when a guard opens or closes that sees the libraries otherwise than those around it."""
    refresh()
    undo.callback(refresh)


def refuses_any(policy: Policy) -> bool:
    return any(not policy.allows(judging.offence(*each)) for each in list(launches.suspects.values()))


def watch_tensorflow(tensorflow: ModuleType, undo: ExitStack) -> None:
    for owner in tensorflow, tensorflow.compat.v1, sys.modules["tensorflow.python.framework.load_library"]:
        for name in "load_op_library", "load_library":
            _settings.wrap(owner, name, libraries.followed_by(refresh), undo)


def yield_to_profiler(profiler: ModuleType, undo: ExitStack) -> None:
    """PyTorch's profiler asks for CUPTI once, keeps it, and records no GPU work ever after if it is refused."""

    def around(prepare: Callable[..., Any]) -> Callable[..., Any]:
        def yielding(*args: Any, **kwargs: Any) -> Any:
            with _lock:
                _state.obstacle = "`torch.profiler` has taken CUPTI, which takes one subscriber"
                launches.stop()
            refresh()
            return prepare(*args, **kwargs)

        return yielding

    _settings.wrap(profiler, "_prepare_profiler", around, undo)


def refresh() -> None:
    """Read the libraries that are new, and start or stop watching launches."""
    with _lock:
        if _state.busy or not _state.open or not _scopes.OPEN:
            return
        _state.busy = True
        try:
            with judging.fail_safe(EXTENSIONS):
                _read_new()
                _settle()
        finally:
            _state.busy = False


def _read_new() -> None:
    if sys.platform != "linux" and not machine.has_nvidia_gpu():
        return
    for path in libraries.loaded():
        if path not in _verdicts:
            # A file that has been deleted is, as a rule, a system library that was upgraded.
            skip = known.is_frameworks(path) or not os.path.exists(path)
            _verdicts[path] = verdict = images.CLEAN if skip else judging.unknown(images.of_library(path))
            launches.suspects.update({name.encode(): (name, how) for name, how in verdict.suspects.items()})


def _settle() -> None:
    if not machine.has_nvidia_gpu():
        _preview()
    elif not any(map(refuses_any, _scopes.policies())):
        launches.stop()
    else:
        if _state.obstacle is None and not _postponed():
            try:
                launches.start()
            except machine.Unreadable as error:
                _state.obstacle = str(error)
        if _state.obstacle is not None:
            kernels = _listed(_refused(launches.suspects.values(), _scopes.policies()))
            _report.unchecked(f"for launches of kernels that add floats atomically ({kernels})", _state.obstacle)

    if gaps := {path: verdict.gap for path, verdict in _verdicts.items() if verdict.gap}:
        files = _listed(map(os.path.basename, gaps))
        _report.unchecked(EXTENSIONS, f"it could not read {files}, as {next(iter(gaps.values()))}")


def _preview() -> None:
    """With no GPU nothing is launched, so say what a library holds."""
    scope = _scopes.current()
    if scope is None or not scope.policy.preview:
        return
    for path, verdict in _verdicts.items():
        if (kernels := _refused(verdict.suspects.items(), [scope.policy])) and path not in scope.told:
            scope.told.add(path)
            _report.caution(
                f"`{os.path.basename(path)}` has GPU kernels that add floats atomically: {_listed(kernels)}",
                f"{judging.WHY} On a GPU, the guard refuses a launch of any of them.",
                f'{judging.REMEDY} To accept one, use `guard(allow=["kernel:{kernels[0]}"])`.',
            )


def _refused(suspects: Iterable[tuple[str, str]], policies: list[Policy]) -> list[str]:
    offences = (judging.offence(*each) for each in suspects)
    return sorted({each.op for each in offences if not all(policy.allows(each) for policy in policies)})


def _listed(names: Iterable[str]) -> str:
    quoted = [f"`{name}`" for name in names]
    return ", ".join(quoted[:5]) + (f" and {len(quoted) - 5} more" if len(quoted) > 5 else "")


def _postponed() -> bool:
    """Leave the driver alone until PyTorch starts CUDA, so that the program can still fork."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not hasattr(sys.modules["torch"]._C, "_cuda_init") or cuda.is_initialized():
        return False
    if not _state.awaits_cuda:
        _state.awaits_cuda = True
        cuda._queued_calls.append((refresh, []))
    return not getattr(cuda._tls, "is_initializing", False)


def _close() -> None:
    with _lock:
        _state.open = False
        launches.stop()
        if _state.awaits_cuda and not (cuda := sys.modules["torch"].cuda).is_initialized():
            cuda._queued_calls[:] = [each for each in cuda._queued_calls if each[0] is not refresh]
    deferred.raise_any()


atexit.register(_close)  # CUPTI must not call into an interpreter that is shutting down.
