"""What the audit changes. With neither a GPU nor a preview, nothing, and the rest of it is never imported."""

from contextlib import ExitStack
from types import ModuleType

from d9m._adapters.cuda import CUPY, EXTENSIONS, TRITON, refusers
from d9m._core.patches import Patch
from d9m._core.scopes import Policy
from d9m._kernels import machine


def _on_gpu(policy: Policy) -> bool:
    """Allowing every kernel turns the audit off."""
    return "kernel:*" not in policy.allow and (machine.has_nvidia_gpu() or machine.has_amd_gpu())


def _refuses_extension(policy: Policy) -> bool:
    return any(_on_gpu(policy) and refuses(policy) for refuses in refusers)


def _watch_triton(module: ModuleType, undo: ExitStack) -> None:
    from d9m._adapters.cuda import triton_kernels

    {
        "triton.compiler.compiler": triton_kernels.watch_launches,
        "triton.runtime.interpreter": triton_kernels.watch_interpreter,
        "torch._inductor.runtime.triton_heuristics": triton_kernels.watch_inductor,
        "torch._inductor.codecache": triton_kernels.watch_cpp_wrapper,
    }[module.__name__](module, undo)


def _watch_cupy(module: ModuleType, undo: ExitStack) -> None:
    from d9m._adapters.cuda import cupy_kernels

    cupy_kernels.watch(module, undo)


def _watch_extensions(module: ModuleType, undo: ExitStack) -> None:
    from d9m._adapters.cuda import extensions

    {
        "sys": extensions.watch,
        "tensorflow": extensions.watch_tensorflow,
        "torch.autograd.profiler": extensions.yield_to_pytorch,
    }[module.__name__](module, undo)


def _follow_policy(module: ModuleType, undo: ExitStack) -> None:
    from d9m._adapters.cuda import extensions

    extensions.follow_policy(module, undo)


_INTERPRETER = "._ir.ATOMIC_OP .GridExecutor .InterpreterBuilder.create_atomic_rmw"
_LOADERS = "tensorflow.python.framework.load_library.load_op_library"

PATCHES = [
    Patch("triton.compiler.compiler", _watch_triton, TRITON, ".CompiledKernel", _on_gpu, "Triton 3.7"),
    Patch(
        "triton.runtime.interpreter", _watch_triton, TRITON, _INTERPRETER, lambda policy: policy.preview, "Triton 3.7"
    ),
    Patch("torch._inductor.runtime.triton_heuristics", _watch_triton, TRITON, ".CachingAutotuner", _on_gpu),
    Patch("torch._inductor.codecache", _watch_triton, TRITON, ".CppWrapperCodeCache", _on_gpu),
    Patch(
        "cupy", _watch_cupy, CUPY, "._core.raw._get_raw_module .cuda.compiler.function .cuda.function.Module", _on_gpu
    ),
    Patch("sys", _watch_extensions, EXTENSIONS, wanted=_on_gpu),
    Patch("sys", _follow_policy, EXTENSIONS, wanted=_refuses_extension),
    Patch("tensorflow", _watch_extensions, EXTENSIONS, _LOADERS, _on_gpu),
    Patch("torch.autograd.profiler", _watch_extensions, EXTENSIONS, "._prepare_profiler", _on_gpu),
]
