"""Put the deterministic kernels in place of TensorFlow's, for every caller."""

import re
from contextlib import ExitStack
from types import ModuleType

# The first release with `enable_op_determinism`, and the first that runs on Python 3.10.
FLOOR = (2, 8)


def substitute(tf: ModuleType, undo: ExitStack) -> None:
    if tuple(int(number) for number in re.findall(r"\d+", tf.__version__)[:2]) < FLOOR:
        return
    # These import TensorFlow, which `import d9m` must not.
    from d9m.tf import _bincount, _channels, _contrast, _quantization, _resize, _sparse, _svd, _windows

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
