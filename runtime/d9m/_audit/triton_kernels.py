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

from d9m import _report, _scopes, _settings
from d9m._audit import TRITON, images, judging, ptx
from d9m._audit.images import CLEAN, Verdict
from d9m._audit.machine import Unreadable
from d9m._errors import NondeterminismError, NondeterminismWarning

_INTEGER_REDUCTION = re.compile(r"tensor<(?:\d+x)*[su]?i\d+[,>]")

_verdicts: dict[int, Verdict] = {}  # By the id of a living kernel. A lookup costs less than one by weak reference.


def watch_launches(compiler: ModuleType, undo: ExitStack) -> None:
    """From Triton 3.0 on, every launch from Python first asks the kernel for `launch_metadata`."""

    def around(launch_metadata: Callable[..., Any]) -> Callable[..., Any]:
        def audited(self: Any, *args: Any, **kwargs: Any) -> Any:
            if _verdicts.get(id(self)) is not CLEAN:
                _audit(self, _read_compiled)
            return launch_metadata(self, *args, **kwargs)

        return audited

    _settings.wrap(compiler.CompiledKernel, "launch_metadata", around, undo)


def watch_inductor(heuristics: ModuleType, undo: ExitStack) -> None:
    def around(run: Callable[..., Any]) -> Callable[..., Any]:
        def audited(self: Any, *args: Any, **kwargs: Any) -> Any:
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
            if not ready:
                _audit(self, _read_autotuner)
            return result

        return audited

    _settings.wrap(heuristics.CachingAutotuner, "run", around, undo)


def watch_cpp_wrapper(codecache: ModuleType, undo: ExitStack) -> None:
    def around(load: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            if "cuda" in (each for each in (*args, *kwargs.values()) if isinstance(each, str)) or kwargs.get("cuda"):
                _report.unchecked("the Triton kernels that Inductor's `cpp_wrapper` launches", "it launches from C++")
            return load(*args, **kwargs)

        return noted

    cache = codecache.CppWrapperCodeCache
    inherited = "load_pybinding_async" not in vars(cache)
    original = vars(cache).get("load_pybinding_async")
    cache.load_pybinding_async = staticmethod(around(cache.load_pybinding_async))
    if inherited:
        undo.callback(delattr, cache, "load_pybinding_async")
    else:
        undo.callback(setattr, cache, "load_pybinding_async", original)


def watch_interpreter(interpreter: ModuleType, undo: ExitStack) -> None:
    """Under `TRITON_INTERPRET=1` nothing is compiled, so the preview looks at the atomics as they run."""
    float_add = interpreter._ir.ATOMIC_OP.FADD

    def around_launch(launch: Callable[..., Any]) -> Callable[..., Any]:
        def named(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            scope = _scopes.current()
            if scope is None or not scope.policy.preview:
                return launch(self, *args, **kwargs)
            _thread.interpreted = self.fn.__name__, _report.locate()
            try:
                return launch(self, *args, **kwargs)
            except Exception as error:
                ours: BaseException | None = error  # The interpreter wraps an error once for each device function.
                while ours is not None and not isinstance(ours, NondeterminismError | NondeterminismWarning):
                    ours = ours.__cause__
                if ours is None:
                    raise
            finally:
                _thread.interpreted = None
            raise ours

        return named

    def around_atomic(atomic: Callable[..., Any]) -> Callable[..., Any]:
        def audited(self: Any, operation: Any, *args: Any, **kwargs: Any) -> Any:
            if _thread.interpreted is not None and operation == float_add:
                (name, place), _thread.interpreted = _thread.interpreted, None
                if not judging.is_excused():
                    _report.offend(judging.offence(name, "`atomic_add`"), place)
            return atomic(self, operation, *args, **kwargs)

        return audited

    _settings.wrap(interpreter.GridExecutor, "__call__", around_launch, undo)
    _settings.wrap(interpreter.InterpreterBuilder, "create_atomic_rmw", around_atomic, undo)


class _Thread(threading.local):
    in_inductor = False  # The launch has been judged, though Inductor may now pass it to Triton.
    interpreted: tuple[str, Any] | None = None  # The kernel's name and place, until its launch has been reported.


_thread = _Thread()


def _audit(kernel: Any, read: Callable[[Any], Verdict]) -> None:
    if _thread.in_inductor:
        return
    verdict = _verdicts.get(id(kernel))
    if verdict is None:
        verdict = judging.unknown(images.attempt(lambda: read(kernel)))
        with judging.fail_safe(TRITON):
            weakref.finalize(kernel, _verdicts.pop, id(kernel), None)
            _verdicts[id(kernel)] = verdict
    judging.enforce(verdict, TRITON)


def _read_autotuner(autotuner: Any) -> Verdict:
    """Any of the configurations may be launched, if only to be timed."""
    kernels = [each.kernel for each in getattr(autotuner, "compile_results", ())]
    kernels = kernels or [each.bin for each in autotuner.launchers]
    verdicts = [_read_compiled(each) if hasattr(each, "asm") else _read_static(each, autotuner) for each in kernels]
    suspects = {name: how for each in verdicts for name, how in each.suspects.items()}
    return Verdict(suspects, next((each.gap for each in verdicts if each.gap), None))


def _read_compiled(kernel: Any) -> Verdict:
    code = kernel.asm
    if "ptx" in code:
        return _read_ptx(code["ptx"], code.get("ttir"))
    if "cubin" in code:
        return images.of_image(code["cubin"])
    if "hsaco" in code:
        raise Unreadable(images.ROCM)
    raise Unreadable("the audit reads only code for NVIDIA's GPUs")


def _read_static(kernel: Any, autotuner: Any) -> Verdict:
    """The static launcher keeps no code once it has loaded a kernel, but Triton's cache has it."""
    from torch._inductor.runtime import runtime_utils

    key = runtime_utils.triton_hash_to_path_key(kernel.hash)
    folder = Path(runtime_utils.triton_cache_dir(autotuner.device_props.index or 0), key)
    text, source, binary = (folder / f"{kernel.name}.{suffix}" for suffix in ("ptx", "ttir", "cubin"))
    if text.exists():
        return _read_ptx(text.read_text("utf-8"), source.read_text("utf-8") if source.exists() else None)
    if binary.exists():
        return images.of_image(binary.read_bytes())
    if autotuner.device_props.type == "hip":
        raise Unreadable(images.ROCM)
    raise Unreadable(f"`{kernel.name}` is no longer in Triton's cache")


def _read_ptx(text: str, source: str | None) -> Verdict:
    """Triton's IR has the types of the tensor reductions, which PTX lacks."""
    reductions = re.findall(r"descriptor_reduce\b.*", source or "")
    integers = bool(reductions) and all(map(_INTEGER_REDUCTION.search, reductions))
    return Verdict(ptx.suspects(text, float_tensor_maps=not integers))
