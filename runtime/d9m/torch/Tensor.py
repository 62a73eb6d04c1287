"""Deterministic equivalents of methods of `torch.Tensor`. Each takes the tensor as its first argument."""

from d9m._ops.torch.indexing import put_
from d9m._ops.torch.indexing import put_method as put
from d9m._ops.torch.indexing import take_method as take
from d9m._ops.torch.padding import stft_method as stft
from d9m._ops.torch.reductions import index_reduce_, scatter_, scatter_reduce_
from d9m._ops.torch.reductions import index_reduce_method as index_reduce
from d9m._ops.torch.reductions import scatter_method as scatter
from d9m._ops.torch.reductions import scatter_reduce_method as scatter_reduce
from d9m._ops.torch.scans import cumprod_method as cumprod
from d9m._ops.torch.scans import cumsum_method as cumsum
from d9m._ops.torch.scans import logcumsumexp_method as logcumsumexp
from d9m._ops.torch.sparse import addmm_method as addmm
from d9m._ops.torch.sparse import matmul_method as matmul
from d9m._ops.torch.sparse import mm_method as mm
from d9m._ops.torch.sparse import mv_method as mv
from d9m._ops.torch.statistics import bincount_method as bincount
from d9m._ops.torch.statistics import histc_method as histc
from d9m._ops.torch.statistics import median_method as median
from d9m._ops.torch.statistics import nanmedian_method as nanmedian

__all__ = [
    "addmm",
    "bincount",
    "cumprod",
    "cumsum",
    "histc",
    "index_reduce",
    "index_reduce_",
    "logcumsumexp",
    "matmul",
    "median",
    "mm",
    "mv",
    "nanmedian",
    "put",
    "put_",
    "scatter",
    "scatter_",
    "scatter_reduce",
    "scatter_reduce_",
    "stft",
    "take",
]
