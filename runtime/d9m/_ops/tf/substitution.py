"""Put the deterministic kernels in place of TensorFlow's, for every caller."""

from contextlib import ExitStack

from d9m._ops.tf import bincount, channels, contrast, quantization, resize, sparse, svd, windows


def substitute(undo: ExitStack) -> None:
    # The segment sums and `bias_add` are not here, since the mode makes them deterministic.
    for kernel in (
        *bincount.KERNELS,
        channels.BATCH_NORM,
        *channels.OLDER_BATCH_NORMS,
        contrast.ADJUST_CONTRAST,
        quantization.PER_CHANNEL,
        quantization.PER_TENSOR,
        resize.CROP_AND_RESIZE,
        resize.NEAREST,
        sparse.MATMUL,
        svd.SVD,
        windows.DILATION,
        windows.MAX_POOL_WITH_ARGMAX,
    ):
        kernel.substitute(undo)
    windows.substitute_xla_pooling(undo)
