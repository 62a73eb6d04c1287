"""Audit Triton's kernels as they are launched, so that it does not matter when or where they were compiled.

Triton's own launch hook is not used: Inductor skips it, and gives up its fast launcher if it is set.
"""

import re
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

from d9m._adapters.cuda import TRITON, verdicts
from d9m._core import patches, report, scopes
from d9m._core.errors import NondeterminismError, NondeterminismWarning, Place
from d9m._core.uncompiled import uncompiled
from d9m._kernels import images, ptx
from d9m._kernels.images import CLEAN, Verdict
from d9m._kernels.machine import Unreadable

_INTEGER_REDUCTION = re.compile(r"tensor<(?:\d+x)*[su]?i\d+[,>]")

_verdicts: dict[int, Verdict] = {}  # By the id of a living kernel. A lookup costs less than one by weak reference.


class _Thread(threading.local):
    in_inductor = False  # The launch has been judged, though Inductor may now pass it to Triton.
    launch: tuple[str, Place] | None = None  # An interpreted kernel's name and place, until it has been reported.


_thread = _Thread()


def watch_launches(compiler: ModuleType, undo: ExitStack) -> None:
    """From Triton 3.0 on, every launch from Python first asks the kernel for `launch_metadata`."""

    @uncompiled
    def audited(launch_metadata: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _verdicts.get(id(self)) is not CLEAN:
            _audit(self, _read_compiled)
        return launch_metadata(self, *args, **kwargs)

    if hasattr(compiler.CompiledKernel, "launch_metadata"):
        patches.intercept(compiler.CompiledKernel, "launch_metadata", audited, undo)
    else:
        patches.intercept(compiler.CompiledKernel, "__init__", _warn_on_use, undo)


def watch_inductor(heuristics: ModuleType, undo: ExitStack) -> None:
    @uncompiled
    def audited(run: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _verdicts.get(id(self)) is CLEAN or getattr(self, "triton_interpret", False):
            return run(self, *args, **kwargs)
        ready = getattr(self, "launchers", True)  # If not, `run` compiles it.
        if ready:
            _audit(self, _read_autotuner)
        _thread.in_inductor = True
        try:
            result = run(self, *args, **kwargs)
        finally:
            _thread.in_inductor = False
        if not ready and self.launchers:
            _audit(self, _read_autotuner)
        return result

    patches.intercept(heuristics.CachingAutotuner, "run", audited, undo)


def watch_cpp_wrapper(codecache: ModuleType, undo: ExitStack) -> None:
    cache = codecache.CppWrapperCodeCache
    load = cache.load_pybinding_async

    def noted(*args: Any, **kwargs: Any) -> Any:
        if "cuda" in (each for each in (*args, *kwargs.values()) if isinstance(each, str)) or kwargs.get("cuda"):
            report.unchecked("the Triton kernels that Inductor's `cpp_wrapper` launches", "it launches from C++")
        return load(*args, **kwargs)

    if (own := vars(cache).get("load_pybinding_async")) is None:
        undo.callback(delattr, cache, "load_pybinding_async")
    else:
        undo.callback(setattr, cache, "load_pybinding_async", own)
    cache.load_pybinding_async = staticmethod(noted)


def _warn_on_use(construct: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch imports Triton in programs that never launch a kernel of it, so an import is no cause to warn."""
    report.unchecked(TRITON, "the audit needs Triton 3.0 or later")
    return construct(*args, **kwargs)


def _audit(kernel: Any, read: Callable[[Any], Verdict]) -> None:
    if _thread.in_inductor:
        return
    verdict = _verdicts.get(id(kernel))
    if verdict is None:
        verdict = verdicts.unknown(images.attempt(lambda: read(kernel)))
        with verdicts.fail_safe(TRITON):
            weakref.finalize(kernel, _verdicts.pop, id(kernel), None)
            _verdicts[id(kernel)] = verdict
    verdicts.enforce(verdict, TRITON)


def _read_autotuner(autotuner: Any) -> Verdict:
    """The configurations share one source, and Inductor's caches may keep the code of the winner alone."""
    kernels = [each.kernel for each in getattr(autotuner, "compile_results", ())]
    kernels = kernels or [each.__globals__["bin"] for each in autotuner.launchers]  # Up to PyTorch 2.6.

    def read(kernel: Any) -> Verdict:
        return images.attempt(
            lambda: _read_compiled(kernel) if hasattr(kernel, "asm") else _read_static(kernel, device)
        )

    device = autotuner.device_props
    found = list(map(read, kernels))
    suspects = {name: how for each in found for name, how in each.suspects.items()}
    return Verdict(suspects, found[0].gap if all(each.gap for each in found) else None)


def _read_compiled(kernel: Any) -> Verdict:
    code = kernel.asm
    if "ptx" in code:
        return _read_ptx(code["ptx"], code.get("ttir"))
    if "cubin" in code:
        return images.of_image(code["cubin"])
    if "hsaco" in code:
        raise Unreadable(images.ROCM)
    raise Unreadable("the audit reads only code for NVIDIA's GPUs")


def _read_static(kernel: Any, device: Any) -> Verdict:
    """The static launcher keeps no code once it has loaded a kernel, but Triton's cache has it."""
    from torch._inductor.runtime import runtime_utils

    key = runtime_utils.triton_hash_to_path_key(kernel.hash)
    folder = Path(runtime_utils.triton_cache_dir(device.index or 0), key)
    text, source, binary = (folder / f"{kernel.name}.{suffix}" for suffix in ("ptx", "ttir", "cubin"))
    if text.exists():
        return _read_ptx(text.read_text("utf-8"), source.read_text("utf-8") if source.exists() else None)
    if binary.exists():
        return images.of_image(binary.read_bytes())
    if device.type == "hip":
        raise Unreadable(images.ROCM)
    raise Unreadable(f"`{kernel.name}` is no longer in Triton's cache")


def _read_ptx(text: str, source: str | None) -> Verdict:
    """Triton's IR has the types of the tensor reductions, which PTX lacks."""
    reductions = re.findall(r"descriptor_reduce\b.*", source or "")
    integers = bool(reductions) and all(map(_INTEGER_REDUCTION.search, reductions))
    return Verdict(ptx.suspects(text, float_tensor_maps=not integers))


def watch_interpreter(interpreter: ModuleType, undo: ExitStack) -> None:
    """Preview the audit under `TRITON_INTERPRET=1`. Nothing is compiled then, so look at the atomics as they run."""
    float_add = interpreter._ir.ATOMIC_OP.FADD

    def audited(atomic: Callable[..., Any], self: Any, /, operation: Any, *args: Any, **kwargs: Any) -> Any:
        if _thread.launch is not None and operation == float_add:
            (name, place), _thread.launch = _thread.launch, None
            verdicts.launched(name, "`atomic_add`", place)
        return atomic(self, operation, *args, **kwargs)

    patches.intercept(interpreter.GridExecutor, "__call__", _interpret, undo)
    patches.intercept(interpreter.InterpreterBuilder, "create_atomic_rmw", audited, undo)


def _interpret(launch: Callable[..., Any], self: Any, /, *args: Any, **kwargs: Any) -> Any:
    place = report.locate()
    scope = scopes.current(place.thread)
    if scope is None or not scope.policy.preview:
        return launch(self, *args, **kwargs)
    _thread.launch = self.fn.__name__, place
    try:
        return launch(self, *args, **kwargs)
    except Exception as error:
        ours: BaseException | None = error  # The interpreter wraps an error once for each device function.
        while ours is not None and not isinstance(ours, NondeterminismError | NondeterminismWarning):
            ours = ours.__cause__
        if ours is None:
            raise
    finally:
        _thread.launch = None
    raise ours
