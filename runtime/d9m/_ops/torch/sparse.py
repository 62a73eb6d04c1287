"""Products of a sparse matrix and a dense one. Each row of the result is summed in the order of its columns."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from d9m._core.uncompiled import uncompiled
from d9m._ops.torch import routes
from d9m._ops.torch.dropin import autocast, equivalent, function_and_method
from d9m._ops.torch.linear import tracked
from d9m._ops.torch.registry import replaces

_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_PIECE = 32
_KEYS = ("Sparse", "SparseCsr")


@uncompiled
def _product(sparse: Tensor, dense: Tensor) -> Tensor:
    if sparse.layout == torch.sparse_coo:
        sparse = sparse.coalesce()
        rows, columns = sparse._indices()
        starts, values = torch._convert_indices_from_coo_to_csr(rows.contiguous(), sparse.shape[0]), sparse._values()
    elif sparse.layout == torch.sparse_csc:  # Torch's own conversion waits for the GPU.
        columns, rows = torch._convert_indices_from_csr_to_coo(sparse.ccol_indices(), sparse.row_indices())
        rows, order = rows.sort(stable=True)
        starts = torch._convert_indices_from_coo_to_csr(rows, sparse.shape[0])
        columns, values = columns[order], sparse.values()[order]
    else:
        starts, columns, values = sparse.crow_indices(), sparse.col_indices(), sparse.values()
    if not values.numel() or not dense.numel():
        return dense.new_zeros(sparse.shape[0], dense.shape[1])
    parts = starts.contiguous(), columns.contiguous()
    if not dense.is_complex():
        return _sum_rows(*parts, values, dense)
    pairs = torch.view_as_real(dense.resolve_conj()).flatten(1)
    real, imaginary = (_sum_rows(*parts, part, pairs).unflatten(1, (-1, 2)) for part in (values.real, values.imag))
    return torch.complex(real[..., 0] - imaginary[..., 1], real[..., 1] + imaginary[..., 0])


def add_taps(rows: Tensor, cells: Tensor, weights: Tensor, size: int) -> Tensor:
    """Add each row, weighted, to some of `size` rows. Each has an equal run of `cells`, where -1 is left out."""
    keys, order = cells.flatten().sort(stable=True)
    starts = torch.searchsorted(keys, torch.arange(-1, size + 1, device=keys.device))
    return _sum_rows(starts, order // (len(keys) // len(rows)), weights.flatten()[order], rows)[1:]


def _sum_rows(starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    values, dense = values.resolve_neg().contiguous(), dense.contiguous()
    if kernels := routes.triton_kernels("sparse", dense, len(values), len(starts) * dense.shape[1]):
        return kernels.sum_rows(starts, columns, values, dense)
    dtype = routes.working_type(dense)
    # One thread sums each bag, so long rows are cut into pieces first.
    cuts = torch.arange(0, len(values), max(_PIECE, dense.shape[1]), dtype=starts.dtype, device=starts.device)
    pieces = torch.cat([starts[:-1], cuts]).sort().values
    sums = F.embedding_bag(columns, dense.to(dtype), pieces, mode="sum", per_sample_weights=values.to(dtype))
    order = torch.arange(len(pieces), device=starts.device)
    return F.embedding_bag(order, sums, torch.searchsorted(pieces, starts[:-1]), mode="sum").to(dense.dtype)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sparse: Tensor, dense: Tensor, masked: bool) -> Tensor:
        ctx.save_for_backward(sparse, dense if sparse.requires_grad else None)
        ctx.masked = masked
        return _product(sparse, dense).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sparse, dense = ctx.saved_tensors
        of_sparse = of_dense = None
        if ctx.needs_input_grad[0]:
            of_sparse = _masked_product(sparse, grad, dense.mH) if ctx.masked else grad @ dense.mH
        if ctx.needs_input_grad[1]:
            of_dense = _multiply(sparse.t(), grad.conj(), ctx.masked).conj()
        return of_sparse, of_dense, None


def _masked_product(pattern: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if pattern.layout == torch.sparse_csr:
        return torch.sparse.sampled_addmm(pattern.detach(), left, right, beta=0)
    return (left @ right).sparse_mask(pattern.detach().coalesce() if pattern.is_sparse else pattern.detach())


@uncompiled
def _multiply(left: Any, right: Any, masked: bool = False) -> Any:
    """`left @ right`. With `masked`, the sparse matrix gets a gradient only where it has elements."""
    if not isinstance(left, Tensor) or not isinstance(right, Tensor):
        return NotImplemented
    flipped = left.layout == torch.strided
    sparse, dense = (right, left) if flipped else (left, right)
    if sparse.layout not in _LAYOUTS or dense.layout != torch.strided or sparse.dense_dim():
        return NotImplemented
    if left.dim() != 2 or right.dim() != 2 or left.shape[1] != right.shape[0] or left.device != right.device:
        return NotImplemented
    if torch.is_autocast_enabled(device := dense.device.type):
        sparse, dense = (autocast(each, torch.get_autocast_dtype(device)) for each in (sparse, dense))
    if sparse.dtype != dense.dtype or not (dense.is_floating_point() or dense.is_complex()):
        return NotImplemented
    if flipped:
        sparse, dense = sparse.t(), dense.t()
    result = _Product.apply(sparse, dense, masked) if tracked(sparse, dense) else _product(sparse, dense)
    return result.t().contiguous() if flipped else result


def _add(input: Any, product: Any, beta: Any, alpha: Any) -> Any:
    if product is NotImplemented or not isinstance(input, Tensor) or input.layout != torch.strided:
        return NotImplemented
    if torch.is_autocast_enabled(input.device.type):
        input = autocast(input, product.dtype)
    if input.dtype != product.dtype:
        return NotImplemented
    input, product = input.expand(product.shape), product if alpha == 1 else product * alpha
    if beta == 0:  # The input is ignored, even where it is NaN.
        return product + input.masked_fill(input.new_ones((), dtype=torch.bool), 0) if tracked(input) else product
    return product.add(input, alpha=beta)


@replaces("mm", "mm.out", layouts=_KEYS)
def _mm(input: Tensor, mat2: Tensor, out_dtype: torch.dtype | None = None) -> Any:
    return _multiply(input, mat2) if out_dtype is None else NotImplemented


@replaces("addmm", "addmm_", "addmm.out", layouts=_KEYS)
def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *others: Any, beta: Any = 1, alpha: Any = 1, **more: Any) -> Any:
    return NotImplemented if others or more else _add(input, _multiply(mat1, mat2), beta, alpha)


@replaces("hspmm", layouts=("Sparse",))
def _hspmm(sparse: Tensor, dense: Tensor) -> Any:
    """The rows of the product for which `sparse` has elements. Torch's kernel also waits to learn how many they are."""
    if sparse.layout != torch.sparse_coo or sparse.shape[1:] != dense.shape[:1] or sparse.sparse_dim() != 2:
        return NotImplemented
    sparse = sparse.coalesce()
    rows, numbers = sparse._indices()[0].unique_consecutive(return_inverse=True)
    places, options = torch.stack([numbers, sparse._indices()[1]]), {"check_invariants": False, "is_coalesced": True}
    product = _multiply(torch.sparse_coo_tensor(places, sparse._values(), (len(rows), len(dense)), **options), dense)
    if product is NotImplemented:
        return product
    return torch.sparse_coo_tensor(rows[None], product, (sparse.shape[0], dense.shape[1]), **options)


def _mv(input: Tensor, vec: Tensor) -> Any:
    if not isinstance(vec, Tensor) or vec.dim() != 1 or vec.layout != torch.strided:
        return NotImplemented
    result = _multiply(input, vec[:, None])
    return result if result is NotImplemented else result[:, 0]


@replaces("addmv.out", layouts=("SparseCsr",))  # `mv` comes here. With COO, it goes to `mm`.
def _addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _add(input, _mv(mat, vec), beta, alpha)


def _matmul(input: Tensor, other: Tensor) -> Any:
    if getattr(other, "ndim", 0) == 1:
        return _mv(input, other)
    if getattr(input, "ndim", 0) == 1 and input.layout == torch.strided:
        result = _multiply(input[None], other)
        return result if result is NotImplemented else result[0]
    return _multiply(input, other)


@equivalent(torch.sparse.mm, "d9m.torch.sparse")
def sparse_mm(sparse: Tensor, dense: Tensor, reduce: str | None = None) -> Any:
    return _multiply(sparse, dense, masked=True) if reduce is None else NotImplemented


@equivalent(torch.sparse.addmm, "d9m.torch.sparse")
def sparse_addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _add(input, _multiply(mat1, mat2, masked=True), beta, alpha)


mm, mm_method = function_and_method("mm", _mm)
mv, mv_method = function_and_method("mv", _mv)
addmm, addmm_method = function_and_method("addmm", _addmm)
matmul, matmul_method = function_and_method("matmul", _matmul)
spmm = equivalent(torch.spmm, "d9m.torch")(_mm)
