"""TensorFlow's releases."""

import re
from types import ModuleType

# The first release with `enable_op_determinism`, and the first that runs on Python 3.10.
FLOOR = (2, 8)


def parse(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def release(tf: ModuleType) -> tuple[int, ...]:
    return parse(tf.__version__)
