"""Deterministic equivalents of functions and layers in `torchvision.ops`."""

from d9m._ops.torch.vision import (
    DeformConv2d,
    PSRoIAlign,
    PSRoIPool,
    RoIAlign,
    RoIPool,
    deform_conv2d,
    ps_roi_align,
    ps_roi_pool,
    roi_align,
    roi_pool,
)

__all__ = [
    "DeformConv2d",
    "PSRoIAlign",
    "PSRoIPool",
    "RoIAlign",
    "RoIPool",
    "deform_conv2d",
    "ps_roi_align",
    "ps_roi_pool",
    "roi_align",
    "roi_pool",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # A pickled model names its classes, and must not name a private module.
