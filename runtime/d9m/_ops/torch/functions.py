"""The equivalents of functions in `torch` itself, which `d9m.torch` exports."""

from d9m._ops.torch.bags import raw_embedding_bag as embedding_bag
from d9m._ops.torch.ctc import raw_ctc_loss as ctc_loss
from d9m._ops.torch.indexing import put, take
from d9m._ops.torch.padding import stft
from d9m._ops.torch.reductions import index_reduce, scatter, scatter_reduce
from d9m._ops.torch.scans import cumprod, cumsum, logcumsumexp
from d9m._ops.torch.sparse import addmm, matmul, mm, mv, spmm
from d9m._ops.torch.statistics import bincount, histc, median, nanmedian

__all__ = [
    "addmm",
    "bincount",
    "ctc_loss",
    "cumprod",
    "cumsum",
    "embedding_bag",
    "histc",
    "index_reduce",
    "logcumsumexp",
    "matmul",
    "median",
    "mm",
    "mv",
    "nanmedian",
    "put",
    "scatter",
    "scatter_reduce",
    "spmm",
    "stft",
    "take",
]
