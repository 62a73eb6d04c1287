"""The operators whose CUDA kernels vary or are refused in deterministic mode. This does not import torch.

A refusal on a GPU is torch's own, so it is right for any version. These conditions foretell it on the CPU, and find the
kernels that vary with no refusal. The cause and the remedy are in the library tables.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from d9m._core.errors import Refusal

_NO_KERNEL = re.compile(r"([^:\n]+) does not have a deterministic implementation(?=, but you set)")
_CUBLAS = "not deterministic because it uses CuBLAS"
_ONE_BLOCK = 1024  # A scan of this many elements is not shared among blocks of threads.
_MAX = 2  # The mode of an embedding bag.


class Hazard(NamedTuple):
    ops: str  # Operators, with spaces between. They are aten's unless they have a namespace.
    refusal: str = ""  # The kernel's name in torch's refusal.
    silent: str = ""  # Or, if torch lets it vary, the op's name in the tables.
    when: Callable[..., Any] = lambda *args, **kwargs: True  # Takes the operator's arguments.
    forward: str = ""  # The operator whose backward pass this is.
    layouts: tuple[str, ...] = ("",)  # Prefixes of dispatch keys.
    substituted: bool = True
    cpu_too: bool = False  # Torch also refuses its CPU kernel.


def _backward(forward: str, refusal: str, op: str = "", **more: Any) -> Hazard:
    return Hazard(op or f"{forward}_backward", refusal, forward=forward, **more)


def _vision(op: str, refusal: str, **more: Any) -> Hazard:
    return _backward(f"torchvision::{op}", refusal, f"torchvision::_{op}_backward", **more)


def _never(*args: Any, **kwargs: Any) -> bool:
    """In deterministic mode the public function takes another way on CUDA, or the kernel has been mended."""
    return False


def _is_inexact(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _is_long_row(input: Any, dim: int, *, dtype: Any = None, **out: Any) -> bool:
    inexact = _is_inexact(input) if dtype is None else dtype.is_floating_point or dtype.is_complex
    return bool(inexact and input.numel() > _ONE_BLOCK and input.numel() == input.shape[dim])


def _windows_overlap(grad: Any, input: Any, indices: Any) -> bool:
    return any(size % max(windows, 1) for size, windows in zip(input.shape[-3:], grad.shape[-3:], strict=True))


def _is_sparse_by_dense(left: Any, right: Any, *more: Any, **options: Any) -> bool:
    layouts = {str(each.layout).removeprefix("torch.") for each in (left, right)}
    is_mixed = "strided" in layouts and not layouts.isdisjoint({"sparse_coo", "sparse_csr", "sparse_csc"})
    return is_mixed and left.dtype == right.dtype and _is_inexact(left)


def _adds_sparse_by_dense(input: Any, *factors: Any, **options: Any) -> bool:
    return _is_sparse_by_dense(*factors)


_SPARSE = ("Sparse", "SparseCsr")

HAZARDS = [
    _backward("_adaptive_avg_pool2d", "adaptive_avg_pool2d_backward_cuda"),
    _backward("_adaptive_avg_pool3d", "adaptive_avg_pool3d_backward_cuda"),
    _backward("adaptive_max_pool2d", "adaptive_max_pool2d_backward_cuda"),
    _backward("adaptive_max_pool3d", "", silent="adaptive_max_pool3d", when=_windows_overlap),
    _backward("avg_pool3d", "avg_pool3d_backward_cuda"),
    _backward("max_pool3d_with_indices", "max_pool3d_with_indices_backward_cuda"),
    _backward("fractional_max_pool2d", "fractional_max_pool2d_backward_cuda"),
    _backward("fractional_max_pool3d", "fractional_max_pool3d_backward_cuda"),
    Hazard("max_unpool2d max_unpool2d.out", "max_unpooling2d_forward_out", cpu_too=True),
    Hazard("max_unpool3d max_unpool3d.out", "max_unpooling3d_forward_out", cpu_too=True),
    _backward("upsample_linear1d", "upsample_linear1d_backward_out_cuda"),
    _backward("upsample_bicubic2d", "upsample_bicubic2d_backward_out_cuda"),
    _backward("_upsample_bilinear2d_aa", "upsample_bilinear2d_aa_backward_out_cuda"),
    _backward("_upsample_bicubic2d_aa", "upsample_bicubic2d_aa_backward_out_cuda"),
    _backward("upsample_bilinear2d", "upsample_bilinear2d_backward_out_cuda", when=_never),
    _backward("upsample_trilinear3d", "upsample_trilinear3d_backward_out_cuda", when=_never),
    _backward("grid_sampler_2d", "grid_sampler_2d_backward_cuda"),
    _backward("grid_sampler_3d", "grid_sampler_3d_backward_cuda"),
    _backward("cudnn_grid_sampler", "", silent="grid_sample"),
    _backward("reflection_pad1d", "reflection_pad1d_backward_out_cuda"),
    _backward("reflection_pad3d", "reflection_pad3d_backward_out_cuda"),
    *(_backward(f"replication_pad{n}d", f"replication_pad{n}d_backward_cuda", when=_never) for n in (1, 2, 3)),
    Hazard(
        "nll_loss2d_forward",
        "nll_loss2d_forward_out_cuda_template",
        when=lambda input, target, weight, reduction, *_: reduction != 0,
    ),
    _backward("_ctc_loss", "ctc_loss_backward_gpu"),
    _backward("_ctc_loss.Tensor", "ctc_loss_backward_gpu", "_ctc_loss_backward.Tensor"),
    Hazard(
        "scatter_reduce.two scatter_reduce_.two scatter_reduce.two_out",
        "scatter_reduce_cuda_prod_",
        when=lambda input, dim, index, src, reduce, **_: reduce == "prod",
    ),
    Hazard(
        "scatter.reduce scatter_.reduce scatter.reduce_out",
        "scatter_reduce_cuda_kernel",
        when=lambda *_, reduce, **out: reduce == "multiply",
    ),
    Hazard("index_reduce index_reduce_ index_reduce.out", "index_reduce_cuda"),
    Hazard("put_", "put_", forward="take", cpu_too=True),
    _backward(
        "_embedding_bag",
        "embedding_bag_backward_cuda_max",
        "_embedding_bag_dense_backward",
        when=lambda *args: args[7] == _MAX,
    ),
    Hazard("median.dim median.dim_values nanmedian.dim nanmedian.dim_values", "median CUDA with indices output"),
    Hazard("histc histc.out", "_histc_cuda with floating point input", when=lambda x, *_, **out: _is_inexact(x)),
    Hazard("bincount", "_bincount_cuda", when=lambda input, weights=None, *_: weights is not None),
    Hazard("cumprod cumprod_ cumprod.out", silent="cumprod", when=_is_long_row),
    Hazard("_logcumsumexp _logcumsumexp.out", silent="logcumsumexp", when=_is_long_row, forward="logcumsumexp"),
    Hazard("mm mm.out", silent="sparse.mm", when=_is_sparse_by_dense, layouts=_SPARSE),
    Hazard("addmm addmm_ addmm.out", silent="sparse.mm", when=_adds_sparse_by_dense, layouts=_SPARSE),
    Hazard("addmv.out", silent="sparse.mm", when=_adds_sparse_by_dense, layouts=("SparseCsr",)),
    # A batch goes to the same routine of cuSPARSE.
    Hazard("bmm.out", silent="sparse.mm", when=_is_sparse_by_dense, layouts=("SparseCsr",), substituted=False),
    Hazard("baddbmm.out", silent="sparse.mm", when=_adds_sparse_by_dense, layouts=("SparseCsr",), substituted=False),
    Hazard("hspmm", silent="sparse.mm", when=_is_sparse_by_dense, layouts=("Sparse",)),
    Hazard("hspmm.out", silent="sparse.mm", when=_is_sparse_by_dense, layouts=("Sparse",), substituted=False),
    # The public `roi_align` has a detour, so `preview` foretells no refusal of it.
    _vision("roi_align", "roi_align_backward_kernel", when=lambda grad, *_: grad.is_cuda),
    _vision("roi_pool", "roi_pool_backward_kernel"),
    _vision("ps_roi_align", "ps_roi_align_backward_kernel"),
    _vision("ps_roi_pool", "ps_roi_pool_backward_kernel"),
    _vision("deform_conv2d", "compute_grad_input"),
]

# These never refuse, but under `warn_only` they take kernels that vary. Each has the prefix of its dispatch key.
NEED_STRICT = {
    "scaled_dot_product_attention": "Autograd",
    "_flash_attention_backward": "",
    "_efficient_attention_backward": "",
    "_scaled_dot_product_flash_attention_backward": "",
    "_scaled_dot_product_efficient_attention_backward": "",
}


def names(hazard: Hazard) -> tuple[str, ...]:
    """What exempts the kernel in `allow`, whichever function has called it."""
    if hazard.ops == "put_":  # Two ops share it, and allowing one must not allow the other.
        return ()
    operators = [op.partition(".")[0] for op in [*hazard.ops.split(), *hazard.forward.split()]]
    kernel = [hazard.refusal, f"kernel:{hazard.refusal}"] if hazard.refusal else []
    return tuple(dict.fromkeys([*operators, *(op.rpartition("::")[2].lstrip("_") for op in operators), *kernel]))


NAMES = frozenset(name for hazard in HAZARDS for name in names(hazard))


def recognise(error: BaseException) -> Refusal | None:
    # `torch.multiprocessing.spawn` passes on a worker's error as the text of a `ProcessRaisedException`.
    if not isinstance(error, RuntimeError) and type(error).__name__ != "ProcessRaisedException":
        return None
    message = str(error)
    if match := _NO_KERNEL.search(message):
        return _of_kernel(match[1].strip(), on_cuda=bool(re.search("(?i)cuda|gpu", match[1])))
    if _CUBLAS in message:
        return Refusal(
            "torch",
            text=_CUBLAS,
            op="cuBLAS",
            problem="has no fixed workspace",
            why="This PyTorch reads `CUBLAS_WORKSPACE_CONFIG` once, and did so before the guard set it.",
            remedy="Call `d9m.enable()` before any work on the GPU, or start with `CUBLAS_WORKSPACE_CONFIG=:4096:8`.",
        )
    return None


def foretold(kernel: str) -> Refusal:
    """What torch would say of a kernel on a GPU."""
    return _of_kernel(kernel, on_cuda=True)


def _of_kernel(kernel: str, on_cuda: bool) -> Refusal:
    phase = "backward pass" if "backward" in kernel or "grad" in kernel else "implementation"
    return Refusal(
        "torch",
        text=f"{kernel} does not have a deterministic implementation",
        op=kernel,
        problem=f"has no deterministic {phase}{' on CUDA' if on_cuda else ''}",
        why="PyTorch's only kernel for this op may give another result on each run.",
        remedy="Compute it from other ops, or on the CPU if only the GPU kernel is refused. A newer PyTorch may have a "
        "deterministic kernel. `allow` also takes the name of any operator, written `aten::NAME`.",
    )
