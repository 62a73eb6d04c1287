"""Deterministic equivalents of functions in `torch.nn.functional`."""

from d9m._ops.torch.bags import embedding_bag
from d9m._ops.torch.ctc import ctc_loss
from d9m._ops.torch.grid import grid_sample
from d9m._ops.torch.losses import cross_entropy, nll_loss
from d9m._ops.torch.padding import pad
from d9m._ops.torch.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool3d,
    fractional_max_pool2d,
    fractional_max_pool3d,
    local_response_norm,
    lp_pool3d,
    max_pool3d,
)
from d9m._ops.torch.resampling import interpolate, upsample, upsample_bilinear
from d9m._ops.torch.unpooling import max_unpool1d, max_unpool2d, max_unpool3d

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool3d",
    "cross_entropy",
    "ctc_loss",
    "embedding_bag",
    "fractional_max_pool2d",
    "fractional_max_pool3d",
    "grid_sample",
    "interpolate",
    "local_response_norm",
    "lp_pool3d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "nll_loss",
    "pad",
    "upsample",
    "upsample_bilinear",
]
