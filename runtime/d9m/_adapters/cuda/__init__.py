"""The kernel audit: refuse a GPU kernel that no table knows and that adds floats atomically.

With neither a GPU nor a preview, no hook is installed and the rest of this package is never imported.
"""

import importlib
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType

from d9m._core.options import Policy
from d9m._core.scopes import Hook
from d9m._kernels import machine


def _on_gpu(policy: Policy) -> bool:
    """Allowing every kernel turns the audit off."""
    return "kernel:*" not in policy.allow and (machine.has_nvidia_gpu() or machine.has_amd_gpu())


def _previews(policy: Policy) -> bool:
    return policy.preview


def _refuses_extension(policy: Policy) -> bool:
    refuses_any = getattr(sys.modules.get("d9m._adapters.cuda.extensions"), "refuses_any", None)
    return refuses_any is not None and _on_gpu(policy) and refuses_any(policy)


def _hook(module: str, installer: str, wanted: Callable[[Policy], bool], what: str) -> Hook:
    def install(imported: ModuleType, undo: ExitStack) -> None:
        from d9m._adapters.cuda import verdicts

        file, function = installer.split(".")
        with verdicts.fail_safe(what):
            getattr(importlib.import_module(f"d9m._adapters.cuda.{file}"), function)(imported, undo)

    return Hook(module, install, wanted)


TRITON = "every Triton kernel"
CUPY = "every CuPy kernel"
EXTENSIONS = "every kernel of C++ extensions"

HOOKS = [
    _hook("triton.compiler.compiler", "triton_kernels.watch_launches", _on_gpu, TRITON),
    _hook("triton.runtime.interpreter", "interpreted.watch", _previews, TRITON),
    _hook("torch._inductor.runtime.triton_heuristics", "triton_kernels.watch_inductor", _on_gpu, TRITON),
    _hook("torch._inductor.codecache", "triton_kernels.watch_cpp_wrapper", _on_gpu, TRITON),
    _hook("cupy", "cupy_kernels.watch", _on_gpu, CUPY),
    _hook("sys", "extensions.watch", _on_gpu, EXTENSIONS),
    _hook("sys", "extensions.follow_policy", _refuses_extension, EXTENSIONS),
    _hook("tensorflow", "extensions.watch_tensorflow", _on_gpu, EXTENSIONS),
    _hook("torch.autograd.profiler", "extensions.yield_to_pytorch", _on_gpu, EXTENSIONS),
]
