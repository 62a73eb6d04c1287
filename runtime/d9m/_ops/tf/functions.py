"""TensorFlow's public functions, each with the kernel under it replaced."""

# TensorFlow comes first: importing it under a guard imports the kernels' modules, which must not be half loaded then.
import tensorflow as tf

from d9m._ops.tf import bincount as _bincount
from d9m._ops.tf import channels, contrast, quantization, segments, sparse, windows
from d9m._ops.tf import resize as _resize
from d9m._ops.tf import svd as _svd
from d9m._ops.tf.kernel import equivalent

_v1, _v2 = tf.compat.v1, tf.compat.v2

adjust_contrast = equivalent(_v2.image.adjust_contrast, contrast.ADJUST_CONTRAST)
random_contrast = equivalent(_v2.image.random_contrast, contrast.ADJUST_CONTRAST)
stateless_random_contrast = equivalent(_v2.image.stateless_random_contrast, contrast.ADJUST_CONTRAST)
crop_and_resize = equivalent(_v2.image.crop_and_resize, _resize.CROP_AND_RESIZE)
resize = equivalent(_v2.image.resize, _resize.NEAREST)

svd = equivalent(_v2.linalg.svd, _svd.SVD)

bincount = equivalent(_v2.math.bincount, *_bincount.KERNELS)
segment_mean = equivalent(_v2.math.segment_mean, segments.MEAN, generated=True)
segment_sum = equivalent(_v2.math.segment_sum, segments.SUM, generated=True)
unsorted_segment_mean = equivalent(_v2.math.unsorted_segment_mean, segments.UNSORTED_SUM)
unsorted_segment_sum = equivalent(_v2.math.unsorted_segment_sum, segments.UNSORTED_SUM, generated=True)

bias_add = equivalent(_v2.nn.bias_add, channels.BIAS_ADD)
dilation2d = equivalent(_v2.nn.dilation2d, windows.DILATION)
erosion2d = equivalent(_v2.nn.erosion2d, windows.DILATION)
max_pool_with_argmax = equivalent(_v2.nn.max_pool_with_argmax, windows.MAX_POOL_WITH_ARGMAX)

fake_quant_with_min_max_vars = equivalent(
    _v2.quantization.fake_quant_with_min_max_vars, quantization.PER_TENSOR, generated=True
)
fake_quant_with_min_max_vars_per_channel = equivalent(
    _v2.quantization.fake_quant_with_min_max_vars_per_channel, quantization.PER_CHANNEL, generated=True
)

sparse_dense_matmul = equivalent(_v2.sparse.sparse_dense_matmul, sparse.MATMUL)

fused_batch_norm = equivalent(_v1.nn.fused_batch_norm, channels.BATCH_NORM)
resize_nearest_neighbor = equivalent(_v1.image.resize_nearest_neighbor, _resize.NEAREST)

# Each has its original's module and name so far, under which `pickle` would find the original.
for _name, _function in list(globals().items()):
    if callable(_function) and hasattr(_function, "__wrapped__"):
        _function.__module__, _function.__qualname__ = __name__, _name
