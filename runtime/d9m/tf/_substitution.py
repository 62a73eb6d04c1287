"""Put the deterministic kernels in place of TensorFlow's, for every caller."""

import re
from contextlib import ExitStack
from types import ModuleType

# The first release with `enable_op_determinism`, and the first that runs on Python 3.10.
FLOOR = (2, 8)


def substitute(tf: ModuleType, undo: ExitStack) -> None:
    if tuple(int(number) for number in re.findall(r"\d+", tf.__version__)[:2]) < FLOOR:
        return
    from d9m.tf import _resize

    for kernel in [_resize.NEAREST]:
        kernel.substitute(undo)
