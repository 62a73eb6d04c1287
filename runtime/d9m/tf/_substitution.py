"""Put the deterministic kernels in place of TensorFlow's, for every caller."""

from contextlib import ExitStack

from d9m.tf import _bincount, _channels, _contrast, _quantization, _resize, _sparse, _svd, _windows


def substitute(undo: ExitStack) -> None:
    # The segment sums and `bias_add` are not here, since the mode makes them deterministic.
    for kernel in (
        *_bincount.KERNELS,
        _channels.BATCH_NORM,
        *_channels.OLDER_BATCH_NORMS,
        _contrast.ADJUST_CONTRAST,
        _quantization.PER_CHANNEL,
        _quantization.PER_TENSOR,
        _resize.CROP_AND_RESIZE,
        _resize.NEAREST,
        _sparse.MATMUL,
        _svd.SVD,
        _windows.DILATION,
        _windows.MAX_POOL_WITH_ARGMAX,
    ):
        kernel.substitute(undo)
    _windows.substitute_xla_pooling(undo)
