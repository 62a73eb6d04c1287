"""Audit the kernels of C++ extensions.

Each library is read once. Launches are watched only while one holds a suspect kernel that some guard does not allow,
since CUPTI then calls Python for every launch in the process.
"""

import atexit
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from d9m._adapters.cuda import EXTENSIONS, deferred, launches, libraries, verdicts
from d9m._core import patches, report, scopes
from d9m._core.errors import Offence
from d9m._core.locks import ForkSafeLock
from d9m._core.options import Policy
from d9m._core.uncompiled import uncompiled
from d9m._kernels import images, known, machine
from d9m._kernels.images import Verdict

_log = logging.getLogger("d9m")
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
    return any(_refused(policy))


def watch_tensorflow(tensorflow: ModuleType, undo: ExitStack) -> None:
    for owner in tensorflow, tensorflow.compat.v1, sys.modules["tensorflow.python.framework.load_library"]:
        for name in "load_op_library", "load_library":
            patches.wrap(owner, name, libraries.followed_by(refresh), undo)
    if (profiler := sys.modules.get("tensorflow.python.profiler.profiler_v2")) is not None:
        for owner in profiler, tensorflow.profiler.experimental:
            patches.wrap(owner, "start", _yielding_to("`tf.profiler`"), undo)


def yield_to_pytorch(profiler: ModuleType, undo: ExitStack) -> None:
    """PyTorch's profiler asks for CUPTI once, keeps it, and records no GPU work ever after if it is refused."""
    patches.wrap(profiler, "_prepare_profiler", _yielding_to("`torch.profiler`"), undo)


def _yielding_to(profiler: str) -> Callable[[Any], Callable[..., Any]]:
    def around(start: Callable[..., Any]) -> Callable[..., Any]:
        def yielding(*args: Any, **kwargs: Any) -> Any:
            with _lock:
                _state.obstacle = f"{profiler} has taken CUPTI, which takes one subscriber"
                launches.stop()
            refresh()
            return start(*args, **kwargs)

        return yielding

    return around


@uncompiled
def refresh() -> None:
    """Read the libraries that are new, and start or stop watching launches."""
    with _lock:
        if _state.busy or not _state.open or not scopes.OPEN:
            return
        _state.busy = True
        try:
            with verdicts.fail_safe(EXTENSIONS):
                if not _postponed():
                    _read_new()
                    _settle()
        finally:
            _state.busy = False


def _read_new() -> None:
    for path in libraries.loaded():
        if path not in _verdicts:
            _verdicts[path] = verdict = _judge(path)
            launches.suspects.update({name.encode(): (name, how) for name, how in verdict.suspects.items()})


def _judge(path: str) -> Verdict:
    # A file that has been deleted is, as a rule, a system library that was upgraded.
    if known.is_covered(path) or not os.path.exists(path):
        return images.CLEAN
    return verdicts.unknown(images.of_library(path, for_nvidia=machine.has_nvidia_gpu()))


def _settle() -> None:
    kernels = sorted({each.op for policy in scopes.policies() for each in _refused(policy)})
    if not kernels:
        launches.stop()
    elif _state.obstacle is None:
        try:
            if launches.start():  # It slows the program, and allowing these kernels is the way out.
                _log.info("watching every launch, for: %s", ", ".join(f"kernel:{each}" for each in kernels))
        except machine.Unreadable as error:
            _state.obstacle = str(error)
    if kernels and _state.obstacle is not None:
        report.unchecked(f"for launches of kernels that add floats atomically ({_listed(kernels)})", _state.obstacle)

    if gaps := {path: verdict.gap for path, verdict in _verdicts.items() if verdict.gap}:
        files = _listed(map(os.path.basename, gaps))
        report.unchecked(EXTENSIONS, f"it could not read {files}, as {next(iter(gaps.values()))}")


def _refused(policy: Policy) -> Iterator[Offence]:
    offences = (verdicts.offence(*each) for each in list(launches.suspects.values()))
    return (each for each in offences if not policy.allows(each))


def _listed(names: Iterable[str]) -> str:
    quoted = [f"`{name}`" for name in names]
    return ", ".join(quoted[:5]) + (f" and {len(quoted) - 5} more" if len(quoted) > 5 else "")


def _postponed() -> bool:
    """Wait until PyTorch starts CUDA. Until then the program can still fork, and it may never use the GPU."""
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
        if _state.awaits_cuda:
            cuda = sys.modules["torch"].cuda
            cuda._queued_calls = [each for each in cuda._queued_calls if each[0] is not refresh]
    deferred.raise_any()


atexit.register(_close)  # CUPTI must not call into an interpreter that is shutting down.
