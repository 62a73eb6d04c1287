"""What the audit changes. With neither a GPU nor a preview, nothing, and the rest of it is never imported."""

from functools import partial
from typing import TYPE_CHECKING

from d9m._adapters import LazyModule
from d9m._adapters.cuda import CUPY, EXTENSIONS, TRITON, refusers
from d9m._core.patches import Patch
from d9m._core.scopes import Policy
from d9m._kernels import machine

if TYPE_CHECKING:
    from d9m._adapters.cuda import cupy_kernels, extensions, triton_kernels
else:
    cupy_kernels = LazyModule("d9m._adapters.cuda.cupy_kernels")
    extensions = LazyModule("d9m._adapters.cuda.extensions")
    triton_kernels = LazyModule("d9m._adapters.cuda.triton_kernels")


def _on_gpu(policy: Policy) -> bool:
    """Allowing every kernel turns the audit off."""
    return "kernel:*" not in policy.allow and (machine.has_nvidia_gpu() or machine.has_amd_gpu())


def _refuses_extension(policy: Policy) -> bool:
    return any(_on_gpu(policy) and refuses(policy) for refuses in refusers)


_INTERPRETER = "._ir.ATOMIC_OP .GridExecutor .InterpreterBuilder.create_atomic_rmw"
_CPP_WRAPPER = ".CppWrapperCodeCache.load_pybinding_async"
_CUPY = "._core.raw._get_raw_module .cuda.compiler.function .cuda.function.Module"
_LOADERS = "tensorflow.python.framework.load_library.load_op_library"
_triton = partial(Patch, covers=TRITON, wanted=_on_gpu)

PATCHES = [
    _triton("triton.compiler.compiler", triton_kernels.watch_launches, needs=".CompiledKernel", tried="Triton 3.7"),
    _triton(
        "triton.runtime.interpreter",
        triton_kernels.watch_interpreter,
        needs=_INTERPRETER,
        wanted=lambda policy: policy.preview,
        tried="Triton 3.7",
    ),
    _triton("torch._inductor.runtime.triton_heuristics", triton_kernels.watch_inductor, needs=".CachingAutotuner"),
    _triton("torch._inductor.codecache", triton_kernels.watch_cpp_wrapper, needs=_CPP_WRAPPER),
    Patch("cupy", cupy_kernels.watch, CUPY, _CUPY, _on_gpu),
    Patch("sys", extensions.watch, EXTENSIONS, wanted=_on_gpu),
    Patch("sys", extensions.follow_policy, EXTENSIONS, wanted=_refuses_extension),
    Patch("tensorflow", extensions.watch_tensorflow, EXTENSIONS, _LOADERS, _on_gpu),
    Patch("torch.autograd.profiler", extensions.yield_to_pytorch, EXTENSIONS, "._prepare_profiler", _on_gpu),
]
