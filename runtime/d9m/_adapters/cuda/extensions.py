"""Audit the kernels of C++ extensions.

Each library is read once: a small one when it is loaded, and a large one when it first launches. CUPTI is used only
while one is unread, or holds a suspect kernel that some guard does not allow.
"""

import atexit
import ctypes
import logging
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import Any

from d9m._adapters.cuda import EXTENSIONS, launches, refusers, verdicts
from d9m._adapters.cuda.verdicts import Library
from d9m._core import patches, report, scopes
from d9m._core.scopes import ForkSafeLock, Policy
from d9m._core.uncompiled import uncompiled
from d9m._kernels import images, known, machine

_log = logging.getLogger("d9m")
_lock = ForkSafeLock()
_libraries: dict[str, Library] = {}  # By path.


@dataclass
class _State:
    """What lasts until the last guard closes."""

    open: bool = False
    busy: bool = False  # Reading a library imports modules, and so loads libraries.
    obstacle: str | None = None  # Why launches cannot be watched.
    awaits_cuda: bool = False


_state = _State()


def watch(_: ModuleType, undo: ExitStack) -> None:
    global _state
    _state = _State(open=True)
    undo.callback(_close)
    for path in [path for path, library in _libraries.items() if library.verdict.gap]:
        del _libraries[path]  # The missing tool may have been installed since.
    known.load()  # Here a failure is a warning, and in an import it would be the program's error.
    patches.intercept(ExtensionFileLoader, "exec_module", _import, undo)  # It is under `cpp_extension.load` too.
    patches.intercept(ctypes.CDLL, "__init__", _load, undo)  # It is under `torch.ops.load_library`.
    refresh()


def _import(execute: Callable[..., None], loader: ExtensionFileLoader, module: ModuleType) -> None:
    execute(loader, module)
    # Listing the libraries takes milliseconds, and a program imports hundreds of these.
    if loader.name not in sys.stdlib_module_names and not known.is_covered(loader.path):
        refresh(loader.path)


def _load(load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = load(*args, **kwargs)
    refresh(next((os.fspath(each) for each in args if isinstance(each, str | os.PathLike)), ""))
    return result


def follow_policy(_: ModuleType, undo: ExitStack) -> None:
    """Look again when a guard opens or closes that sees the libraries otherwise than those around it."""
    refresh()
    undo.callback(refresh)


def refuses_any(policy: Policy) -> bool:
    return any(library.worries(policy) for library in list(_libraries.values()))


def watch_tensorflow(tensorflow: ModuleType, undo: ExitStack) -> None:
    for owner in tensorflow, tensorflow.compat.v1, sys.modules["tensorflow.python.framework.load_library"]:
        for name in "load_op_library", "load_library":
            patches.intercept(owner, name, _load, undo)
    if (profiler := sys.modules.get("tensorflow.python.profiler.profiler_v2")) is not None:
        for owner in profiler, tensorflow.profiler.experimental:
            patches.intercept(owner, "start", partial(_yield_to, "`tf.profiler`"), undo)


def yield_to_pytorch(profiler: ModuleType, undo: ExitStack) -> None:
    """PyTorch's profiler asks for CUPTI once, keeps it, and records no GPU work ever after if it is refused."""
    patches.intercept(profiler, "_prepare_profiler", partial(_yield_to, "`torch.profiler`"), undo)


def _yield_to(profiler: str, start: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _lock:
        _state.obstacle = f"{profiler} has taken CUPTI, which takes one subscriber"
        launches.stop()
    refresh()
    return start(*args, **kwargs)


@uncompiled
def refresh(newest: str = "") -> None:
    """Look at the libraries that are new, and start or stop watching. `newest` has been loaded only now."""
    with _lock:
        if _state.busy or not _state.open or not scopes.OPEN:
            return
        _state.busy = True
        try:
            with verdicts.fail_safe(EXTENSIONS):
                if not _postponed():
                    _settle(os.path.realpath(newest))
        finally:
            _state.busy = False


def _settle(newest: str) -> None:
    generations, in_use = machine.generations(), machine.is_in_use()
    for path in machine.loaded_libraries():
        if path not in _libraries:
            _libraries[path] = Library(path, idle=path == newest and machine.loads_lazily())
            _libraries[path].read(generations, quick=True)
    watched = [library for library in _libraries.values() if library.worries_any]
    for library in _libraries.values():  # Of one that is not watched, no load would be heard.
        library.idle = library in watched and (library.idle or not in_use)

    kernels = sorted(
        {each.op for library in watched for policy in scopes.policies() for each in library.refused(policy)}
    )
    if not watched:
        launches.stop()
    elif _state.obstacle is None:
        try:
            if launches.watch(watched, generations):  # It slows the program, and allowing these kernels is the way out.
                reasons = [*(f"kernel:{each}" for each in kernels), *(each.name for each in watched)]
                _log.info("watching launches, for: %s", ", ".join(reasons))
        except machine.Unreadable as error:
            _state.obstacle = str(error)
    if watched and _state.obstacle is not None:
        which = f"kernels that add floats atomically ({_listed(kernels)})" if kernels else "kernels"
        report.unchecked(f"for launches of {which} in {_listed(each.name for each in watched)}", _state.obstacle)

    gaps = {each.name: each.verdict.gap for each in _libraries.values() if each.verdict != images.UNREAD}
    if gaps := {name: gap for name, gap in gaps.items() if gap}:
        report.unchecked(EXTENSIONS, f"it could not read {_listed(gaps)}, as {next(iter(gaps.values()))}")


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
        for library in _libraries.values():
            library.idle = False
        if _state.awaits_cuda:
            cuda = sys.modules["torch"].cuda
            cuda._queued_calls = [each for each in cuda._queued_calls if each[0] is not refresh]
    launches.raise_waiting()


refusers.append(refuses_any)
atexit.register(_close)  # CUPTI must not call into an interpreter that is shutting down.
